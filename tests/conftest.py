import gc
import json
import os
import signal
from pathlib import Path

import pytest

from hotloop import LLM
from hotloop.device.cpu.device import CpuDevice
from hotloop.device.kernel_cache import KernelCache

from support.checkpoints import REAL, write_checkpoint
from support.pooling import EMBEDDER, RERANKER
from support.serving import CHATML, Server
from support.targets import TARGETS


def pytest_configure():
    # A background job inherits an ignored SIGINT. With a handler here, child processes get the default action too.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or tracing kernels makes the collector walk every imported SDK again and again


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    # Test processes share their kernels and nothing else.
    root = folder.parents[1] if "PYTEST_XDIST_WORKER" in os.environ else folder.parent
    (root / "kernels").mkdir(exist_ok=True)
    (folder / "kernels").symlink_to(root / "kernels")
    (folder / "weights").mkdir()
    os.environ["HOTLOOP_CACHE_DIR"] = str(folder)
    os.environ.pop("HOTLOOP_TARGET", None)
    if os.environ.get("HOTLOOP_TEST_GPU") != "1":  # else `auto` would take it, where tests expect the CPU's bits
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return folder


@pytest.fixture
def no_saved_kv(cache_folder, tmp_path_factory, monkeypatch):
    """A KV folder of the test's own."""
    folder = tmp_path_factory.mktemp("cache")
    for name in "kernels", "weights":
        (folder / name).symlink_to(cache_folder / name)
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(folder))
    return folder / "kv"


@pytest.fixture(scope="session")
def kernels(cache_folder):
    return KernelCache(cache_folder / "kernels")


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def device(request, kernels):
    """Once for each target that this processor can execute."""
    with CpuDevice(kernels, request.param, threads=3) as opened:
        yield opened


@pytest.fixture
def cpu(kernels):
    """The fastest target."""
    with CpuDevice(kernels, TARGETS[0], threads=2) as opened:
        yield opened


@pytest.fixture(scope="session")
def reference():
    return json.loads((Path(__file__).parent / "reference/outputs.json").read_text())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def llm(cache_folder):
    with LLM(REAL) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def real_folder(llm):
    return llm._engine.model.checkpoint.folder.path


@pytest.fixture(scope="session")
def server(llm):
    with Server(REAL, "--served-model-name", "smol", REAL) as running:
        yield running


@pytest.fixture(scope="session")
def embedder(cache_folder):
    with LLM(EMBEDDER) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def reranker(cache_folder):
    with LLM(RERANKER) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def embed_server(embedder):
    with Server(EMBEDDER) as running:
        yield running


@pytest.fixture(scope="session")
def rerank_server(reranker):
    with Server(RERANKER) as running:
        yield running


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """A tiny model with a chat template and a long context."""
    folder = write_checkpoint(tmp_path_factory.mktemp("chatty"), max_position_embeddings=32768)
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder


@pytest.fixture(scope="session")
def tiny_server(chatty):
    with Server(chatty, "--served-model-name", "tiny", "*") as running:
        yield running

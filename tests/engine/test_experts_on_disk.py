"""A mixture of experts that is larger than memory runs from its file, and reads only the experts that were chosen."""

import ctypes
import mmap
import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest

from hotloop import LLM, HotloopError
from hotloop.device.cpu.device import CpuDevice
from hotloop.device.cpu.host import c_function, longest_read_ahead
from hotloop.device.plan import Call
from hotloop.kernels.cpu.fetch import FetchExperts
from hotloop.kernels.formats import Q8, Matrix
from hotloop.loader import memory
from hotloop.weights.layout import ALIGNMENT, interleaved

from support.checkpoints import TOKENS, write_family
from support.harness import upload
from support.same_bits import requests, uncached
from support.suites import quick

MODEL = "granitemoehybrid"  # It has three layers of experts, and memory must hold two.


def just_too_little(llm, monkeypatch, less=0):
    """Leaves one byte less memory than the model needs to stay in it, or `less` fewer still."""
    model = llm._engine.model
    (budget,) = model.executor.measure_memory()
    sizer = memory.CacheSizer(model.config.scheduler, model.compiled.groups, model.checkpoint.vocabulary)
    monkeypatch.setattr(CpuDevice, "free_memory", lambda _: budget.fixed + budget.cost(sizer.pools(1)) - 1 - less)
    return budget


def labels(llm):
    return [call.label for call in llm._engine.model.program.calls]


@pytest.mark.parametrize("options", quick([{}, {"quantization": "q4"}, {"fusion": False}], {}), ids=str)
def test_the_bits_are_those_of_the_model_in_memory(tmp_path, monkeypatch, caplog, options):
    caplog.set_level("INFO", "hotloop")
    prompts, params = requests(TOKENS, [20, 1, 7])
    options = options | {"max_model_len": 32}
    with uncached(write_family(MODEL, tmp_path), **options) as llm:
        expected = [result.outputs for result in llm.generate(prompts, params)]
        assert "fetch" not in labels(llm) and "read from disk" not in caplog.text
        just_too_little(llm, monkeypatch)
    with uncached(tmp_path, **options) as llm:
        assert [result.outputs for result in llm.generate(prompts, params)] == expected
        assert labels(llm).count("fetch") == labels(llm).count("sort") >= 3 and "read from disk" in caplog.text
        for parameter, buffer in llm._engine.model.runner.weights.items():
            assert buffer.allocation.writable != bool(parameter.experts and parameter.in_features)


def test_too_little_memory_or_disk_is_reported_before_anything_is_packed(tmp_path, monkeypatch):
    with LLM(write_family(MODEL, tmp_path / "first")) as llm:
        budget = just_too_little(llm, monkeypatch)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(HotloopError, match=r"they need \S+ kB, and 1\.0 kB is free.*set HOTLOOP_CACHE_DIR"):
            LLM(write_family(MODEL, tmp_path / "second"))
        just_too_little(llm, monkeypatch, less=budget.streamable)
        with pytest.raises(HotloopError, match="even with its experts left on disk"):
            LLM(tmp_path / "second")


@pytest.mark.parametrize("name", quick([MODEL, "gpt_oss"], MODEL))
def test_an_experts_matrices_lie_together(tmp_path, name):
    with LLM(write_family(name, tmp_path)) as llm:
        layers = [group for group in interleaved(llm._engine.model.compiled.entries) if group[0].is_experts]
    assert len(layers) >= 2
    for gate, up, down in layers:
        starts = gate.offset, up.offset, down.offset, gate.offset + gate.matrix.stride
        assert gate.matrix.stride == up.matrix.stride == down.matrix.stride
        assert all(
            0 <= room - e.matrix.size < ALIGNMENT for e, room in zip((gate, up, down), np.diff(starts), strict=True)
        )


def cached_pages(buffer):
    flags = np.zeros(buffer.size // mmap.PAGESIZE, np.uint8)
    sizes = map(ctypes.c_size_t, (buffer.address, buffer.size, flags.ctypes.data))
    assert ctypes.CDLL(None).mincore(*sizes) == 0
    return flags & 1


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the file cannot be dropped from the cache")
def test_the_chosen_experts_are_read_whole_and_no_others(cpu, tmp_path):
    size = Matrix(512, 2048, Q8).size
    matrices, chosen = (Matrix(512, 2048, Q8, gap=size),) * 2, np.int32([0, 3, 0, 0, 1, 0])
    with (tmp_path / "weights").open("w+b") as file:
        file.write(bytes([1]) * (2 * size * len(chosen)))
        file.flush()
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        whole = cpu.map_file(file, streams=True)
    if cached_pages(whole).any():
        pytest.skip("this file system keeps its files in memory")
    arguments = {"weight0": whole.slice(size), "weight1": whole, "starts": upload(cpu, np.int32([0, *chosen.cumsum()]))}
    arguments |= {"advise": c_function("posix_madvise"), "piece": longest_read_ahead(tmp_path)}
    cpu.launch(Call(FetchExperts(matrices, len(chosen)), arguments, len(chosen)))
    expected, deadline = (chosen > 0).repeat(2 * size // mmap.PAGESIZE), time.monotonic() + 30
    while cached_pages(whole).sum() < expected.sum() and time.monotonic() < deadline:
        time.sleep(0.01)  # The kernel does not wait for its reads.
    assert np.array_equal(cached_pages(whole), expected)

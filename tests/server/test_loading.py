"""The server while its model loads, and what an interrupted start leaves behind."""

import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPSConnection

import pytest

from hotloop.core.files import locked
from hotloop.weights.cache.packed_file import cached_path

from support.certificates import write_certificate
from support.checkpoints import REAL
from support.serving import CHAT, Server, eventually, is_running, user

LONG = pytest.mark.long


@contextmanager
def start_held(model, *flags):
    """Yields a server that listens but cannot finish loading, and a function that lets it."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    with ExitStack() as lock:
        lock.enter_context(locked(cached_path(model, "q8")))
        with Server(model, f"--port={port}", *flags, wait=False) as server:
            server.port = port
            eventually(listens)
            yield server, lock.close


@pytest.fixture
def unpacked(chatty, tmp_path):
    """A model whose weights are not packed yet. It cannot load while a test holds the lock on packing them."""
    return shutil.copytree(chatty, tmp_path / "model")


@pytest.mark.parametrize("flags", [[], pytest.param(["--replicas=1"], marks=LONG)], ids=str)
def test_health_is_503_at_once_and_other_requests_wait(unpacked, flags):
    with start_held(unpacked, *flags) as (server, release):
        with closing(server.open(CHAT, {"messages": user("Hello"), "max_tokens": 2})) as waiting:
            for path in "/health", "/v1/health", "/ping":
                reply = server.send(path, headers={"X-Request-Id": "probe"})
                assert (reply.status, reply.headers["x-request-id"]) == (503, "probe") and b"loading" in reply.data
            release()
            assert waiting.getresponse().status == 200
        assert server.send("/health").status == 200 and "/health" not in server.log


@LONG
def test_health_is_503_at_once_over_https(unpacked, tmp_path):
    certificate, key = write_certificate(tmp_path)
    with start_held(unpacked, "--ssl-certfile", certificate, "--ssl-keyfile", key) as (server, _):
        context = ssl.create_default_context(cafile=certificate)
        with closing(HTTPSConnection("127.0.0.1", server.port, timeout=60, context=context)) as connection:
            connection.request("GET", "/health")
            assert connection.getresponse().status == 503


@LONG
@pytest.mark.parametrize(
    ("number", "flags", "status"),
    [(signal.SIGTERM, [], 0), (signal.SIGINT, [], 130), (signal.SIGTERM, ["--replicas=1"], 0)],
    ids=str,
)
def test_a_signal_during_loading_stops_it_cleanly(unpacked, number, flags, status):
    with start_held(unpacked, *flags) as (server, _), closing(server.open("/v1/models")) as waiting:
        assert server.send("/health").status == 503
        children = server.children()
        server.process.send_signal(number)
        assert waiting.getresponse().status == 503
        assert server.process.wait(60) == status and not any(map(is_running, children))
        assert "error" not in server.log.lower()


@LONG
@pytest.mark.parametrize(
    ("command", "number", "status"),
    [
        ("run a --model", signal.SIGINT, 130),
        ("run a --model", signal.SIGTERM, -signal.SIGTERM),
        ("serve --port=0", signal.SIGINT, 130),
        ("serve --port=0", signal.SIGTERM, 0),
        ("serve --port=0 --replicas=1", signal.SIGTERM, 0),
    ],
    ids=str,
)
def test_interrupted_packing_leaves_nothing(tmp_path, command, number, status):
    arguments = [sys.executable, "-m", "hotloop", *command.split(), REAL, "--quantization=q4"]
    environment = os.environ | {"HOTLOOP_CACHE_DIR": str(tmp_path)}
    with (
        (log := tmp_path / "log").open("w") as file,
        subprocess.Popen(arguments, env=environment, stderr=file) as process,
    ):
        try:
            eventually(lambda: list(tmp_path.glob("weights/*-q4.partial")) and "packing" in log.read_text(), 200)
        finally:
            process.send_signal(number)
    assert process.returncode == status and re.search(r"packing .* as q4 \([\d.]+ MB\)", log.read_text())
    assert [path for path in tmp_path.rglob("*") if path.suffix in (".partial", ".lock", ".weights")] == []

"""Receiving a request's body: it must keep coming, and it gives its share of memory back."""

import asyncio

import pytest
from starlette.requests import Request

from hotloop import InputError
from hotloop.config import RequestLimits
from hotloop.server import body
from hotloop.server.protocols.errors import StatusError


def request(*chunks, pause=0.0, leaves=False):
    unread = list(chunks)

    async def receive():
        await asyncio.sleep(pause)
        if not unread:
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": unread.pop(0), "more_body": bool(unread) or leaves}

    return Request({"type": "http", "headers": []}, receive)


async def read(bodies, request):
    async with bodies.read(request) as chunks:
        return bodies.parse(chunks)


@pytest.mark.parametrize(("chunks", "pause"), [([b"1"], 60), ([b"1"] * 1000, 0.01)], ids=["silent", "dripping"])
def test_a_slow_body_is_refused(monkeypatch, chunks, pause):
    monkeypatch.setattr(body, "SILENT_SECONDS", 0.05)
    with pytest.raises(InputError, match="too slowly"):
        asyncio.run(read(body.Bodies(RequestLimits()), request(*chunks, pause=pause)))


def test_a_body_that_is_refused_or_abandoned_gives_its_memory_back():
    bodies, filler = body.Bodies(RequestLimits(max_body_mb=0.01)), b" " * 10_000
    for _ in range(2 * body.BODIES_AT_ONCE):
        with pytest.raises(InputError, match="the client left"):
            asyncio.run(read(bodies, request(filler, leaves=True)))
        with pytest.raises(StatusError, match="over the limit"):
            asyncio.run(read(bodies, request(filler, filler)))
    assert asyncio.run(read(bodies, request(b"[1,", filler, b"2]"))) == [1, 2]

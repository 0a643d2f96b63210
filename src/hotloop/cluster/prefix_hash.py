"""Marks the prefixes of a request, so that the front door can recognise them without a tokenizer or a template."""

import secrets
from itertools import accumulate
from typing import Any

import msgspec
import xxhash

from hotloop.core.errors import HotloopError
from hotloop.frontend.request import GenerateRequest
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.body import read_body

_FINEST_BYTES = 64  # about half of a page of KV
_MARKS_PER_SCALE = 64
_SEED = secrets.randbits(64)  # so that no client can aim at another's marks


def prefix_hashes(kind: type[Protocol[Any]], given: object, namespace: bytes = b"") -> list[int]:
    """Hashes of some prefixes of a body's prompt, the longest first. A bad body has none: a replica will refuse it.

    Requests share marks only within one `namespace`.
    """
    try:
        body = read_body(given, kind.body_type, kind.unsupported)
        parts = _parts(kind.read(body))
    except HotloopError:
        return []
    text, digest = memoryview(b"".join(parts)), xxhash.xxh3_64(msgspec.json.encode([namespace, body.cache_salt]), _SEED)
    marks, start = [], 0
    for end in _cuts([len(part) for part in parts]):
        digest.update(text[start:end])
        marks.append(digest.intdigest())
        start = end
    return marks[::-1]


def _parts(job: GenerateRequest) -> list[bytes]:
    """In the order that templates write them. Of several prompts, the first speaks for all."""
    if job.conversation:
        variables = {name: value for name, value in job.conversation.variables.items() if value is not None}
        tools = job.conversation.tools if job.tool_choice.mode != "none" else ()
        setting = msgspec.json.encode([tools, variables]) if tools or variables else b""
        return [setting, *map(_message, job.conversation.messages)]
    first = job.prompts[0]
    return [first.encode() if isinstance(first, str) else msgspec.json.encode(first["prompt_token_ids"])[:-1]]


def _message(message: dict[str, Any]) -> bytes:
    """The same in every protocol. Reasoning is left out, as clients and templates drop it from earlier turns."""
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "\n".join(content)
    calls = [call["function"]["name"] for call in message.get("tool_calls") or ()]
    return "\0".join([message["role"], text, *calls, ""]).encode()


def _cuts(sizes: list[int]) -> list[int]:
    """A later request most often parts from this one near its end, so cuts are dense there and thin out before.

    All are at fixed places, which requests of different lengths agree on. A megabyte gets about 400.
    """
    ends, total, step = list(accumulate(sizes)), sum(sizes), _FINEST_BYTES
    cuts = {*ends[:2], *ends[-_MARKS_PER_SCALE:]}
    while step <= total:
        cuts.update(range(step, total + 1, step)[-_MARKS_PER_SCALE:])
        step *= 2
    return sorted(cuts - {0})

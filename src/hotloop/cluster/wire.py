"""What the front door and a replica tell each other. An API key never crosses, only the tenant that it stands for."""

from dataclasses import dataclass
from typing import NamedTuple

from hotloop.config import EngineOptions, RequestLimits


@dataclass(frozen=True)
class Setup:
    model: str
    options: EngineOptions
    limits: RequestLimits
    names: list[str]
    chat_template: str | None  # its text, since the file may be on another machine


class ProxiedRequest(NamedTuple):
    method: str
    path: str
    body: bytes
    tenant: bytes
    pause: float  # the least time between the writes of a stream


class Head(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    route: str


class Piece(NamedTuple):
    """Of an answer. The first has the head, and the last has the summary for the log, which may be empty."""

    data: bytes = b""
    head: Head | None = None
    summary: str | None = None
    fault: str | None = None  # the replica's engine has died, and nothing follows


# Ray reports a failed start as a traceback. These set the cause apart in it.
CAUSE_BEGINS, CAUSE_ENDS = "[hotloop: ", " :hotloop]"

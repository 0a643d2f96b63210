"""What an engine asks of its ranks, and what they answer. Each order gets one answer."""

from array import array
from typing import Any, Self, TypeAlias

import msgspec
from msgspec import Struct

from hotloop.abi.batch import Batch, Capacity
from hotloop.abi.parallel import Rank
from hotloop.config import EngineOptions
from hotloop.kv.transfers import Copy, Load, Owner, Store, Touch, Transfer
from hotloop.loader.memory import MemoryBudget
from hotloop.offload.disk_store import CacheNamespace

_TRANSFERS = Copy, Store, Load, Touch
_ARRAYS = "tokens", "sequences", "resumes", "saves", "long_rope", "adjustments"


class Start(Struct, tag=True):
    """Answered with `Sized`."""

    path: bytes
    options: EngineOptions  # with the rank's own device and threads
    number: int
    descriptor: int  # of its window's file


class Sized(Struct, tag=True):
    needs: MemoryBudget


class Prepare(Struct, tag=True):
    """Answered with `Prepared`."""

    capacity: Capacity
    spare: int  # the descriptor of `Team.spare`


class Prepared(Struct, tag=True):
    handle: bytes
    layout: list[int]  # of its window
    origin: CacheNamespace


class Connect(Struct, tag=True):
    """Answered with `Connected`."""

    handles: list[bytes]
    spin: bool
    fast_bytes: int  # of all ranks' KV


class Connected(Struct, tag=True):
    slots: list[int]  # by group


class Step(Struct, tag=True):
    """A batch, whose indices have been checked. Answered with `Drawn`, which `MasksWanted` may come before."""

    arrays: list[bytes]
    tables: list[bytes]
    samples: bytes
    logprob_counts: list[int]
    masks: int

    @classmethod
    def of(cls, batch: Batch) -> Self:
        arrays = [getattr(batch, name).tobytes() for name in _ARRAYS]
        return cls(arrays, list(map(bytes, batch.tables)), bytes(batch.samples), batch.logprob_counts, len(batch.masks))

    def batch(self, capacity: Capacity, rank: Rank) -> Batch:
        """But for the masks."""
        batch = Batch(capacity, rank)
        for name, data in zip(_ARRAYS, self.arrays, strict=True):
            setattr(batch, name, array("i", data))
        batch.tables = [array("i", data) for data in self.tables]
        batch.samples += self.samples
        batch.logprob_counts = self.logprob_counts
        return batch


class MasksWanted(Struct, tag=True):
    seconds: float  # that the step can wait


class Masks(Struct, tag=True):
    bits: list[bytes]


class Drawn(Struct, tag=True):
    results: bytes


class ForGroup(Struct, tag=True):
    """An order to the mover of one group's pages."""

    group: int


class Move(ForGroup):
    """Answered with `Moved`."""

    transfers: list[tuple[int, list[Any]]]

    @classmethod
    def of(cls, group: int, transfers: list[Transfer]) -> Self:
        return cls(group, [(_TRANSFERS.index(type(transfer)), list(transfer)) for transfer in transfers])

    def listed(self) -> list[Transfer]:
        return [_TRANSFERS[kind](Owner(*owner), *rest) for kind, (owner, *rest) in self.transfers]


class Moved(Struct, tag=True):
    failed: list[int]  # the loads' places in the list
    page_seconds: float


class ListSaved(ForGroup):
    """Answered with `Saved`."""


class Saved(Struct, tag=True):
    slots: dict[bytes, int]
    elsewhere: list[bytes]


class ListLost(ForGroup):
    """Answered with `Lost`."""


class Lost(Struct, tag=True):
    tags: list[bytes]


class Erase(ForGroup):
    mark: bytes | None  # of the tenant whose blocks go, or None for all


class CloseTier(ForGroup):
    tags: list[bytes] | None


class Done(Struct, tag=True):
    pass


class Failed(Struct, tag=True):
    cause: str
    aborted: bool = False  # and so not at fault


Command: TypeAlias = Start | Prepare | Connect | Step | Masks | Move | ListSaved | ListLost | Erase | CloseTier
Reply: TypeAlias = Sized | Prepared | Connected | MasksWanted | Drawn | Moved | Saved | Lost | Done | Failed
COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)

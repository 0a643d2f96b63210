"""Stores the tuning table, which has the quickest tiling measured for each operation and shape on one kind of device.

A tiling is kept by name, and counts only if it is among those that this release offers. So no table can make a kernel
misbehave, and none changes a bit.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from hotloop.core.errors import InputError, brief
from hotloop.core.files import cannot_store, locked, publishing
from hotloop.core.logging import warn

TABLE_NAME = r"[0-9a-f]{16}"
_VERSION = 1


class Identity(NamedTuple):
    """The kind of device that a tuning table was measured on."""

    processor: str
    target: str
    threads: int

    def __str__(self) -> str:
        return f"{self.processor}, {self.target}, {self.threads} threads"


class Tuned(NamedTuple):
    """The quickest tiling for one operation, and its time."""

    tiling: str
    seconds: float  # of one call


class Table(NamedTuple):
    """The contents of a tuning table's file."""

    identity: Identity
    entries: Mapping[str, Tuned]

    def serialise(self) -> bytes:
        return json.dumps({"version": _VERSION, "device": self.identity, "entries": self.entries}, indent=1).encode()

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Reverses `serialise`. Raises `ValueError` with the cause if the data is no table of this version."""
        try:
            document = json.loads(data)
        except (ValueError, RecursionError):
            raise ValueError("it is not JSON") from None
        match document:
            case {"version": version} if version != _VERSION:
                raise ValueError(f"it has format version {brief(version)}, not {_VERSION}")
            case {"version": _, "device": [str(processor), str(target), int(threads)], "entries": dict(entries)}:
                return cls(Identity(processor, target, threads), {key: _entry(value) for key, value in entries.items()})
        raise ValueError("it is not a tuning table")


def _entry(value: object) -> Tuned:
    match value:
        case [str(tiling), float(seconds)] if 0 <= seconds < math.inf:
            return Tuned(tiling, seconds)
    raise ValueError(f"its entry {brief(value)} is not a tiling and a time")


def label_of(file: BinaryIO) -> str:
    try:
        table = Table.parse(file.read())
    except ValueError:
        return ""
    return f"{len(table.entries)} tilings for {table.identity}"


class Tuning:
    """Reads and updates one device's tuning table in the cache."""

    def __init__(self, folder: Path, identity: Identity) -> None:
        self.identity = identity
        self.path = folder / f"{hashlib.sha256(repr(tuple(identity)).encode()).hexdigest()[:16]}.json"

    @cached_property
    def tilings(self) -> dict[str, str]:
        """The name of the tuned tiling for each operation. A damaged table gives a warning and counts as empty."""
        try:
            return {key: entry.tiling for key, entry in self._read().items()}
        except ValueError as error:
            warn(f"ignoring {self.path}, as {error}; run `hotloop tune` or `hotloop cache clear tuning`")
            return {}

    def _read(self) -> Mapping[str, Tuned]:
        try:
            table = Table.parse(self.path.read_bytes())
        except OSError:
            return {}
        if table.identity != self.identity:
            raise ValueError(f"it was measured on {table.identity}")
        return table.entries

    def add(self, entries: Mapping[str, Tuned]) -> None:
        """Stores these entries. It keeps those of other shapes, and replaces a damaged table."""
        try:
            with locked(self.path):
                try:
                    entries = {**self._read(), **entries}
                except ValueError as error:
                    warn(f"replacing {self.path}, as {error}")
                with publishing(self.path) as file:
                    file.write(Table(self.identity, entries).serialise())
        except OSError as error:
            raise InputError(cannot_store("the tuning", self.path.parent, error, "it is lost")) from error
        vars(self).pop("tilings", None)

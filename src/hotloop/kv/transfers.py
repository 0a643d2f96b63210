"""What the allocator asks to have done to pages. Done in order, and before the next step, transfers are safe."""

from typing import NamedTuple, TypeAlias


class Owner(NamedTuple):
    """Whose pages are meant."""

    group: int
    rank: int


class Copy(NamedTuple):
    """Within the fast tier."""

    owner: Owner
    source: int
    page: int


class Store(NamedTuple):
    """To the slow tier. It may be lost, if a later `Load` then fails."""

    owner: Owner
    page: int
    slot: int
    tag: bytes
    depth: int | None  # in its sequence; None unless the tag is an identity, which a later process may look up


class Load(NamedTuple):
    """From the slow tier, or with `slot` absent from another process's. It fails unless the tag is found there."""

    owner: Owner
    slot: int
    page: int
    tag: bytes


Transfer: TypeAlias = Copy | Store | Load

"""The copies that the KV cache manager asks for. They are safe if they are done in order, before the next step."""

from typing import NamedTuple, TypeAlias


class Owner(NamedTuple):
    """The group of layers and the rank whose pages are meant."""

    group: int
    rank: int


class Copy(NamedTuple):
    """Copies a page within the fast tier."""

    owner: Owner
    source: int
    page: int


class Store(NamedTuple):
    """Writes a page to the slow tier. It may be lost, as long as a later `Load` of it fails."""

    owner: Owner
    page: int
    slot: int
    tag: bytes
    block_index: int | None  # This is None for a block without a hash, which no later process can look up.
    secret: bytes = b""  # A tier on disk derives the encryption key from this.
    used: int = 0  # This is the time of the block's last use.


class Load(NamedTuple):
    """Reads a page from the slow tier, or with no `slot` from another process's. It fails unless the tag is there."""

    owner: Owner
    slot: int
    page: int
    tag: bytes
    secret: bytes = b""


class Touch(NamedTuple):
    """Records a use of a block that is already in the slow tier, so that it does not expire there."""

    owner: Owner
    slot: int
    tag: bytes
    used: int


Transfer: TypeAlias = Copy | Store | Load | Touch

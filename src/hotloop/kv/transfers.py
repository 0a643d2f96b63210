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
    block_index: int | None  # in its sequence; None unless the block has an identity, which a later process may look up
    secret: bytes = b""  # A tier on disk derives the encryption key from this.
    used: int = 0  # the time of the block's last use


class Load(NamedTuple):
    """From the slow tier, or with `slot` absent from another process's. It fails unless the tag is found there."""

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

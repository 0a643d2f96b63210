"""What defines an attention layer's arithmetic, and the size of the KV that it keeps."""

from dataclasses import dataclass

from hotloop.core.batch import PAGE_TOKENS
from hotloop.core.sizes import round_up


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    size: int
    scale: float
    window: int | None = None  # how many keys a query sees, its own included
    soft_cap: float | None = None

    def __post_init__(self) -> None:
        if self.queries % self.kv or self.size % 2:
            raise ValueError(f"query heads must be a multiple of KV heads, and their size even: {self}")

    @property
    def group(self) -> int:
        return self.queries // self.kv

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.kv) * self.size

    @property
    def padded_size(self) -> int:
        return round_up(self.size, 16)

    @property
    def head_halves(self) -> int:
        """16-bit values that a page holds for one KV head: K as [size, token], then V as [token, size]."""
        return 2 * PAGE_TOKENS * self.padded_size

    @property
    def page_bytes(self) -> int:
        return 2 * self.kv * self.head_halves

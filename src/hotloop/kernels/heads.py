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
    int8: bool = False  # whether KV is kept in 8 bits, rather than as float16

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
    def scales_offset(self) -> int:
        """A page holds each KV head's keys as [size, token], then its values as [token, size].

        In 8 bits, a float32 scale per token follows each of the two, at this offset.
        """
        return PAGE_TOKENS * self.padded_size * (1 if self.int8 else 2)

    @property
    def side_bytes(self) -> int:
        """Of one head's keys in a page, or its values."""
        return self.scales_offset + 4 * PAGE_TOKENS * self.int8

    @property
    def page_bytes(self) -> int:
        return 2 * self.kv * self.side_bytes

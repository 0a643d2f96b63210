"""The types of traced values: scalars, and vectors of any length."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Type:
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    lanes: int = 1

    def __getitem__(self, lanes: int) -> "Type":
        """`f32[16]` is a vector of sixteen floats. LLVM spreads a wide vector over several registers."""
        return Type(self.kind, self.bits, lanes)

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    def __repr__(self) -> str:
        return f"{self.kind[0]}{self.bits}" + (f"[{self.lanes}]" if self.lanes > 1 else "")


boolean = Type("bool", 1)
i8, i16, i32, i64 = Type("int", 8), Type("int", 16), Type("int", 32), Type("int", 64)
u8, u16, u32, u64 = Type("uint", 8), Type("uint", 16), Type("uint", 32), Type("uint", 64)
f16, f32, f64 = Type("float", 16), Type("float", 32), Type("float", 64)

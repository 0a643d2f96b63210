"""Reads the blocks of GGML's IQ3_S, whose weights are odd numbers from -15 to 15.

GGML stores four weights in 13 bits: their signs, and an index into a codebook of their magnitudes. Looking that up is
slow, and 4 bits for each weight would take a fifth more memory. So every other four keep their code. A block holds:

| Bytes a row | Contents |
|---|---|
| 8 | Two lines of nibbles, for the first four of every eight inputs. A nibble n stands for 2 n - 15 |
| 2 | The signs of the second four. The nth have bit n of each nibble, and the nibbles are for inputs 0, 2, 1 and 3 |
| 1, four times | The low 8 bits of their index |
| 1 | The ninth bit of each index in the low nibble, and in the high one n, for a scale of 2 n + 1 units |
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from hotloop.kernels.formats import EACH_BYTE, LINE, PANEL
from hotloop.lang.primitives import gather
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Value, i32, u16, u32


@cache
def entries() -> NDArray[np.uint32]:
    """Returns the codebook. An entry's bytes hold the nibbles of its positive weights. XOR with 15 negates one."""
    from gguf.quants import IQ3_S  # slow to import

    IQ3_S.init_grid()  # type: ignore[no-untyped-call]
    return np.frombuffer((np.asarray(IQ3_S.grid) // 2 + 8).astype(np.uint8).tobytes(), np.uint32)


def read_quants(k: Tracer, block: Pointer, first_lane: Index, lanes: int, pair: Index, second: int) -> Value:
    """Reads four weights of each row, plus 15, as the bytes of a u32."""
    if not second:
        line = (block + ((pair >> 1) * LINE + 4 * first_lane)).view(u32).load(lanes)
        return (line >> (pair & 1) * 4 & 15 * EACH_BYTE) << 1
    signs, indices = ((block + 2 * LINE).view(u16) + first_lane).load(lanes).to(u32), block + (10 * PANEL + first_lane)
    flips = (((signs | signs << 12) >> pair & EACH_BYTE).view(u16) * 15).view(u32)
    # The table has both entries that the low 8 bits may mean, one in each nibble, and the ninth bit picks.
    table = k.table("codebook", u32, (entries()[:256] | entries()[256:] << 4).tolist())
    shifts = (indices + 4 * PANEL).load(lanes).to(u32) << 2 >> pair & 4
    return ((gather(k, table, indices + pair * PANEL, lanes) >> shifts ^ flips) & 15 * EACH_BYTE) << 1


def scales(stored: Value) -> Value:
    """Returns the scales, in units, from each row's last byte."""
    return stored.to(i32) >> 3 | 1

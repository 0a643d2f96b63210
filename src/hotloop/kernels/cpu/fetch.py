"""Has the operating system read a layer's chosen experts from disk, for a model that is larger than memory."""

import mmap
from dataclasses import dataclass
from functools import reduce

from hotloop.kernels.formats import Matrix
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import i32, u8
from hotloop.lang.vectors import minimum


@dataclass(frozen=True)
class FetchExperts:
    """Starts the reads of one expert in each task, if any row chose it, and does not wait for them.

    All reads are thus under way together, and the matmul waits only for the pages that it has reached. `advise` is the
    address of `posix_madvise`, which reads at most `piece` bytes for each call. Cached pages are not read again.
    """

    matrices: tuple[Matrix, ...]  # of one expert, which lie together
    experts: int

    def trace(self, k: Tracer) -> None:
        weights = [k.input(f"weight{n}", u8, matrix.extent(self.experts)) for n, matrix in enumerate(self.matrices)]
        starts, advise, piece = k.input("starts", i32, self.experts + 1), k.scalar("advise"), k.scalar("piece")
        k.exit_if(starts[k.program_id] == starts[k.program_id + 1])
        size = self.matrices[0].stride
        start = reduce(minimum, [weight.address for weight in weights]) + k.program_id * size
        address = k.variable(start.type, start & -mmap.PAGESIZE)
        with k.forever() as leave_if:
            leave_if(address >= start + size)
            length = minimum(start + size - address, piece)
            k.call(advise, address.get(), length, k.constant(i32, mmap.MADV_WILLNEED))  # If it fails, faults will read.
            address.set(address + piece)

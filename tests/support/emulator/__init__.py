"""Runs GPU kernels with no GPU, and faults on what a GPU would get wrong in silence.

The IR that becomes PTX is rewritten (`rewrite`) to call routines (`threads`, `memory`, `warps`, `arithmetic`) for
whatever only a GPU has, and compiled for the host. A block's threads are coroutines on the caller's thread.
"""

from support.emulator.faults import Fault
from support.emulator.launch import FORWARD, REVERSE, Emulated, Order, Span
from support.emulator.routines import UNAVAILABLE

__all__ = ["FORWARD", "REVERSE", "UNAVAILABLE", "Emulated", "Fault", "Order", "Span"]

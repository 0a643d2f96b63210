"""Implements the barrier between ranks. `tests/distributed/barrier.pml` models it, and the reuse of memory around it.

To signal, a rank writes its rising epoch into its own cache line of every rank's symmetric buffer. To wait, it watches
its own buffer until the others' lines have reached that epoch. A peer may be further on by then, so nothing is ever
reset.
"""

from dataclasses import dataclass
from enum import IntEnum

from hotloop.abi.parallel import MAX_RANKS
from hotloop.lang.gpu import WARP, gpu
from hotloop.lang.primitives import monotonic, pause
from hotloop.lang.tracer import ABORTED, Tracer
from hotloop.lang.values import Pointer, Value, i32, i64
from hotloop.lang.vectors import minimum, where

_LINE = 16  # words: caches fetch 64-byte lines in pairs
EPOCH, ABORT, FLAGS = 0, _LINE, 2 * _LINE  # the words that start a symmetric buffer
HEADER_WORDS = FLAGS + MAX_RANKS * _LINE
MISSING = 1  # plus the rank: the status of a wait that ran out

_YIELDING = 2_000_000  # nanoseconds for which a wait offers its core to others, before it starts to sleep
_NAP, _GPU_NAP = 50_000, 100
_MAX_TURN = 50_000_000  # Any longer, and this process was held up itself, perhaps along with its peers.


class Peer(IntEnum):
    """The words of a rank's table of peers that follow the distances, in bytes, from its buffer to each rank's."""

    RANK = MAX_RANKS
    RANKS = MAX_RANKS + 1
    SPIN = MAX_RANKS + 2  # nanoseconds, like the deadline
    DEADLINE = MAX_RANKS + 3
    CLOCK_GETTIME = MAX_RANKS + 4  # the addresses of these C functions
    SCHED_YIELD = MAX_RANKS + 5
    NANOSLEEP = MAX_RANKS + 6


@dataclass(frozen=True)
class Barrier:
    """Signals to all ranks, or waits for those from `first` up to `stop`, or both.

    After a wait, a rank sees all that those wrote before their signals. A wait that fails aborts the later ones.
    """

    signals: bool = True
    waits: bool = True

    def trace(self, k: Tracer) -> None:
        k.use_threads(WARP)
        header, peers = k.output("header", i64, HEADER_WORDS), k.input("peers", i64, MAX_RANKS + len(Peer))
        epoch = header[EPOCH] + int(self.signals)
        if self.signals:
            k.barrier()
            with k.alone():
                header[EPOCH] = epoch
            with k.spread(peers[Peer.RANKS]) as rank:
                (header + (FLAGS + peers[Peer.RANK] * _LINE)).moved(peers[rank]).release_store(epoch)
            k.barrier()
        if self.waits:
            status = k.variable(i32, 0)
            with k.spread(k.scalar("first"), k.scalar("stop")) as rank, k.when(status == 0):
                flag = header + (FLAGS + rank * _LINE)
                with k.when(flag.atomic_load("acquire") < epoch):
                    status.set(_await(k, flag, epoch, header + ABORT, peers, rank))
            worst = k.across(_graver, status.get())
            with k.when(worst != 0), k.alone():
                (header + ABORT).release_store(1)
            k.exit_if(worst != 0, worst)


def _graver(first: Value, second: Value) -> Value:
    """Picks the status to report: any failure over success, and a missing rank over an abort."""
    return where((first == 0) | (second == 0), first | second, where(first > second, first, second))


def _await(k: Tracer, flag: Pointer, epoch: Value, abort: Pointer, peers: Pointer, rank: Value) -> Value:
    """Waits until the flag reaches the epoch, the deadline passes or a rank aborts. Returns the status."""

    def now() -> Value:
        return gpu(k).nanoseconds() if k.target.is_gpu else monotonic(k, peers[Peer.CLOCK_GETTIME])

    status, waited, last = k.variable(i32, 0), k.variable(i64, 0), k.variable(i64, now())
    with k.forever() as leave_if:
        with k.range(16):
            leave_if(flag.atomic_load("acquire") >= epoch)
            pause(k)
        moment = now()
        waited.set(waited + minimum(moment - last, _MAX_TURN))
        last.set(moment)
        status.set(where(waited > peers[Peer.DEADLINE], rank + MISSING, 0))
        status.set(where(abort.atomic_load("acquire") != 0, ABORTED, status))
        leave_if(status != 0)
        _rest(k, peers, waited.get())
    return status.get()


def _rest(k: Tracer, peers: Pointer, waited: Value) -> None:
    if k.target.is_gpu:
        gpu(k).sleep(_GPU_NAP)
        return
    with k.when((waited >= peers[Peer.SPIN]) & (waited < _YIELDING)):
        k.call(peers[Peer.SCHED_YIELD])
    with k.when(waited >= _YIELDING):
        span = k.stack(i64, 2)
        span[0], span[1] = 0, _NAP
        k.call(peers[Peer.NANOSLEEP], span, k.constant(i64, 0))

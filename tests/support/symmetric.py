"""Makes the calls of the barrier kernel, and checks that a device repeats a plan's loops."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from hotloop.core.errors import DeviceError
from hotloop.device.plan import Call, HostFlag, Repeat
from hotloop.distributed.barrier import Barrier
from hotloop.lang.values import i64

from support.harness import download


def signal(memory):
    return Call(Barrier(waits=False), {"header": memory.header, "peers": memory.peers})


def wait(memory, peer=None):
    """Returns a call that waits until all ranks, or that one, have signalled as often as this one."""
    first, stop = (0, memory.ranks) if peer is None else (peer, peer + 1)
    return Call(Barrier(signals=False), {"header": memory.header, "peers": memory.peers, "first": first, "stop": stop})


def barrier(memory):
    return replace(wait(memory), kernel=Barrier())


@dataclass(frozen=True)
class Append:
    digit: int

    def trace(self, k):
        number = k.output("number", i64, 1)
        with k.alone():
            number[0] = number[0] * 10 + self.digit


def check_loops(device):
    number, times = device.allocate(8), device.allocate(4)
    one, two, three, four = (Call(Append(digit), {"number": number}) for digit in range(1, 5))
    plan = device.plan([one, two, replace(three, repeat=Repeat(times, 2)), replace(four, repeat=Repeat(times, 1)), one])
    for count, expected in [(1, 12341), (3, 12323234441), (0, 12341), (2, 12323441)] * 3:
        device.fill(number, 0)
        device.write(times, np.int32([count]).tobytes())
        plan.run()
        assert download(device, number, np.int64)[0] == expected
    looped = replace(two, repeat=Repeat(times, 2))
    for calls in [looped], [one, looped, looped], [replace(one, after=HostFlag()), looped]:
        with pytest.raises(DeviceError, match="invalid loop"):
            device.plan(calls)

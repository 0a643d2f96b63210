"""Runs ranks as threads, each with its own device. Plans release the GIL, so they race as processes do."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from hotloop.device.cpu.device import CpuDevice
from hotloop.device.cpu.host import host_targets, nameless_file
from hotloop.distributed.symmetric_memory import SymmetricMemory


@contextmanager
def workers(kernels, ranks, size, threads=1, **connection):
    """Yields each rank's `SymmetricMemory`."""
    with ExitStack() as stack:
        members = []
        for rank in range(ranks):
            stack.callback(os.close, descriptor := nameless_file())
            members.append(
                SymmetricMemory(
                    stack.enter_context(CpuDevice(kernels, host_targets()[0], threads)), rank, size, descriptor
                )
            )
        for memory in members:
            memory.connect([other.handle for other in members], **{"spin": False, "deadline": 60} | connection)
        yield members


def on_all(members, work):
    def run(memory):
        with memory.together():
            return work(memory)

    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(run, members))

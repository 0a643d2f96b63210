"""Starts the threads of the pool, and enters the native loop that `worker.py` defines."""

import ctypes
import mmap
import os
import threading
import time
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hotloop.core.errors import DeviceError, reason
from hotloop.device.cpu import worker as w
from hotloop.device.cpu.host import c_function, map_zeros
from hotloop.device.plan import HostFlag

# Idle threads spin to outlast Python's turn between two steps. They wake one by one, so the more there are, the longer.
_SPIN_NANOSECONDS, _SPIN_PER_THREAD = 150_000, 50_000

_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_FUNCTIONS = {
    w.CLOCK: "clock_gettime",
    w.LOCK: "pthread_mutex_lock",
    w.UNLOCK: "pthread_mutex_unlock",
    w.WAIT: "pthread_cond_wait",
    w.BROADCAST: "pthread_cond_broadcast",
}


class ThreadPool:
    """Threads that run one plan at a time, which its owner must ensure. The thread that calls `run` works too.

    If `cores` lists the CPUs of a core for each thread, all but the calling thread are pinned to theirs.
    """

    def __init__(self, worker_address: int, threads: int, spin: bool, cores: Sequence[Sequence[int]] = ()) -> None:
        self._cores = cores
        self._enter = _Entry(worker_address)
        self._libc = ctypes.CDLL(None)
        self._memory: mmap.mmap = map_zeros(8 * (w.SHARES + threads * w.THREAD_WORDS))
        self._words = memoryview(self._memory).cast("q")
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._argument_words = array("q", [self._address])
        self._arguments = self._argument_words.buffer_info()[0]

        self._words[w.THREADS] = threads
        self._words[w.SPIN_NANOSECONDS] = _SPIN_NANOSECONDS + threads * _SPIN_PER_THREAD if spin else 0
        for word, name in _FUNCTIONS.items():
            self._words[word] = c_function(name)
        self._call("pthread_mutex_init", w.MUTEX)
        self._call("pthread_cond_init", w.CONDITION)

        self.last_seconds = 0.0
        self._threads: list[threading.Thread] = []
        try:
            for index in range(1, threads):
                thread = threading.Thread(target=self._work, args=(index,), name=f"hotloop-{index}", daemon=True)
                thread.start()
                self._threads.append(thread)
        except RuntimeError as error:
            self.close()
            raise DeviceError(f"cannot start {threads} threads ({reason(error)}); ask for fewer") from error

    def _work(self, index: int) -> None:
        if self._cores:
            with suppress(OSError):  # The CPUs may have been taken away since.
                os.sched_setaffinity(0, self._cores[index])
        self._enter(self._arguments, index, 0, None)

    def _call(self, name: str, word: int) -> None:
        if code := getattr(self._libc, name)(ctypes.c_void_p(self._address + 8 * word), None):
            raise DeviceError(f"{name} failed with error {code}")

    def run(self, table: int, flags: Mapping[int, HostFlag], profiling: bool) -> tuple[int, int]:
        """Runs the calls at `table`. Returns the status, and the address of the last call that was opened."""
        words = self._words
        if words[w.STATE] == w.RUNNING:
            self.settle()
        words[w.STATUS] = words[w.ABORT] = words[w.STAMP] = words[w.TURNS] = 0
        words[w.NEXT], words[w.PROFILING], words[w.STARTING] = table, profiling, 1
        start = time.perf_counter()
        try:
            while True:
                self._enter(self._arguments, 0, 0, None)
                self.last_seconds = time.perf_counter() - start
                state = words[w.STATE]
                if state == w.STOPPED:
                    return words[w.STATUS], words[w.CURRENT]
                if state == w.AT_FLAG:
                    flags[words[w.NEXT]].wait(lambda: bool(self._words[w.ABORT]))
                    words[w.STARTING] = 1
        except BaseException:
            self.settle()
            raise

    def progress(self) -> list[int]:
        """Returns how many calls have been opened, and how many tasks of each share have been taken."""
        return [self._words[w.TICKET], *self._words[w.SHARES :: w.THREAD_WORDS]]

    def abort(self) -> None:
        self._words[w.ABORT] = 1

    def settle(self) -> None:
        """Ends an interrupted run, so that no thread is left working on memory that may be freed."""
        while self._words[w.STATE] == w.RUNNING:
            self.abort()
            self._enter(self._arguments, 0, 0, None)

    def close(self) -> None:
        self.settle()
        self._words[w.CLOSING] = 1
        while self._threads:
            # Repeated, because a thread that is only now falling asleep can miss one broadcast.
            self._words[w.TICKET] += 1
            self._call("pthread_cond_broadcast", w.CONDITION)
            self._threads[-1].join(0.01)
            self._threads = [thread for thread in self._threads if thread.is_alive()]

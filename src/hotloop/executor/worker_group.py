"""The ranks' processes, from their parent: it starts them, talks to them, watches them and ends them."""

import fcntl
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar, cast

from hotloop.core.errors import DeviceError, KernelError, RankError, reason
from hotloop.core.interrupts import uninterrupted
from hotloop.core.ipc import framed, read_frame
from hotloop.core.processes import how_it_ended, spawn
from hotloop.device.cpu.host import nameless_file
from hotloop.executor import messages
from hotloop.executor.heartbeat import BEAT_SECONDS, PROGRESSING

SILENT_SECONDS = 5.0  # after which a rank counts as stopped
_SILENT_AT_START = 60.0  # loading a library can hold up its beats
_Reply = TypeVar("_Reply", bound=messages.Reply)


def _moved_up(descriptor: int) -> int:
    """If this process has closed a standard stream, a rank's own would replace what took its number."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(descriptor)


def _socket_pair() -> list[socket.socket]:
    ends = [socket.socket(fileno=_moved_up(end.detach())) for end in socket.socketpair()]
    for end in ends:
        end.setblocking(True)  # whatever the program's default timeout
    return ends


class _Process:
    def __init__(self, cpus: Sequence[int], files: Sequence[int]) -> None:
        (self.connection, theirs), (self.heartbeat, beats) = _socket_pair(), _socket_pair()
        self.file, self.silent = self.connection.makefile("rb", buffering=0), 0.0
        self.progress = 0  # beats that told of progress
        with theirs, beats:
            sockets = theirs.fileno(), beats.fileno()
            arguments = map(str, (*sockets, os.getpid(), *cpus))
            # In a group of its own, even a stopped rank is sent SIGHUP and SIGCONT when its parent dies.
            self.popen = spawn(
                "hotloop.executor",
                *arguments,
                pass_fds=[*sockets, *files],
                stdin=subprocess.DEVNULL,
                process_group=0,
            )

    def listen(self) -> None:
        """Silence is counted in turns, or a pause of the whole machine would look like the rank's."""
        self.silent += BEAT_SECONDS
        with suppress(OSError):
            if beats := self.heartbeat.recv(1 << 16, socket.MSG_DONTWAIT):
                self.silent, self.progress = 0, self.progress + beats.count(PROGRESSING)

    def end(self) -> None:
        self.popen.kill()
        self.popen.wait()


class WorkerGroup:
    """Once one rank is lost, all are ended, and whatever is asked of them raises that first cause."""

    def __init__(self, cpus: Sequence[Sequence[int]]) -> None:
        self.fault: str | None = None
        self.on_fault: Callable[[RankError], None] = lambda error: None
        self.is_ready = False
        self._processes: list[_Process] = []
        self._lock, self._closed, self._parent = threading.RLock(), threading.Event(), os.getpid()
        self.spare = os.fdopen(_moved_up(nameless_file()), "r+b")  # for packed weights that no cache can take
        try:
            with ExitStack() as files:
                self.descriptors: list[int] = []  # of the windows, as the ranks know them
                for _ in cpus:
                    self.descriptors.append(_moved_up(nameless_file()))
                    files.callback(os.close, self.descriptors[-1])
                self._processes.extend(_Process(own, [*self.descriptors, self.spare.fileno()]) for own in cpus)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise DeviceError(f"cannot start {len(cpus)} ranks ({reason(error)}); ask for fewer") from error
            raise
        threading.Thread(target=self._watch, name="hotloop-ranks", daemon=True).start()

    @property
    def pids(self) -> list[int]:
        return [process.popen.pid for process in self._processes]

    @property
    def progress(self) -> int:
        return sum(process.progress for process in self._processes)

    def _watch(self) -> None:
        while not self._closed.wait(BEAT_SECONDS) and not self.fault:
            for number, process in enumerate(self._processes):
                process.listen()
                if process.popen.poll() is not None:
                    self._lose(number)
                elif process.silent > (limit := SILENT_SECONDS if self.is_ready else _SILENT_AT_START):
                    self.fail(f"rank {number} (process {process.popen.pid}) has been stopped for {limit:g} s")

    def _lose(self, number: int) -> RankError:
        popen = self._processes[number].popen
        return self.fail(self.fault or f"rank {number} (process {popen.pid}) {how_it_ended(popen)}")

    def fail(self, cause: str) -> RankError:
        with self._lock:
            if not self.fault:
                self.fault = cause
                for process in self._processes:
                    process.end()
                if not self._closed.is_set():
                    self.on_fault(RankError(cause))
            return RankError(self.fault)

    @contextmanager
    def exchange(self) -> Iterator[None]:
        """For orders and all their answers. One Ctrl-C waits for it, since ranks cannot be left in mid-step."""
        if os.getpid() != self._parent:
            raise RankError("these ranks belong to the process that started them; make another LLM after a fork")
        if self.fault:
            raise RankError(self.fault)
        with uninterrupted(once=True) if self.is_ready else ExitStack():
            try:
                yield
            except DeviceError:
                raise
            except BaseException as error:
                self.fail(f"the ranks were ended, because {type(error).__name__} cut a step short")
                raise

    def send(self, order: messages.Command, numbers: Iterable[int]) -> None:
        data = framed(order)
        for number in numbers:
            try:
                self._processes[number].connection.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))
            except ConnectionError:
                raise self._lose(number) from None

    def receive(self, number: int) -> messages.Reply:
        if not (data := read_frame(self._processes[number].file)):
            raise self._lose(number)
        answer = messages.REPLIES.decode(data)
        if isinstance(answer, messages.Failed) and not answer.aborted:
            raise self.fail(f"rank {number}: {answer.cause}")
        return answer

    def ask(self, kind: type[_Reply], given: dict[int, messages.Command]) -> list[_Reply]:
        with self.exchange():
            for number, order in given.items():
                self.send(order, [number])
            return expect(kind, [self.receive(number) for number in given])

    def abort(self) -> None:
        """For any thread, before closing. No step can run after it."""
        for process in self._processes * (os.getpid() == self._parent):
            with suppress(OSError):
                process.heartbeat.send(b"!", socket.MSG_DONTWAIT)

    def close(self) -> None:
        self._closed.set()
        if os.getpid() == self._parent:
            self.fail("the ranks have been closed")
        self.spare.close()
        for process in self._processes:
            for end in process.file, process.connection, process.heartbeat:
                end.close()


def expect(kind: type[_Reply], answers: list[messages.Reply]) -> list[_Reply]:
    """Any other is that of a rank that was aborted."""
    if not all(isinstance(answer, kind) for answer in answers):
        raise KernelError("the plan was aborted")
    return cast(list[_Reply], answers)

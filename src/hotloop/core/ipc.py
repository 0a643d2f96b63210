"""The one way in which hotloop's processes talk: typed messages over a socket, as MessagePack after their length."""

import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from hotloop.core.logging import inherit_log
from hotloop.core.processes import above_standard_streams, spawn

if TYPE_CHECKING:  # slow to import, and only the server needs it
    from asyncio import StreamReader

_LENGTH = struct.Struct("<Q")
_Sent = TypeVar("_Sent")
_Received = TypeVar("_Received")


def frame(message: object) -> bytes:
    """Encodes a message as it travels, for a sender that broadcasts it or writes from an event loop."""
    data = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(data)) + data


class Channel(Generic[_Sent, _Received]):
    """One end of a connection. What arrives is checked against the type `received`, such as a union of structs.

    Unless it may `read_ahead`, it takes no more from the socket than one message, so an event loop can take over.
    """

    def __init__(self, connection: socket.socket, received: Any, read_ahead: bool = False) -> None:
        self.socket, self._file = connection, connection.makefile("rb", buffering=-1 if read_ahead else 0)
        self._decoder: msgspec.msgpack.Decoder[_Received] = msgspec.msgpack.Decoder(received)

    def send(self, message: _Sent) -> None:
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
        """Raises `ConnectionError` if the other side has gone, even in a program that does not ignore SIGPIPE."""
        self.socket.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> _Received | None:
        """Waits for the next message. Returns None once the other side has gone."""
        try:
            (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
            return self._decoder.decode(self._read(size))
        except (EOFError, ConnectionError):
            return None

    async def receive_from(self, reader: "StreamReader") -> _Received:
        """Awaits the next message from a stream over this socket. Raises `EOFError` at its end."""
        (size,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return self._decoder.decode(await reader.readexactly(size))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._file.read(size - len(data))):
                raise EOFError
            data += piece
        return data

    def close(self) -> None:
        self._file.close()
        self.socket.close()


class Child(Channel[_Sent, _Received]):
    """A module that runs in a process of its own, with the channel to it. The module calls `connect_to_parent`."""

    def __init__(self, module: str, received: Any, *arguments: object, files: Sequence[int] = (), **popen: Any) -> None:
        """The process inherits `files`, and finds `arguments` from `sys.argv[2]` on."""
        ours, theirs = socket_pair()
        with theirs:
            popen |= {"pass_fds": [theirs.fileno(), *files], "stdin": subprocess.DEVNULL}
            self.process = spawn(module, *map(str, [theirs.fileno(), *arguments]), **popen)
        super().__init__(ours, received)

    def kill(self) -> None:
        """Ends the process, and waits until it has gone."""
        self.process.kill()
        self.process.wait()


def connect_to_parent(received: Any) -> Channel[Any, Any]:
    """Returns the channel of a process that was started as a `Child`, which from now on logs as its parent does."""
    inherit_log()
    return Channel(socket.socket(fileno=int(sys.argv[1])), received, read_ahead=True)


def socket_pair() -> list[socket.socket]:
    """Returns two connected sockets that a child can inherit. They block, whatever the program's default timeout."""
    ends = [socket.socket(fileno=above_standard_streams(end.detach())) for end in socket.socketpair()]
    for end in ends:
        end.setblocking(True)
    return ends

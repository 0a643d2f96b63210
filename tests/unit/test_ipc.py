"""The channel between processes, with both ends in this one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from hotloop.core import ipc


class Note(msgspec.Struct, tag=True):
    data: bytes


@pytest.fixture
def ends():
    ours, theirs = (ipc.Channel(end, Note) for end in ipc.socket_pair())
    yield ours, theirs
    ours.close()
    theirs.close()


def test_a_message_larger_than_the_sockets_buffer_arrives_whole(ends):
    ours, theirs = ends
    note = Note(bytes(range(256)) * 20_000)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ours.send, note)
        assert theirs.receive() == note


@pytest.mark.parametrize("length", [0, 3, 12])
def test_a_side_that_goes_is_noticed_even_in_mid_message(ends, length):
    ours, theirs = ends
    ours.send_frame(ipc.frame(Note(b"some data"))[:length])
    ours.close()
    assert theirs.receive() is None
    with pytest.raises(ConnectionError):
        theirs.send(Note(b""))


def test_a_message_of_another_type_is_refused(ends):
    ours, theirs = ends
    ours.send({"type": "Note", "data": 1})
    with pytest.raises(msgspec.ValidationError):
        theirs.receive()


def test_an_event_loop_can_take_over_between_two_messages(ends):
    async def receive():
        reader, writer = await asyncio.open_unix_connection(sock=theirs.socket.dup())
        try:
            return await theirs.receive_from(reader)
        finally:
            writer.close()

    ours, theirs = ends
    ours.send_frame(ipc.frame(Note(b"first")) + ipc.frame(Note(b"second")))
    assert (theirs.receive(), asyncio.run(receive())) == (Note(b"first"), Note(b"second"))

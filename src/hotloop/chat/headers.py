"""Reads the header of a harmony message: `<|start|>assistant<|channel|>commentary to=functions.f<|message|>`.

Muse Glimmer's headers are the same, without a channel.
"""

import re
from dataclasses import dataclass

from hotloop.chat.reader import SPACE, Reader, Reading

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_WORD = re.compile(r"[\w.:/=-]*")
_CHANNELS = "analysis", "commentary", "final"
_IGNORED = "assistant", "to=assistant", "json"
_MAX_PARTS = 16  # markers and words


@dataclass
class MessageHeader:
    """What a harmony header says. It is `whole` if it reached `<|message|>`."""

    channel: str = ""
    recipient: str = ""
    whole: bool = False


def read_header(reader: Reader) -> Reading[MessageHeader]:
    """Reads a header, whose parts models order freely and may repeat.

    Unless it is whole, its unknown words are left unread.
    """
    header, unread = MessageHeader(), None
    if not (yield from reader.is_next(START, CHANNEL, CONSTRAIN, MESSAGE, "to=")):
        return header
    for _ in range(_MAX_PARTS):
        start = reader.at
        if marker := (yield from reader.take(START, CHANNEL, CONSTRAIN, MESSAGE)):
            if marker == MESSAGE:
                header.whole = True
                return header
            continue
        yield from reader.run_of(SPACE)
        if not (word := (yield from reader.run_of(_WORD))):
            reader.at = start
            break
        cut = not (yield from reader.peek())
        if known := [name for name in _CHANNELS + _IGNORED if name == word or (cut and name.startswith(word))]:
            header.channel = known[0] if known[0] in _CHANNELS else header.channel
        else:
            unread = start if unread is None else unread
            header.recipient = word.removeprefix("to=") if word.startswith("to=") else header.recipient
    reader.at = reader.at if unread is None else unread
    return MessageHeader(header.channel)

"""Supports formats in which reasoning, text and calls are all messages, each with a header that says which it is."""

from functools import partial
from typing import Any

from hotloop.chat.answer import AnswerReader, Kind, Thinking
from hotloop.chat.formats.base import ToolFormat
from hotloop.chat.headers import MESSAGE, START, MessageHeader, read_header
from hotloop.chat.reader import Reading
from hotloop.chat.reasoning import ReasoningFormat

NEXT_MESSAGE = f"{START}assistant"


class HeadedFormat(ToolFormat):
    """A format whose answer is a series of messages. The marker that closes its reasoning ends any of them."""

    @property
    def _no_reasoning(self) -> str:
        return self.reasoning_format.open + self.reasoning_format.close + NEXT_MESSAGE

    def finish_prompt(self, prompt: str, variables: dict[str, Any]) -> str:
        """Turns reasoning off with an empty message of it, since the model has no switch."""
        is_off = variables.get("enable_thinking") is False and prompt.endswith("assistant")
        return prompt + self._no_reasoning if is_off else prompt

    def state_after(self, prompt: str, continued: str | None, format: ReasoningFormat) -> tuple[Thinking, bool]:
        in_header = prompt.rfind(START) > prompt.rfind(MESSAGE)
        return "maybe" if in_header and not prompt.endswith(self._no_reasoning) else "never", in_header

    def parse(self, reader: AnswerReader) -> Reading[None]:
        """Reads one message after another."""
        spec, format = reader.spec, self.reasoning_format
        ends, in_header = (format.close, *format.stops), spec.in_header
        while True:
            kind: Kind = "text"
            if in_header:
                kind = yield from self.open_message(reader, (yield from read_header(reader)))
            verbatim = spec.structured and kind == "text" and (in_header or not (yield from reader.is_next(ends[0])))
            if not (marker := (yield from self.read_body(reader, kind, () if verbatim else (*self.markers, *ends)))):
                return
            if marker not in ends:  # It belongs to the next header.
                reader.at -= len(marker)
            in_header = True

    def open_message(self, reader: AnswerReader, header: MessageHeader) -> Reading[Kind]:
        """Reads and emits the calls that follow a header, if any, and returns the kind of the rest of its message."""
        raise NotImplementedError

    def read_body(self, reader: AnswerReader, kind: Kind, markers: tuple[str, ...]) -> Reading[str]:
        """Emits the rest of a message, and returns the text that ended it."""
        return reader.until(markers, partial(reader.emit, kind))

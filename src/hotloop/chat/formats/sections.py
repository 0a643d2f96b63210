"""Parses a section of calls in which markers set apart each tool's name and its arguments, which are JSON."""

from hotloop.chat.answer import AnswerReader
from hotloop.chat.formats.base import ToolFormat
from hotloop.chat.reader import SPACE, Reading


class SectionFormat(ToolFormat):
    """A format with five markers, which begin the section, a call and its arguments, and end a call and the section."""

    def read_calls(self, reader: AnswerReader, marker: str, offered_only: bool = False) -> Reading[bool]:
        _, begin_call, _, end_call, end_section = self.markers
        start, before = reader.at, reader.calls
        more = marker == begin_call or bool((yield from reader.take(begin_call)))
        while more:
            yield from reader.run_of(SPACE)
            name = yield from self.read_name(reader)
            if not (name and (name in reader.spec.schemas or not offered_only) and (yield from reader.is_next("{"))):
                break
            reader.emit("call", name)
            yield from reader.json_value(reader.emit_arguments)
            yield from reader.take("```")
            yield from reader.take(end_call)
            start, more = reader.at, bool((yield from reader.take(begin_call)))
        reader.at = start
        if reader.calls > before:
            yield from reader.take(end_section)
            yield from reader.run_of(SPACE)
        return reader.calls > before

    def read_name(self, reader: AnswerReader) -> Reading[str]:
        """Reads all that stands before a call's arguments, and returns the tool's name if it is well formed."""
        raise NotImplementedError

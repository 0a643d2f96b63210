"""The tool format of LFM2 and LFM2.5."""

from hotloop.chat.answer import AnswerReader
from hotloop.chat.formats.pythonic import KeywordFormat, read_list, unescaped_value
from hotloop.chat.histories import Messages, Preambles, with_thinking
from hotloop.chat.reader import SPACE, Reading

_START, _END = "<|tool_call_start|>", "<|tool_call_end|>"


class Lfm2(KeywordFormat):
    """Calls are `<|tool_call_start|>[name(key="text"), ...]<|tool_call_end|>`."""

    name = "LFM2"
    signature = "List of tools: ", "<|im_start|>"
    markers = _START, _END
    head, tail = f"{_START}[", f"]{_END}"

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        return super().fit_history(with_thinking(messages), template, preambles)

    def read_calls(self, reader: AnswerReader, marker: str, offered_only: bool = False) -> Reading[bool]:
        """Allows for two slips: quotes that are not escaped, and an echo of the calls with a second end marker."""
        start, read_value = reader.at, None if reader.spec.guided else unescaped_value
        if not (yield from read_list(reader, opened=False, offered_only=offered_only, read_value=read_value)):
            return False
        listed = reader.text[start : reader.at].strip()
        while (yield from reader.take(_END, listed + _END)):
            pass
        yield from reader.run_of(SPACE)
        return True

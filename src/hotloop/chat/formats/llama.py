"""The tool format of Llama 3."""

from hotloop.chat.answer import AnswerReader, GrammarBuilder
from hotloop.chat.formats.json_calls import JsonFormat
from hotloop.chat.formats.pythonic import read_list
from hotloop.chat.histories import Messages, Preambles
from hotloop.chat.reader import Reading
from hotloop.structured_output.lark import ANY


class Llama(JsonFormat):
    """Calls are `{"name": ..., "parameters": ...}`, as the whole answer or after `<|python_tag|>`."""

    name = "Llama 3"
    signature = "tools", "<|start_header_id|>", '"parameters"'
    markers = ("<|python_tag|>",)
    between = "; "
    call = '{{"name": "{}", "parameters": ', "}"
    preamble = '{"name": ', "{}\n"

    def detect(self, template: str) -> bool:
        return super().detect(template) and "<tool_call>" not in template

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        """Gives each call a message of its own, since the templates take no more."""
        fitted = []
        for message in messages:
            calls = message.get("tool_calls", ())
            fitted.append(message | {"tool_calls": calls[:1]} if calls else message)
            fitted += [message | {"content": "", "tool_calls": [call]} for call in calls[1:]]
        return super().fit_history(fitted, template, preambles)

    def read_calls(self, reader: AnswerReader, marker: str, offered_only: bool = False) -> Reading[bool]:
        """Also reads `[name(key=value)]`, which Llama 3.2 may write instead. No grammar checks such a call."""
        if (yield from super().read_calls(reader, marker)):
            return True
        return not reader.spec.guided and (yield from read_list(reader, opened=False))

    def text_or_calls(self, builder: GrammarBuilder) -> list[str]:
        return [rf"/\s*[^{{\s]{ANY}*/?", "calls"]

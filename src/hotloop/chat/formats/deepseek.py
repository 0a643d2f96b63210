"""The two tool formats of DeepSeek's V3 and R1 models."""

import json
import re
from typing import Any

from hotloop.chat.answer import NAME, AnswerReader
from hotloop.chat.formats.base import as_json
from hotloop.chat.formats.sections import SectionFormat
from hotloop.chat.histories import Content, Messages, Preambles, with_function
from hotloop.chat.reader import Reading

_MARKERS = tuple(f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"))
_BEGIN_SECTION, _BEGIN_CALL, _SEPARATOR, _END_CALL, _END_SECTION = _MARKERS
_FENCE = "```json"
_INSTRUCTIONS = """## Tools
You can call these tools:

{}

To call one, write exactly this form, with its name and with JSON that fits its parameters:
{}"""


class DeepSeekV31(SectionFormat):
    """A call is the tool's name, a marker and JSON. It also reads the calls of V3."""

    name = "DeepSeek V3.1"
    signature: tuple[str, ...] = (_BEGIN_SECTION,)
    markers = _MARKERS
    needs_token = True  # The models that were distilled from R1 have its template, but none of these tokens.
    head, between, tail = _BEGIN_SECTION + _BEGIN_CALL, _BEGIN_CALL, _END_SECTION
    call = f"{{}}{_SEPARATOR}", _END_CALL

    def writes_history(self, template: str) -> bool:
        """The first templates drop the calls of a message that has content, and leave a single call's section open."""
        return "is_last_user" not in template

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        """Gives each call a type, and its arguments as text unless the template turns them into JSON itself."""
        takes_objects = re.search(r"""arguments['"\]]*\s*\|\s*tojson""", template)
        for message in messages:
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [
                    {"type": "function"} | (call if takes_objects else _with_text_arguments(call)) for call in calls
                ]
        return super().fit_history(messages, template, preambles)

    def fit_tools(self, content: Content, template: str) -> Content:
        """Describes the tools in the system message, which DeepSeek's own templates leave to their caller."""
        if not content.tools or re.search(r"\btools\b", template):
            return content
        described = "\n\n".join(_described(tool.get("function", tool)) for tool in content.tools)
        text = _INSTRUCTIONS.format(described, self.write([("NAME", {"PARAMETER": "VALUE"})]))
        first, *rest = content.messages
        if first["role"] == "system":
            return content._replace(messages=[first | {"content": f"{first['content']}\n\n{text}"}, *rest])
        return content._replace(messages=[{"role": "system", "content": text}, first, *rest])

    def read_name(self, reader: AnswerReader) -> Reading[str]:
        name = yield from reader.run_of(NAME)
        if not (yield from reader.take(_SEPARATOR)):
            return ""
        if name == "function" and not (yield from reader.is_next("{")):
            name = yield from reader.run_of(NAME)
            yield from reader.take(_FENCE)
        return name


class DeepSeekV3(DeepSeekV31):
    """A call is `function`, a marker, the tool's name and a fenced block of JSON. R1 writes the same."""

    name = "DeepSeek V3"
    signature = _BEGIN_SECTION, _FENCE
    between = f"\n{_BEGIN_CALL}"
    call = f"function{_SEPARATOR}{{}}\n{_FENCE}\n", f"\n```{_END_CALL}"


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    return call if isinstance(arguments, str) else with_function(call, arguments=as_json(arguments))


def _described(function: dict[str, Any]) -> str:
    parameters = json.dumps(function.get("parameters") or {}, ensure_ascii=False, default=str)
    return f"### {function['name']}\nDescription: {function.get('description') or ''}\n\nParameters: {parameters}"

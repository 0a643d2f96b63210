"""The two tool formats of GLM's models, which differ only in their line breaks."""

import re

from hotloop.chat.answer import NAME, AnswerReader
from hotloop.chat.formats.tags import TagFormat
from hotloop.chat.reader import SPACE, Reading


class Glm47(TagFormat):
    """Calls are `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`."""

    name = "GLM-4.7"
    signature = "tools", "<tool_call>", "<arg_key>"
    before_key, after_key, after_value = "<arg_key>", ("</arg_key>", "<arg_value>"), "</arg_value>"
    head, tail = "<tool_call>", "</tool_call>"
    markers = head, tail, before_key, *after_key, after_value
    between, end_of_call = tail + head, tail
    call = "{}", ""

    def read_name(self, reader: AnswerReader) -> Reading[str]:
        yield from reader.run_of(SPACE)
        return (yield from reader.run_of(NAME))


class Glm45(Glm47):
    """Calls are those of GLM-4.7, with a line break after the name, each key and each value."""

    name = "GLM-4.5"
    separator = before_reasoning = "\n"
    between = f"{Glm47.tail}\n{Glm47.head}"
    call = "{}\n", ""

    def detect(self, template: str) -> bool:
        return super().detect(template) and bool(re.search(r"</arg_key>(\n|\\n)", template))

"""The Hermes tool format, which Qwen2.5 and Qwen3 use too, and the generic format that borrows it."""

import re

from hotloop.chat.formats.json_calls import JsonFormat


class Hermes(JsonFormat):
    """Calls are `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

    name = "Hermes"
    signature = "tools", "<tool_call>"
    markers = "<tool_call>", "</tool_call>"
    head, between, tail = "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"

    def detect(self, template: str) -> bool:
        in_json = re.search(r'arguments\\?"', template) and not re.search("<function=|<arg_key>|<invoke", template)
        return super().detect(template) and bool(in_json)


class Generic(Hermes):
    """Hermes calls, asked for in the system message. It serves templates with no tools or with an unknown format."""

    name = "generic"

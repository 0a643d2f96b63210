"""The tool format of Granite 3."""

from hotloop.chat.formats.json_calls import JsonFormat


class Granite(JsonFormat):
    """Calls are `<|tool_call|>[{"name": ..., "arguments": ...}]`. The model also spells the marker without bars."""

    name = "Granite"
    signature = "tools", "<|tool_call|>"
    markers, aliases = ("<|tool_call|>",), ("<tool_call>",)
    head, between, tail = "<|tool_call|>[", ", ", "]"

"""The tool format of Nemotron Nano 2. Nemotron 3 uses Qwen's XML instead."""

from hotloop.chat.formats.json_calls import JsonFormat


class Nemotron(JsonFormat):
    """Calls are `<TOOLCALL>[{"name": ..., "arguments": ...}]</TOOLCALL>`."""

    name = "Nemotron"
    signature = "tools", "<TOOLCALL>"
    markers = "<TOOLCALL>", "</TOOLCALL>"
    head, between, tail = "<TOOLCALL>[", ", ", "]</TOOLCALL>"

"""How each family of models writes tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def described(self) -> dict[str, Any]:
        """As templates expect it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as `head`, then each call with `between` them, then `tail`."""

    name: str
    markers: tuple[str, ...]  # those that may be single tokens; the first announces calls
    head: str
    between: str
    tail: str
    call: tuple[str, str] = '{{"name": "{}", "arguments": ', "}"  # around the arguments
    aliases: tuple[str, ...] = ()  # what models also announce calls with

    @property
    def bare(self) -> bool:
        """Whether an answer that opens with a JSON object may be a call."""
        return not self.head

    def write(self, calls: list[tuple[str, object]]) -> str:
        before, after = self.call
        written = (before.format(name) + json.dumps(arguments, ensure_ascii=False) + after for name, arguments in calls)
        return self.head + self.between.join(written) + self.tail


_TAGGED = ("<tool_call>", "</tool_call>"), "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
HERMES = ToolFormat("Hermes", *_TAGGED)
GENERIC = ToolFormat("generic", *_TAGGED)  # for templates with no tools, or with a format that is not known here
LLAMA = ToolFormat("Llama 3", ("<|python_tag|>",), "", "; ", "", ('{{"name": "{}", "parameters": ', "}"))
MISTRAL = ToolFormat("Mistral", ("[TOOL_CALLS]",), "[TOOL_CALLS][", ", ", "]")
MISTRAL_ARGS = ToolFormat(
    "Mistral", ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), "[TOOL_CALLS]", "[TOOL_CALLS]", "", ("{}[ARGS]", "")
)
GRANITE = ToolFormat("Granite", ("<|tool_call|>",), "<|tool_call|>[", ", ", "]", aliases=("<tool_call>",))


def recognise(template: str) -> ToolFormat:
    if "tools" not in template:
        return GENERIC
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if "<|tool_call|>" in template:
        return GRANITE
    if "<tool_call>" in template:
        in_json = re.search(r'arguments\\?"', template) and not re.search("<function=|<arg_key>|<invoke", template)
        return HERMES if in_json else GENERIC
    return LLAMA if "<|start_header_id|>" in template and '"parameters"' in template else GENERIC

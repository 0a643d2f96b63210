"""How each family of models writes tool calls and reasoning."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hotloop.chat.formats.notations import END_FUNCTION, QUOTE, Notation, spell
from hotloop.core.errors import InputError, brief
from hotloop.structured_output.strict import enforceable

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"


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

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The schema of its arguments. For a strict tool, this raises `InputError` unless it can be enforced."""
        given = self.parameters or {"properties": {}}
        if not self.strict:
            return given | {"type": "object"}
        stated = given.get("type", "object")
        if "object" not in (stated if isinstance(stated, list) else [stated]):
            raise InputError(f"the parameters of the strict tool {brief(self.name)} must have the type object", "tools")
        return enforceable(given | {"type": "object"}, "tools")

    @cached_property
    def grammar_schema(self) -> dict[str, Any]:
        """The schema that a grammar holds its arguments to. Rewriting it takes time, so check its size first."""
        return self.schema if self.strict else enforceable(self.schema, "tools", strict=False)


@dataclass(frozen=True)
class ReasoningFormat:
    """What sets reasoning apart from the rest of an answer, with tools or without."""

    open: str
    close: str
    markers: tuple[str, ...]  # those that may be single tokens
    stops: tuple[str, ...] = ()  # tokens that end an answer, though a checkpoint may not say so
    recurs: bool = False  # whether its markers may come anywhere, and not only at the start
    headed: bool = False  # whether all of an answer is in messages with headers


THINK_TAGS = ReasoningFormat("<think>", "</think>", ("<think>", "</think>"))
THOUGHT_CHANNEL = ReasoningFormat(
    "<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), ("<turn|>", "<|tool_response>"), recurs=True
)
CHANNELS = ReasoningFormat(
    f"{CHANNEL}analysis{MESSAGE}",
    END,
    (START, CHANNEL, CONSTRAIN, MESSAGE, END),
    ("<|return|>", "<|call|>"),
    recurs=True,
    headed=True,
)
NO_ANALYSIS = f"{CHANNELS.open}{END}{START}assistant"  # ends a prompt, since harmony has no switch for reasoning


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
    notation: Notation = "json"
    framing: ReasoningFormat = THINK_TAGS
    # If templates drop or move the text before calls: the marker that it belongs in front of, and how it is written.
    preamble: tuple[str, str] | None = None

    @property
    def bare(self) -> bool:
        """Whether an answer that opens with a JSON object may be a call."""
        return not self.head

    def write(self, calls: list[tuple[str, object]]) -> str:
        before, after = self.call
        written = (before.format(name) + spell(self.notation, arguments) + after for name, arguments in calls)
        return self.head + self.between.join(written) + self.tail


_TAGGED = ("<tool_call>", "</tool_call>"), "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
HERMES = ToolFormat("Hermes", *_TAGGED)
GENERIC = ToolFormat("generic", *_TAGGED)  # for templates with no tools, or with a format that is not known here
LLAMA = ToolFormat(
    "Llama 3",
    ("<|python_tag|>",),
    "",
    "; ",
    "",
    ('{{"name": "{}", "parameters": ', "}"),
    preamble=('{"name": ', "{}\n"),
)
MISTRAL = ToolFormat("Mistral", ("[TOOL_CALLS]",), "[TOOL_CALLS][", ", ", "]", preamble=("[TOOL_CALLS]", "{}"))
MISTRAL_ARGS = ToolFormat(
    "Mistral", ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), "[TOOL_CALLS]", "[TOOL_CALLS]", "", ("{}[ARGS]", "")
)
GRANITE = ToolFormat("Granite", ("<|tool_call|>",), "<|tool_call|>[", ", ", "]", aliases=("<tool_call>",))
QWEN_XML = ToolFormat(
    "Qwen XML",
    ("<tool_call>", "</tool_call>"),
    "<tool_call>\n<function=",
    "\n</tool_call>\n<tool_call>\n<function=",
    "\n</tool_call>",
    ("{}>\n", END_FUNCTION),
    aliases=("<function=",),
    notation="tags",
)
GEMMA = ToolFormat(
    "Gemma 4",
    ("<|tool_call>", "<tool_call|>", QUOTE),
    "<|tool_call>call:",
    "<tool_call|><|tool_call>call:",
    "<tool_call|>",
    ("{}", ""),
    notation="literals",
    framing=THOUGHT_CHANNEL,
    preamble=("<|tool_call>", "{}"),
)
HARMONY = ToolFormat(
    "harmony",
    CHANNELS.markers,
    " to=functions.",
    f"{END}{START}assistant to=functions.",
    "",
    (f"{{}}{CHANNEL}commentary json{MESSAGE}", ""),
    framing=CHANNELS,
    preamble=(START, f"{START}assistant{CHANNEL}commentary{MESSAGE}{{}}{END}"),
)


def recognise(template: str) -> ToolFormat:
    if CHANNEL in template and MESSAGE in template:
        return HARMONY
    if "<|tool_call>" in template:
        return GEMMA
    if "tools" not in template:
        return GENERIC
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if "<|tool_call|>" in template:
        return GRANITE
    if "<tool_call>" in template:
        if "<function=" in template and "<parameter=" in template:
            return QWEN_XML
        in_json = re.search(r'arguments\\?"', template) and not re.search("<function=|<arg_key>|<invoke", template)
        return HERMES if in_json else GENERIC
    return LLAMA if "<|start_header_id|>" in template and '"parameters"' in template else GENERIC

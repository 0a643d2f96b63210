"""Writes what an answer must look like as a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from hotloop.chat.formats.argument_rules import LiteralRules, TagRules
from hotloop.chat.parser_config import ParserConfig
from hotloop.chat.tools import CHANNEL, CONSTRAIN, END, MESSAGE, START, Tool, ToolFormat
from hotloop.core.errors import InputError, reason
from hotloop.structured_output.lark import ANY, json_of, literal, quoted

MAX_CALLS = 16  # in an answer that is forced to call, which might otherwise never end
_NEXT_MESSAGE = f"{START}assistant"
# A string, or white space next to punctuation. Other white space parts two values, which the grammar must refuse.
_JSON_SPACE = re.compile(
    r'("(?:[^"\\]|\\.?)*+"?)|(?:^|(?<=[\[\]{},:"]))[ \t\r\n]++|(?<![ \t\r\n])[ \t\r\n]++(?=[\]},])', re.DOTALL
)


@dataclass(frozen=True)
class OutputFormat:
    """Of an answer's text."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str  # the field that asked for it


@dataclass(frozen=True)
class Constraint:
    style: ParserConfig
    shape: OutputFormat | None
    tools: Sequence[Tool]
    must_call: bool
    thought: int | None  # the most characters of reasoning

    def size(self) -> int:
        return len(json.dumps([self.shape and self.shape.value, *(tool.parameters for tool in self.tools)]))

    def grammar(self, tokens: Mapping[str, int]) -> str:
        """`tokens` has the markers that are single tokens."""
        rules = {"shape": _shape(self.shape)} if self.shape and not self.must_call else {}
        start = self._messages(tokens, rules) if self.style.framing.headed else self._answer(tokens, rules)
        return "\n".join(f"{name}: {rule}" for name, rule in {"start": start, **rules}.items())

    def _answer(self, tokens: Mapping[str, int], rules: dict[str, str]) -> str:
        format = self.style.format
        if format:
            self._add_calls(format, tokens, rules)
        if self.must_call:
            answer = "calls"
        elif self.shape:
            answer = "shape | calls" if format else "shape"
        else:
            assert format
            answer = self._text_or_calls(format, tokens, rules)
        return self._reasoning(r"/\n{1,2}/?", tokens, rules) + f" ({answer})"

    def _reasoning(self, after: str, tokens: Mapping[str, int], rules: dict[str, str]) -> str:
        thinking, framing = self.style.thinking, self.style.framing
        if thinking == "never":
            return ""
        thought = f"/{ANY}{{1,{self.thought or ''}}}/? {literal(framing.close, tokens)}"
        rules["thought" if framing.close in tokens else "thought[lazy]"] = thought
        return f"({literal(framing.open, tokens)} thought {after})?" if thinking == "maybe" else f"thought {after}"

    def _messages(self, tokens: Mapping[str, int], rules: dict[str, str]) -> str:
        """Harmony's. The token that ends a call also ends the answer, so there is never a second."""
        channel, message, next_ = (literal(text, tokens) for text in (CHANNEL, MESSAGE, _NEXT_MESSAGE))
        rules["body"] = f'(" json" | " "? {literal(CONSTRAIN, tokens)} "json")? {message}'
        rules["channel"] = f'{channel} ("commentary" | "analysis")'
        rules["ended" if END in tokens else "ended[lazy]"] = f"/{ANY}+/? {literal(END, tokens)}"
        calls = []
        for tool in self.tools:
            recipient = quoted(f" to=functions.{tool.name}")
            calls.append(
                f"({recipient} channel | channel {recipient}) body {json_of(tool.grammar_schema, not tool.strict)}"
            )
        answers = [] if self.must_call else ["shape" if self.shape else f"/{ANY}+/?"]
        free = not (self.must_call or self.shape)
        if self.style.in_header:
            answers = [f'{channel} "final" body {answer}' for answer in answers]
            preamble = f'({channel} "commentary" {message} ended {next_})?' if free else ""
            return f"{self._reasoning(next_, tokens, rules)} {preamble} ({' | '.join(answers + calls)})"
        ending = "ended" if free else literal(END, tokens)
        return " | ".join(answers + [f"{ending} {next_} {call}" for call in calls])

    def _add_calls(self, format: ToolFormat, tokens: Mapping[str, int], rules: dict[str, str]) -> None:
        before, after = format.call
        calls = []
        for tool in self.tools:
            # Agents' tools use keywords that no grammar can hold. Unless a tool is strict, those are passed over.
            if format.notation == "json":
                arguments = json_of(tool.grammar_schema, lenient=not tool.strict)
            else:
                writer = TagRules if format.notation == "tags" else LiteralRules
                arguments = writer(tool, format.name, tokens, rules).write()
            calls.append(f"{literal(before.format(tool.name), tokens)} {arguments} {literal(after, tokens)}")
        more = f"({literal(format.between, tokens)} call){{0,{MAX_CALLS - 1}}}" if self.style.parallel else ""
        rules["calls"] = f"{literal(format.head, tokens)} listed"
        rules["listed"] = f"call {more} {literal(format.tail, tokens)}"
        rules["call"] = " | ".join(calls)

    def _text_or_calls(self, format: ToolFormat, tokens: Mapping[str, int], rules: dict[str, str]) -> str:
        marker = format.markers[0]
        if format.bare:
            return rf"/\s*[^{{\s]{ANY}*/? | calls"
        answers = [f"/{ANY}+/?" + " calls?" * (marker in tokens)]
        for number, spelled in enumerate([marker] * (marker not in tokens) + list(format.aliases)):
            rules[f"lead{number}[lazy]"] = f"/{ANY}*/ {quoted(spelled)}"
            rest = format.head.partition(spelled if spelled in format.head else marker)[2]
            answers.append(f"lead{number} {literal(rest, tokens)} listed")
        return " | ".join(answers)


def shaped_start(continued: str, style: ParserConfig, shape: OutputFormat) -> str:
    """Returns the part of a message to continue that the shape applies to, in the form that the grammar reads."""
    if style.thinking == "begun":
        return ""
    before, close, after = continued.partition(style.framing.close)
    text = after.lstrip("\n") if close and before.lstrip().startswith(style.framing.open) else continued
    # The grammar has JSON on one line. White space between its tokens means nothing, so the client's may stay.
    return _JSON_SPACE.sub(lambda found: found[1] or "", text) if shape.kind == "json" else text


def _as_lark(shape: OutputFormat) -> str:
    try:
        return any_to_lark(shape.value)
    except Exception as error:  # llguidance's converter raises nothing more specific.
        raise InputError(f"{shape.param} holds an invalid grammar: {reason(error)}", shape.param) from None


def _shape(shape: OutputFormat) -> str:
    if shape.kind == "json":
        return json_of(shape.value, lenient=False)
    if shape.kind == "grammar":
        return f"%lark {{\n{_as_lark(shape)}\n}}"
    if shape.kind == "regex":
        return f"/{regex_to_lark(shape.value, 'dw')}/"
    return "CHOICE\nCHOICE: " + " | ".join(map(quoted, shape.value))

"""Holds the state that a tool format works on, as it parses one answer or writes its grammar."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Literal, TypeAlias

from hotloop.chat.reader import Reader
from hotloop.chat.reasoning import THINK_TAGS, ReasoningFormat
from hotloop.chat.tools import Tool
from hotloop.structured_output.lark import ANY, literal, quoted
from hotloop.structured_output.schema import Schema

Kind: TypeAlias = Literal["reasoning", "text", "call", "arguments"]
Thinking: TypeAlias = Literal["never", "maybe", "begun"]

NAME = re.compile(r"[\w.:/-]*")  # of a tool


@dataclass(frozen=True)
class AnswerSpec:
    """What an answer may hold besides text, given the request and the place where its prompt stops."""

    thinking: Thinking = "never"
    _: KW_ONLY
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of the arguments of each tool, by its name
    parallel: bool = True  # whether it may hold several calls
    structured: bool = False  # whether an output format decides its text, which must then be left exactly as it is
    guided: bool = False  # whether it follows any grammar, and so makes no slips to allow for
    reasoning_format: ReasoningFormat = THINK_TAGS
    in_header: bool = False  # whether it starts in a message's header


class AnswerReader(Reader):
    """A reader of one answer, which collects the reasoning, text and calls that a format finds in it."""

    def __init__(self, spec: AnswerSpec) -> None:
        super().__init__()
        self.spec, self.calls = spec, 0
        self.events: list[tuple[Kind, list[str]]] = []
        self.gap = ""  # goes before the next text, if that is of the last one's kind
        self.emit_arguments = partial(self.emit, "arguments")
        self._last: Kind | None = None

    def emit(self, kind: Kind, text: str) -> None:
        """Adds text to the answer. The text of a `call` is the tool's name."""
        self.calls += kind == "call"
        if not text or (kind in ("call", "arguments") and self.calls > 1 and not self.spec.parallel):
            return
        if kind == "call" or not self.events or self.events[-1][0] != kind:
            self.events.append((kind, []))
        self.events[-1][1].append(self.gap + text if kind == self._last else text)
        self._last, self.gap = kind, ""


@dataclass(frozen=True)
class GrammarBuilder:
    """The rules of one answer's grammar so far, with all that a format needs to write the rest."""

    spec: AnswerSpec
    tools: Sequence[Tool]
    must_call: bool
    max_reasoning_chars: int | None
    tokens: Mapping[str, int]  # the id of each marker that is a single token
    rules: dict[str, str] = field(default_factory=dict)  # If the answer is `structured`, `output` is its text.

    def literal(self, text: str) -> str:
        return literal(text, self.tokens)

    def text_until(self, name: str, marker: str, max_chars: int | None = None) -> str:
        """Adds a rule for any text up to and including the marker, and returns its name."""
        rule = f"/{ANY}{{1,{max_chars or ''}}}/? {self.literal(marker)}"
        self.rules[name if marker in self.tokens else f"{name}[lazy]"] = rule
        return name

    def reasoning(self, after: str, space: str = "") -> str:
        """Returns the rule for the reasoning that may open the answer, with the rule `after` behind it.

        The text `space` may come before it.
        """
        thinking, format = self.spec.thinking, self.spec.reasoning_format
        if thinking == "never":
            return ""
        rest = f"{self.text_until('thought', format.close, self.max_reasoning_chars)} {after}"
        opening = (f"{quoted(space)}? " if space else "") + self.literal(format.open)
        return f"({opening} {rest})?" if thinking == "maybe" else rest

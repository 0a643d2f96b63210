"""Splits the text of one choice into reasoning, content and tool calls, as it comes."""

import secrets
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hotloop.chat.parser import Parser, ParserConfig
from hotloop.outputs import CompletionOutput


@dataclass(eq=False)
class Part:
    """A run of reasoning, a run of content, or one tool call, whose text is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int  # This is its place among its choice's parts.
    name: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class PartDelta(NamedTuple):
    """New text of a part, which may be the first that the part has."""

    part: Part
    text: str
    opens: bool


class OutputParser:
    """Collects the parts of one choice. Streamed and whole answers are both made from these."""

    def __init__(self, config: ParserConfig, include_reasoning: bool = True) -> None:
        self._parser, self._include_reasoning = Parser(config), include_reasoning
        self.parts: list[Part] = []
        self.num_deltas = self.num_tokens = self.reasoning_tokens = 0
        self.last = CompletionOutput(0)

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    def text(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def push(self, delta: CompletionOutput) -> list[PartDelta]:
        """Takes the choice's next token, and returns the parts that have grown."""
        self.last, self.num_deltas = delta, self.num_deltas + 1
        self.num_tokens += len(delta.token_ids)
        grown: list[PartDelta] = []
        for kind, text in self._parser.push(delta.text, last=delta.finish_reason is not None):
            if kind == "reasoning":
                self.reasoning_tokens = self.num_deltas
                if not self._include_reasoning:
                    continue
            if kind == "call":
                self.parts.append(Part(kind, len(self.parts), name=text))
                grown.append(PartDelta(self.parts[-1], "", True))
                continue
            opens = False
            if kind != "arguments" and (opens := not self.parts or self.parts[-1].kind != kind):
                self.parts.append(Part(kind, len(self.parts)))
            if grown and grown[-1].part is self.parts[-1]:
                opens = grown.pop().opens
            self.parts[-1].texts.append(text)
            grown.append(PartDelta(self.parts[-1], text, opens))
        return grown

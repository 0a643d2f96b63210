"""Splits an answer into reasoning, text and tool calls as it comes. The result never depends on where it was cut.

How an answer is parsed follows from the chat template and the place where the prompt stops.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hotloop.chat.answer import AnswerReader, AnswerSpec, Kind
from hotloop.chat.formats.base import ToolFormat
from hotloop.chat.formats.registry import GENERIC
from hotloop.chat.reasoning import Reasoning
from hotloop.structured_output.schema import Schema
from hotloop.structured_output.unique_items import has_sets, without_repeats
from hotloop.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:  # Jinja is slow to import, and plain prompts do without it.
    from hotloop.chat.template import ChatTemplate


@dataclass(frozen=True)
class ParserConfig(AnswerSpec):
    """What an answer may hold, and the format that it is written in. By default it is plain text."""

    format: ToolFormat = GENERIC

    @property
    def _may_reason(self) -> bool:
        return self.thinking != "never" or self.reasoning_format.recurs

    def markers(self, tokenizer: Tokenizer) -> dict[str, int]:
        """Returns the id of each marker that the answer may hold as a single token."""
        texts = self.format.markers if self.schemas else ()
        texts += self.reasoning_format.markers if self._may_reason else ()
        return {text: token for text in texts if (token := tokenizer.token_id(text)) is not None}

    def hidden_markers(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Returns the markers that decoding would skip, since they are special tokens."""
        return frozenset(token for token in self.markers(tokenizer).values() if not tokenizer.decode([token]))

    def reasoning(self, budget: int | None = None) -> Reasoning | None:
        """Returns what the engine needs to tell reasoning from the answer, or None if there will be no such thing."""
        markers = self.format.markers_in_reasoning(self)
        reasoning = Reasoning(self.reasoning_format, self.thinking == "begun", self.in_header, markers, budget)
        return reasoning if self._may_reason else None


def parser_config_after(
    prompt: str, template: "ChatTemplate", tokenizer: Tokenizer, continued: str | None = None
) -> ParserConfig:
    """Returns the config for an answer without tools. `continued` is the text of a last message that it continues."""
    format, reasoning = template.format, template.reasoning_format
    thinking, in_header = format.state_after(prompt, continued, reasoning)
    source = template.source() or template.source(with_tools=True)
    spelled = (text in source or tokenizer.token_id(text) is not None for text in reasoning.markers)
    if not (any(spelled) or prompt.rstrip().endswith(reasoning.open)):
        thinking = "never"
    return ParserConfig(thinking, format, reasoning_format=reasoning, in_header=in_header)


class Event(NamedTuple):
    """A piece of an answer. The text of a `call` is the tool's name, and the `arguments` that follow are JSON."""

    kind: Kind
    text: str


class Parser:
    """Parses one choice's text, by resuming its format's `parse` generator whenever more has come."""

    def __init__(self, config: ParserConfig) -> None:
        self._reader = AnswerReader(config)
        self._reading = config.format.parse(self._reader)
        self._held: list[str] = []  # the arguments so far of a guided call whose schema has sets
        self._held_schema: Schema | None = None

    def push(self, text: str, last: bool = False) -> list[Event]:
        """Takes more text, and returns the events that no later text can change."""
        self._reader.add(text, last)
        next(self._reading, None)
        found, self._reader.events = self._reader.events, []
        spec, events = self._reader.spec, list[Event]()
        for kind, texts in found:
            if kind == "arguments" and self._held_schema:
                self._held += texts
                continue
            events += [*self._release(), Event(kind, "".join(texts))]
            if kind == "call" and spec.guided:
                schema = spec.schemas.get(events[-1].text, {})
                self._held_schema = schema if has_sets(schema) else None
        return events + self._release() if last else events

    def _release(self) -> list[Event]:
        text, self._held = "".join(self._held), []
        return [Event("arguments", without_repeats(text, self._held_schema or {}))] if text else []

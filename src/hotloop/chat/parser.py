"""Splits an answer into reasoning, text and tool calls as it comes. The result never depends on where it was cut."""

from typing import NamedTuple

from hotloop.chat.answer import NAME, AnswerReader, Kind
from hotloop.chat.parser_config import ParserConfig

__all__ = ["NAME", "Event", "Parser"]


class Event(NamedTuple):
    """A piece of an answer. The text of a `call` is the tool's name, and the `arguments` that follow are JSON."""

    kind: Kind
    text: str


class Parser:
    """Parses one choice's text, by resuming its format's `parse` generator whenever more has come."""

    def __init__(self, config: ParserConfig) -> None:
        self._reader = AnswerReader(config)
        self._reading = config.format.parse(self._reader)

    def push(self, text: str, last: bool = False) -> list[Event]:
        """Takes more text, and returns the events that no later text can change."""
        self._reader.add(text, last)
        next(self._reading, None)
        events, self._reader.events = self._reader.events, []
        return [Event(kind, "".join(texts)) for kind, texts in events]

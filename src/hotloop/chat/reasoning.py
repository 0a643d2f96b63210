"""Tells an answer's reasoning from the rest as its text comes, for the engine. It changes no character."""

from dataclasses import dataclass
from functools import partial

from hotloop.chat.formats.headers import read_header
from hotloop.chat.reader import SPACE, Reader, Reading
from hotloop.chat.tools import END, ReasoningFormat


@dataclass(frozen=True)
class Reasoning:
    """How one request's answers reason."""

    framing: ReasoningFormat
    begun: bool = False  # whether the prompt has opened the reasoning
    in_header: bool = False  # whether the prompt stops in a message's header
    call_marker: str = ""  # which also ends the reasoning, if there is one
    budget: int | None = None  # the most tokens of reasoning

    @property
    def markers(self) -> tuple[str, ...]:
        return *self.framing.markers, *filter(None, [self.call_marker])


class ReasoningTracker:
    def __init__(self, reasoning: Reasoning) -> None:
        self._reasoning, self._reader, self._given = reasoning, Reader(), 0
        self._parts: list[tuple[bool, str]] = []
        self.is_thinking = False
        self.is_over = False  # whether no more reasoning can come
        self._reading = self._messages() if reasoning.framing.headed else self._answer()
        self.push("")

    def push(self, text: str, last: bool = False) -> list[tuple[bool, str]]:
        """Returns the next parts of the text, each with whether it is the answer's rather than reasoning or markup."""
        self._reader.add(text, last)
        next(self._reading, None)
        if last:
            self._reader.at = len(self._reader.text)
            self._emit(False, "")
        parts, self._parts = self._parts, []
        return parts

    def _emit(self, is_answer: bool, text: str) -> None:
        """`text` starts where the reader is. What the reader has passed over before it is markup."""
        markup, self._given = self._reader.text[self._given : self._reader.at], self._reader.at + len(text)
        self._parts += [part for part in [(False, markup), (is_answer, text)] if part[1]]

    def _answer(self) -> Reading[None]:
        framing, reader = self._reasoning.framing, self._reader
        if self._reasoning.begun or (yield from reader.take(framing.open)):
            yield from self._thought()
        self.is_over = not framing.recurs
        while (yield from reader.until((framing.open,) if framing.recurs else (), partial(self._emit, True))):
            yield from self._thought()

    def _thought(self) -> Reading[None]:
        ends = self._reasoning.framing.close, *filter(None, [self._reasoning.call_marker])
        self.is_thinking = True
        yield from self._reader.until(ends, partial(self._emit, False))
        self.is_thinking = False
        yield from self._reader.run_of(SPACE)

    def _messages(self) -> Reading[None]:
        """Harmony's answers are messages, whose headers say which are reasoning."""
        in_header = self._reasoning.in_header
        while True:
            if in_header:
                header = yield from read_header(self._reader)
                self.is_thinking = header.channel == "analysis" and not header.recipient
            if not (yield from self._reader.until((END,), partial(self._emit, not self.is_thinking))):
                return
            self.is_thinking, in_header = False, True

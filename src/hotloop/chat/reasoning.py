"""Describes how models mark their reasoning, and tells it from the rest of an answer for the engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from hotloop.chat.headers import CHANNEL, CONSTRAIN, END, MESSAGE, START, MessageHeader, read_header
from hotloop.chat.reader import SPACE, Reader, Reading


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers that set reasoning apart from the rest of an answer."""

    open: str
    close: str
    markers: tuple[str, ...]  # those that may be single tokens
    stops: tuple[str, ...] = ()  # tokens that end an answer, though a checkpoint may not say so
    recurs: bool = False  # whether its markers may come anywhere, and not only at the start
    headed: bool = False  # whether all of an answer is in messages with headers
    response: tuple[str, ...] = ()  # the tags around the text that follows the reasoning, if it has any
    recipient: str = ""  # whom the messages of reasoning are addressed to, if headers name no channel

    def is_reasoning(self, header: MessageHeader) -> bool:
        """Returns whether a message with this header is reasoning."""
        return header.recipient == self.recipient and (bool(self.recipient) or header.channel == "analysis")


THINK_TAGS = ReasoningFormat("<think>", "</think>", ("<think>", "</think>"))
THINK_BRACKETS = ReasoningFormat("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))
_RESPONSE_TAGS = "<response>", "</response>"
THINK_AND_RESPONSE = replace(THINK_TAGS, markers=THINK_TAGS.markers + _RESPONSE_TAGS, response=_RESPONSE_TAGS)
_PHRASES = "Here is my thought process:", "Here is my response:"
THOUGHT_PROCESS = ReasoningFormat(*_PHRASES, _PHRASES)
THOUGHT_CHANNEL = ReasoningFormat(
    "<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), ("<turn|>", "<|tool_response>"), recurs=True
)
_ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
_HEADER_MARKERS = START, CHANNEL, CONSTRAIN, MESSAGE, END
_HARMONY_STOPS = "<|return|>", "<|call|>"
CHANNELS = ReasoningFormat(_ANALYSIS, END, _HEADER_MARKERS, _HARMONY_STOPS, recurs=True, headed=True)
TO_SELF = ReasoningFormat(
    f" to=self{MESSAGE}",
    "<|eom|>",
    (START, MESSAGE, "<|eom|>"),
    ("<|eot|>",),
    recurs=True,
    headed=True,
    recipient="self",
)


def detect_reasoning(template: str, is_token: Callable[[str], bool]) -> ReasoningFormat:
    """Returns the markers that a chat template spells, for a model whose tool format does not decide them."""
    for format in THINK_AND_RESPONSE, THOUGHT_PROCESS, THINK_BRACKETS:
        if all(marker in template for marker in format.markers):
            return format
    return THINK_BRACKETS if is_token(THINK_BRACKETS.open) and THINK_TAGS.close not in template else THINK_TAGS


@dataclass(frozen=True)
class Reasoning:
    """What the engine needs to know of one request's reasoning, to apply stop strings and a token budget."""

    format: ReasoningFormat
    begun: bool = False  # whether the prompt has opened the reasoning
    in_header: bool = False  # whether the prompt stops in a message's header
    call_markers: tuple[str, ...] = ()  # which also end the reasoning
    budget: int | None = None  # the most tokens of reasoning

    @property
    def markers(self) -> tuple[str, ...]:
        return *self.format.markers, *self.call_markers


class ReasoningTracker:
    """Follows an answer as its text comes, and says which parts are reasoning.

    Unlike `Parser`, it passes on every character.
    """

    def __init__(self, reasoning: Reasoning) -> None:
        self._reasoning, self._reader, self._given = reasoning, Reader(), 0
        self._parts: list[tuple[bool, str]] = []
        self.is_thinking = False
        self.is_over = False  # whether no more reasoning can come
        self._reading = self._messages() if reasoning.format.headed else self._answer()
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
        """Passes on `text`, which starts where the reader is, after the markup that the reader has skipped."""
        markup, self._given = self._reader.text[self._given : self._reader.at], self._reader.at + len(text)
        self._parts += [part for part in [(False, markup), (is_answer, text)] if part[1]]

    def _answer(self) -> Reading[None]:
        format, reader = self._reasoning.format, self._reader
        if self._reasoning.begun or (yield from reader.take(format.open)):
            yield from self._thought()
        self.is_over = not format.recurs
        while (yield from reader.until((format.open,) if format.recurs else (), partial(self._emit, True))):
            yield from self._thought()

    def _thought(self) -> Reading[None]:
        ends = self._reasoning.format.close, *self._reasoning.call_markers
        self.is_thinking = True
        yield from self._reader.until(ends, partial(self._emit, False))
        self.is_thinking = False
        yield from self._reader.run_of(SPACE)

    def _messages(self) -> Reading[None]:
        """Reads an answer that is made of messages, whose headers say which are reasoning."""
        format, in_header = self._reasoning.format, self._reasoning.in_header
        while True:
            if in_header:
                self.is_thinking = format.is_reasoning((yield from read_header(self._reader)))
            # A model that addresses itself may go straight on to the next recipient, without ending its message.
            ends = (format.close, MESSAGE) if self.is_thinking and format.recipient else (format.close,)
            if not (end := (yield from self._reader.until(ends, partial(self._emit, not self.is_thinking)))):
                return
            self.is_thinking, in_header = False, end == format.close

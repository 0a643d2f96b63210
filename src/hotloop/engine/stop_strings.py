"""Ends an answer at a stop string. Stops leave reasoning alone, and may spell special tokens that the text skips."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from hotloop.chat.reasoning import Reasoning, ReasoningTracker
from hotloop.tokenizer.detokenizer import StopFilter


@lru_cache(8)
def _markup_pairs(specials: frozenset[str]) -> frozenset[tuple[str, str]]:
    """Returns the pairs of neighbouring characters in special tokens that are not part of a word, such as `|>`."""
    return frozenset((a, b) for text in specials for a, b in pairwise(text) if not (a + b).isalnum())


@lru_cache(256)
def _with_markup(stops: tuple[str, ...], specials: frozenset[str], markers: tuple[str, ...]) -> tuple[list[str], ...]:
    """Returns the stops that hold a whole special token or marker, and those that hold at least a part of one."""
    whole = [stop for stop in stops if any(text in stop for text in (*specials, *markers))]
    return whole, [stop for stop in stops if stop in whole or not _markup_pairs(specials).isdisjoint(pairwise(stop))]


class StopStrings:
    """Looks for a request's stop strings in the text of one choice.

    An ordinary stop is looked for in the answer alone. One that holds a special token or a marker of reasoning is
    looked for in all that the model writes. One that holds a part of a special token, such as `<|` or `im_start|>`,
    also matches that token where decoding skips it. A bare word, such as `start`, does not.
    """

    def __init__(
        self, stops: Sequence[str], include_stop: bool, specials: frozenset[str], reasoning: Reasoning | None
    ) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._whole, markup = _with_markup(tuple(stops), specials, reasoning.markers if reasoning else ())
        self._anywhere = StopFilter(markup, include_stop=False) if markup else None
        self._in_answer = StopFilter(stops, include_stop)
        self._tracker = ReasoningTracker(reasoning) if reasoning else None
        self._held: deque[tuple[str, bool]] = deque()  # what the first two stages hold back, and whether it is shown
        self.found: str | None = None

    def push(self, text: str, skipped: str, armed: bool, last: bool) -> str:
        """Takes a token's text, or its spelling if it is `skipped`. Returns the text that can no longer be cut off.

        Unless `armed`, a stop string that is completed here is ordinary text.
        """
        self._held += [(skipped, False), (text, True)] if skipped else [(text, True)]
        written, ending = skipped + text, None
        stops, whole_stops = (self._stops, self._whole) if armed else ([], [])
        if self._anywhere:
            follows_skipped = not all(is_shown for _, is_shown in self._held)
            written = self._anywhere.push(written, stops if follows_skipped else whole_stops)
            ending = self._anywhere.found
        last = last or ending is not None
        if last and self._anywhere:
            written += self._anywhere.held

        given = ""
        for is_answer, part in self._tracker.push(written, last) if self._tracker else [(True, written)]:
            shown = self._shown_of(len(part))
            given += self._in_answer.push(shown, stops) if is_answer else self._in_answer.flush() + shown
            if self._in_answer.found:
                self.found = self._in_answer.found
                return given
        self.found = ending
        return given + (self._in_answer.flush() if last else "") + (ending if ending and self._include_stop else "")

    def _shown_of(self, count: int) -> str:
        """Takes that many characters of what is held, and returns those that are not of skipped tokens."""
        shown = ""
        while self._held and count >= len(self._held[0][0]):
            text, is_shown = self._held.popleft()
            shown, count = shown + (text if is_shown else ""), count - len(text)
        if count:
            text, is_shown = self._held[0]
            self._held[0] = text[count:], is_shown
            shown += text[:count] if is_shown else ""
        return shown

"""Stop strings. They end the answer, not the reasoning before it, and may spell special tokens that the text skips."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache

from hotloop.chat.reasoning import Reasoning, ReasoningTracker
from hotloop.tokenizer.detokenizer import StopFilter


@lru_cache(256)
def _with_markup(stops: tuple[str, ...], specials: frozenset[str], markers: tuple[str, ...]) -> list[str]:
    return [stop for stop in stops if any(text in stop for text in (*specials, *markers))]


class StopStrings:
    """A stop that holds a special token or a marker of reasoning is looked for in all that the model writes.

    Any other is looked for in the text of the answer alone.
    """

    def __init__(
        self, stops: Sequence[str], include_stop: bool, specials: frozenset[str], reasoning: Reasoning | None
    ) -> None:
        self._stops, self._include_stop = stops, include_stop
        markup = _with_markup(tuple(stops), specials, reasoning.markers if reasoning else ())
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
        if self._anywhere:
            written, ending = self._anywhere.push(written, armed), self._anywhere.found
        if skipped and armed and not ending:  # such as `<|`, which is meant for any special token
            ending = next((stop for stop in self._stops if len(stop) > 1 and skipped.startswith(stop)), None)
        last = last or ending is not None
        if last and self._anywhere:
            written += self._anywhere.held

        given = ""
        for is_answer, part in self._tracker.push(written, last) if self._tracker else [(True, written)]:
            shown = self._shown_of(len(part))
            given += self._in_answer.push(shown, armed) if is_answer else self._in_answer.flush() + shown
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

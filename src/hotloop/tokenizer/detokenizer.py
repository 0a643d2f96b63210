"""Turns tokens into text as they come, never giving out what a later token could change or a stop could remove."""

from collections.abc import Sequence

from hotloop.tokenizer.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 8  # enough of the prompt for a whole character and a broken one


class Detokenizer:
    """Decodes a stream of tokens incrementally.

    It decodes the last few together, since a token's leading space or split character depends on its neighbours.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool, from_text: bool = False
    ) -> None:
        """`from_text` says that the prompt was encoded from text, and so cannot end inside a character."""
        self._decode, self._skip = tokenizer.decode, skip_special_tokens
        start, stop = self._last_whole_text(prompt)
        self._window = list(prompt[start:stop])
        self._settled = len(self._window)  # tokens of the window up to a cut between characters
        self._given = len(self._decode(self._window, self._skip))  # characters of the window's text
        for token in prompt[stop:]:
            self.push(token)
        if from_text:
            self._given = len(self._decode(self._window, self._skip))

    def _last_whole_text(self, prompt: Sequence[int]) -> tuple[int, int]:
        """Returns the range of the prompt's last tokens that decode to whole characters.

        Some decoders spoil a whole run of bytes that starts or ends inside a character.
        """
        earliest = max(0, len(prompt) - _CONTEXT_TOKENS)
        for stop in range(len(prompt), earliest, -1):
            for start in range(stop - 1, earliest - 1, -1):
                if (text := self._decode(prompt[start:stop], self._skip)) and _INCOMPLETE not in text:
                    return start, stop
        return earliest, earliest

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window, self._skip)
        new = text.rstrip(_INCOMPLETE)[self._given :]
        self._given += len(new)
        if new and self._given == len(text):
            del self._window[: self._settled]
            self._settled, self._given = len(self._window), len(self._decode(self._window, self._skip))
        return new

    def flush(self) -> str:
        """Returns what is left at the end: bytes that never became a character."""
        return self._decode(self._window, self._skip)[self._given :]


class StopFilter:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self.held = ""
        self.found: str | None = None

    def push(self, text: str, armed: Sequence[str] | None = None) -> str:
        """Returns the text that no stop can cut off any more. If `armed` is given, only those stops can match here."""
        text, old = self.held + text, len(self.held)
        stops = self._stops if armed is None else armed
        starts = [(text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in stops]
        # The first to be completed wins, however the text was cut into tokens.
        if matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, self.found = min(matches)
            self.held = ""
            return text[: end if self._include_stop else start]
        cut = min(open_start(text, stop) for stop in self._stops)
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


def open_start(text: str, stop: str) -> int:
    """Returns the start of the longest ending of `text` that more text could make into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start

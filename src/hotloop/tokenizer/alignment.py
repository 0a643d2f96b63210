"""Divides a choice's text among its tokens, so that the tokens which logprobs list add up to the text that is sent.

The two do not come in step. A character can take several tokens, text is held back while it could start a stop string
or a marker, and a parser keeps only some of it. So text and tokens are both released only once they are settled.
"""

import codecs
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from hotloop.tokenizer.detokenizer import Detokenizer
from hotloop.tokenizer.tokenizer import Tokenizer


class TokenText(NamedTuple):
    """One token's part of the text. A character that is split over tokens is in the `text` of the last of them."""

    token: int
    text: str
    data: bytes


@dataclass
class _Run:
    """The fewest tokens that end between two characters."""

    tokens: list[int] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)
    end: int = 0  # in the choice's text, in characters
    whole: bool = False
    kept: str = ""

    def shares(self) -> list[TokenText]:
        """Divides the kept text among the run's tokens."""
        data, kept = b"".join(self.pieces), self.kept.encode()
        if data.decode(errors="replace") == self.kept:
            pieces = self.pieces
        elif (start := data.find(kept)) >= 0:
            ends = [max(end - start, 0) for end in accumulate(map(len, self.pieces), initial=0)]
            pieces = [kept[ends[index] : ends[index + 1]] for index in range(len(self.pieces))]
        else:  # the tokenizer has its own way with broken characters
            pieces = [b""] * (len(self.pieces) - 1) + [kept]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        last = max((index for index, piece in enumerate(pieces) if piece), default=0)
        texts = [decoder.decode(piece, final=index == last) for index, piece in enumerate(pieces)]
        return list(map(TokenText, self.tokens, texts, pieces))


class Alignment:
    """Matches the text that is sent for one choice with the tokens that it came from."""

    def __init__(self, tokenizer: Tokenizer, detokenizer: Detokenizer, markers: Collection[int] = ()) -> None:
        """`detokenizer` must be set up like the engine's. `markers` are special tokens whose text is kept."""
        self._tokenizer, self._detokenizer, self._markers = tokenizer, detokenizer, markers
        self._runs: deque[_Run] = deque()
        self._length = 0  # of the text of all tokens so far
        self._settled, self._unsettled = 0, ""  # where the text is not yet kept or passed over, and what it says there
        self._interrupted = False  # whether reasoning or a call has come since text was last kept

    def add_token(self, token: int, silent: bool = False) -> None:
        """Takes the choice's next token. A `silent` one, such as the one that ends an answer, has no text."""
        text = "" if silent else self._detokenizer.push(token)
        if token in self._markers and not silent:
            text += self._tokenizer.piece(token)
        has_bytes = text or (not silent and "\ufffd" in self._tokenizer.piece(token))
        if not self._runs or self._runs[-1].whole:
            self._runs.append(_Run())
        run = self._runs[-1]
        run.tokens.append(token)
        run.pieces.append(self._tokenizer.token_bytes(token) if has_bytes else b"")
        run.end = self._length = self._length + len(text)
        run.whole = not b"".join(run.pieces).decode(errors="replace").endswith("\ufffd")

    def add_text(self, text: str) -> None:
        """Takes more of the choice's text, which may lag behind its tokens."""
        self._unsettled += text

    def keep(self, text: str) -> None:
        """Marks this part of the text as sent. What lies between it and the previous part is not sent."""
        follows = not self._interrupted and self._unsettled.startswith(text)
        at, self._interrupted = self._settled + (0 if follows else self._find(text)), False
        self._settle(at + len(text))
        if text and not self._runs:  # it is none of the tokens' own, so it goes to the next one
            self._runs.append(_Run())
        used = 0
        for run in self._runs:
            end = len(text) if run is self._runs[-1] else max(run.end - at, used)
            run.kept, used = run.kept + text[used:end], end
            if used >= len(text):
                break

    def skip(self, text: str) -> None:
        """Passes over a part of the text that is sent in some other way, as reasoning is."""
        self._interrupted = True
        self._settle(self._settled + self._find(text) + len(text))

    def end_kept_text(self) -> None:
        """Settles the tokens that already have some kept text, since a tool call follows."""
        self._interrupted = True
        self._settle(max([self._settled, *(run.end for run in self._runs if run.kept)]))

    def _find(self, text: str) -> int:
        """Returns where a part that follows a gap starts.

        Text is passed on as soon as it can be, so that is its last occurrence.
        """
        found = self._unsettled.rfind(text)
        return found if found >= 0 else len(self._unsettled) - len(text)  # the parser has put a separator before it

    def _settle(self, end: int) -> None:
        size = min(end - self._settled, len(self._unsettled))
        self._unsettled, self._settled = self._unsettled[size:], self._settled + size

    def take(self, last: bool) -> list[TokenText]:
        """Returns the text of each token that is settled, in order. With `last`, all tokens count as settled."""
        shares = []
        while self._runs and (last or (self._runs[0].whole and self._runs[0].end <= self._settled)):
            shares += self._runs.popleft().shares()
        return shares

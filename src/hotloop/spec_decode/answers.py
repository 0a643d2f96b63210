"""Keeps a tenant's latest answers, and finds the place in them that a sequence seems to be repeating."""

from array import array
from typing import NamedTuple

MAX_TOKENS = 1 << 17  # of one tenant; its oldest answers go first
_NGRAMS = 24, 8, 4  # the lengths of the indexed runs of tokens
_SLOTS = 1 << 19  # of the hash table. A newer run simply replaces the one in its slot.


class Answer(NamedTuple):
    """An answer's tokens, after the last few of its prompt, and the `cache_salt` that a reader must have."""

    tokens: "array[int]"
    salt: bytes


class AnswerIndex:
    """One tenant's answers, with a hash table of the places where runs of tokens end in them."""

    def __init__(self) -> None:
        self._answers: dict[int, Answer] = {}  # by number, oldest first
        self._places = array("q", bytes(8 * _SLOTS))  # an answer's number times `MAX_TOKENS`, plus a position
        self._added = self._size = 0

    def add(self, tokens: "array[int]", prompt_length: int, salt: bytes) -> None:
        first = max(0, prompt_length - _NGRAMS[0])
        tokens = tokens[first : first + MAX_TOKENS]
        self._added, self._size = self._added + 1, self._size + len(tokens)
        self._answers[self._added] = Answer(tokens, salt)
        while self._size > MAX_TOKENS:
            self._size -= len(self._answers.pop(next(iter(self._answers))).tokens)
        data, width, start, salted = tokens.tobytes(), tokens.itemsize, self._added * MAX_TOKENS, hash(salt)
        for length in _NGRAMS:
            for end in range(max(length, prompt_length - first), len(tokens)):
                self._places[(hash(data[(end - length) * width : end * width]) ^ salted) % _SLOTS] = start + end

    def find(self, tokens: "array[int]", salt: bytes, longer_than: int) -> "tuple[array[int], int, int] | None":
        """Returns an answer's tokens, the position that would come next, and how many before it are known to match."""
        for length in _NGRAMS:
            if longer_than < length <= len(tokens):
                run = tokens[-length:]
                number, end = divmod(self._places[(hash(run.tobytes()) ^ hash(salt)) % _SLOTS], MAX_TOKENS)
                answer = self._answers.get(number)
                if answer and answer.salt == salt and answer.tokens[max(0, end - length) : end] == run:
                    return answer.tokens, end, length
        return None

"""Finds the JSON values of an answer that need the guard, and takes the tokens that it bans out of their masks.

A grammar may hold reasoning and several tools, and llguidance does not tell which rule it is in. So each such value
gets a probe as an alternative: a control character with the schema's number, which no mask ever allows. The value
starts wherever the grammar would accept its probe.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from hotloop.structured_output.guard import NUMBER_BYTES, Cursor, Guard, Place, Violation
from hotloop.structured_output.lark import GUARDED, quoted
from hotloop.structured_output.trial import PARSER_LIMITS

Cursors: TypeAlias = tuple[tuple[int, Cursor], ...]  # each with the number of its schema

_OPENER = re.compile(rb"[\[{0-9-]")


def _mask_of(tokens: Iterable[int], size: int) -> int:
    bits = np.zeros(size, np.uint8)
    bits[list(tokens)] = 1
    return int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little")


class Vocabulary:
    """The tokens of a model, grouped by what they can do to JSON."""

    def __init__(self, tokenizer: LLTokenizer, size: int) -> None:
        self.pieces = [b"" if tokenizer.is_special_token(n) else tokenizer.decode_bytes([n]) for n in range(size)]
        self.tokens: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.pieces):
            self.tokens.setdefault(piece, []).append(token)
        self.longest = max(map(len, self.pieces))
        controls = (bytes([byte]) for byte in [*range(1, 9), *range(14, 32)])
        self.probe = next((byte for byte in controls if byte in self.tokens), b"\x01")
        self.probes = self._matching(re.escape(self.probe))
        self.quotes, self.separators = self._matching(b'"'), self._matching(b'".*,')
        self.numeric = self._matching(b"^[" + re.escape(NUMBER_BYTES) + b"]")

    def _matching(self, regex: bytes) -> int:
        search = re.compile(regex, re.DOTALL).search
        return _mask_of((token for token, piece in enumerate(self.pieces) if search(piece)), len(self.pieces))

    def listed(self, mask: int) -> list[int]:
        data = np.frombuffer(mask.to_bytes(len(self.pieces) // 8 + 8, "little"), np.uint8)
        tokens: list[int] = np.flatnonzero(np.unpackbits(data, bitorder="little")[: len(self.pieces)]).tolist()
        return tokens

    def spelled(self, text: bytes) -> list[int]:
        return [token for byte in text for token in self.tokens.get(bytes([byte]), [])[:1]]


class GuardedSchema(NamedTuple):
    place: Place
    matcher: LLMatcher  # with a token for each byte


def with_probes(source: str, vocabulary: Vocabulary) -> tuple[str, list[GuardedSchema]]:
    """Returns the grammar with its probes, and the schemas that they stand for."""
    start, *rules = source.split(GUARDED)
    numbers: dict[str, int] = {}
    pieces, schemas, probe = [start], list[GuardedSchema](), vocabulary.probe.decode()
    for rest in rules:
        text = GUARDED.removeprefix("%json ") + rest
        try:
            schema, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):  # A user's own grammar only happens to hold the mark.
            pieces.append(GUARDED + rest)
            continue
        if (rule := "%json " + text[:end]) not in numbers:
            numbers[rule] = len(schemas)
            matcher = LLMatcher(LLTokenizer("byte"), f"start: {rule}", log_level=0, limits=PARSER_LIMITS)
            schemas.append(GuardedSchema(Place(schema, [schema]), matcher))
        pieces.append(f"({rule} | {quoted(f'{probe}{numbers[rule]}{probe}')}){text[end:]}")
    return "".join(pieces), schemas


@dataclass
class GuardMasks:
    """Serves one choice. Its position is in the cursors that the caller keeps, so draft tokens can branch off."""

    _vocabulary: Vocabulary
    _schemas: list[GuardedSchema]

    def __post_init__(self) -> None:
        self._guards: dict[int, Guard] = {}

    def _guard(self, number: int) -> Guard:
        if number not in self._guards:
            self._guards[number] = Guard(self._schemas[number].matcher.deep_copy())
        return self._guards[number]

    def after(self, cursors: Cursors, matcher: LLMatcher, token: int) -> Cursors:
        """Reads a token that `matcher` is about to read. Raises `Violation` if it breaks a check."""
        piece = self._vocabulary.pieces[token] if token < len(self._vocabulary.pieces) else b""
        moved = [(number, cursor.after(piece or b" ")) for number, cursor in cursors]
        for found in () if any(not cursor.is_done for _, cursor in moved) else _OPENER.finditer(piece):
            if numbers := self._starting(matcher, piece[: found.start()]):
                moved = [(n, Cursor(self._schemas[n].place).after(piece[found.start() :])) for n in numbers]
                break
        kept = tuple((n, own) for n, own in moved if not own.is_done and self._guard(n).follows(own.written))
        if any(self._guard(number).has_failed for number, _ in moved):
            raise Violation
        return kept

    def _starting(self, matcher: LLMatcher, before: bytes) -> list[int]:
        def accepts(text: bytes) -> bool:
            tokens = self._vocabulary.spelled(before + text)
            return matcher.validate_tokens(tokens) == len(tokens)

        probe = self._vocabulary.probe
        if not accepts(probe) or accepts(probe + probe):  # Free text accepts anything.
            return []
        return [number for number in range(len(self._schemas)) if accepts(b"%b%d%b" % (probe, number, probe))]

    def narrowed(self, cursors: Cursors, allowed: int) -> int:
        allowed &= ~self._vocabulary.probes
        for number, cursor in cursors:
            if cursor.is_watched:
                allowed = self._narrowed(self._guard(number), cursor, allowed)
        return allowed

    def _narrowed(self, guard: Guard, cursor: Cursor, allowed: int) -> int:
        vocabulary, rests = self._vocabulary, cursor.continuations()
        if cursor.number and cursor.frame is None:  # Whatever ends the number is outside the JSON.
            ends = allowed & ~vocabulary.numeric if guard.allows(cursor, b" ") else 0
            tokens = vocabulary.listed(allowed & vocabulary.numeric)
            kept = (token for token in tokens if guard.allows(cursor, vocabulary.pieces[token]))
            return ends | _mask_of(kept, len(vocabulary.pieces))
        suspects = allowed
        if cursor.in_string:  # A token with no quote matters only if it goes on as an earlier item did.
            starts = {rest[:end] for rest in rests for end in range(1, min(len(rest), vocabulary.longest) + 1)}
            along = _mask_of((n for start in starts for n in vocabulary.tokens.get(start, ())), len(vocabulary.pieces))
            suspects &= vocabulary.quotes | along if rests else vocabulary.separators
        verdicts: dict[bytes, bool] = {}
        banned = []
        for token in vocabulary.listed(suspects):
            key = piece = vocabulary.pieces[token] or b" "
            end = piece.find(b'"') if cursor.in_string and not cursor.in_escape and b"\\" not in piece else -1
            if end >= 0 and not any(rest.startswith(piece[: end + 1]) for rest in rests):
                key = b"\xff" + piece[end:]  # All the tokens that end a new string in this way fare alike.
            if key not in verdicts:
                verdicts[key] = guard.allows(cursor, piece)
            banned += [] if verdicts[key] else [token]
        return allowed & ~_mask_of(banned, len(vocabulary.pieces))

"""Checks, as JSON is written, the three things that no grammar can.

The items of a set must differ, and so must the keys that `minProperties` counts. A `multipleOf` such as 0.1 must hold
in floating point. A token is banned if it breaks one of these, or if the grammar would then leave no other way on.
"""

import json
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from hotloop.structured_output.bounds import NINE_DECIMALS, divides_exactly, divides_in_floats
from hotloop.structured_output.schema import Schema, identity, is_number, reachable, target

SET = "x-uniqueItems"  # llguidance would refuse the keyword under its own name.
NUMBER_BYTES = b"0123456789+-.eE"
_MAX_NUMBER_BYTES, _MAX_SEARCHED = 24, 4096  # that a search for a way on tries
_STRING_RUN = re.compile(rb'[^"\\]*')


def needs_guard(root: Schema) -> bool:
    return any(part.get(SET) is True or _counts_keys(part) or _step(part) for part in reachable(root))


def _counts_keys(schema: Schema) -> bool:
    least, required = schema.get("minProperties"), schema.get("required")
    return is_number(least) and least > 1 + (len(required) if isinstance(required, list) else 0)


def _step(schema: Schema) -> float | None:
    """Returns the schema's `multipleOf`, if it is one whose multiples may fail in floating point."""
    step = schema.get("multipleOf")
    return step if isinstance(step, float) and step > 0 and step != NINE_DECIMALS else None


class Place:
    """The schemas that may apply to a value. A check holds there if any of them asks for it."""

    def __init__(self, root: Schema, starts: list[Any]) -> None:
        found: dict[int, Schema] = {}
        for schema in starts:  # which grows
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                starts += [target(root, schema["$ref"])] if "$ref" in schema else []
                starts += [*_typed(schema, "anyOf", list), *_typed(schema, "allOf", list)]
        self._root, self._schemas = root, list(found.values())
        self._inner: dict[str | int | None, Place] = {}
        self._names = {name for schema in self._schemas for name in _typed(schema, "properties", dict)}
        self._first = max((len(_typed(schema, "prefixItems", list)) for schema in self._schemas), default=0)
        self.is_set = any(schema.get(SET) is True for schema in self._schemas)
        self.counts_keys = any(map(_counts_keys, self._schemas))
        self.steps = list(filter(None, map(_step, self._schemas)))

    def inside(self, key: str | int) -> "Place":
        known = min(key, self._first) if isinstance(key, int) else key if key in self._names else None
        if known not in self._inner:
            inner: list[Any] = []
            for schema in self._schemas:
                if isinstance(key, int):
                    inner += _typed(schema, "prefixItems", list)[key : key + 1] or [schema.get("items")]
                elif key in (listed := _typed(schema, "properties", dict)):
                    inner.append(listed[key])
                else:
                    inner += [*_typed(schema, "patternProperties", dict).values(), schema.get("additionalProperties")]
            self._inner[known] = Place(self._root, inner)
        return self._inner[known]


def _typed(schema: Schema, keyword: str, kind: type) -> Any:
    return schema[keyword] if isinstance(schema.get(keyword), kind) else kind()


class _Frame(NamedTuple):
    """An array or an object that is open."""

    parent: "_Frame | None"
    place: Place
    is_array: bool
    start: int  # of its current item or key in the text, or -1 once that has ended
    key: str | int | None  # of its current value, or None while a key is to come
    texts: tuple[bytes, ...] = ()  # the items or keys so far, if they must differ
    values: frozenset[Hashable] = frozenset()

    @property
    def is_distinct(self) -> bool:
        return self.place.is_set if self.is_array else self.place.counts_keys


class Violation(Exception):
    """The text breaks one of the checks."""


class Cursor(NamedTuple):
    """A position in JSON that is being written. It never changes, so trying a token leaves nothing to undo."""

    root: Place
    written: bytes = b""
    text: bytes = b""  # the same without white space, with one spelling for each number, and without `number`
    number: bytes = b""  # that is being written
    frame: _Frame | None = None
    in_string: bool = False
    in_escape: bool = False
    is_done: bool = False

    @property
    def place(self) -> Place:
        frame = self.frame
        return self.root if frame is None else frame.place.inside("" if frame.key is None else frame.key)

    def _frames(self) -> Iterator[_Frame]:
        frame = self.frame
        while frame:
            yield frame
            frame = frame.parent

    @property
    def is_watched(self) -> bool:
        """Whether a check applies here."""
        return any(frame.is_distinct for frame in self._frames()) or bool(self.place.steps)

    def after(self, data: bytes) -> "Cursor":
        """Reads more text, which the grammar allows. Raises `Violation` if it breaks a check."""
        root, written, text, number, frame, in_string, in_escape, is_done = self
        at = 0
        while at < len(data) and not is_done:
            if in_string and not in_escape and (run := _STRING_RUN.match(data, at)) and run[0]:
                text, at = text + run[0], run.end()
                continue
            byte, at = data[at : at + 1], at + 1
            if in_string:
                text += byte
                in_string, in_escape = in_escape or byte != b'"', not in_escape and byte == b"\\"
                frame = frame if in_string else _ended(frame, text)
                continue
            if byte in NUMBER_BYTES and (number or byte not in b"eE"):
                number += byte
                continue
            if number:
                text += Cursor(root, number=number, frame=frame).checked_number()
                number, frame, is_done = b"", _ended(frame, text), frame is None
            text += byte.strip()
            if byte == b'"':
                in_string = True
            elif byte in b"[{":
                place = Cursor(root, frame=frame).place
                frame = _Frame(frame, place, byte == b"[", len(text), 0 if byte == b"[" else None)
            elif frame and byte in b"]}":
                is_done = frame.parent is None
                frame = _ended(frame.parent, text)
            elif frame and byte == b",":
                frame = frame._replace(start=len(text), key=frame.key + 1 if isinstance(frame.key, int) else None)
            elif text.endswith((b"true", b"false", b"null")):
                frame = _ended(frame, text)
        return Cursor(root, written + data[:at], text, number, frame, in_string, in_escape, is_done)

    def checked_number(self) -> bytes:
        """Returns the one spelling of the number so far. Raises `Violation` if it may not end here."""
        try:
            value = json.loads(self.number)
        except ValueError:
            raise Violation from None
        for step in self.place.steps:
            if divides_exactly(step, value) and not divides_in_floats(step, value):
                raise Violation
        return repr(int(value) if isinstance(value, float) and value.is_integer() else value).encode()

    def continuations(self) -> list[bytes]:
        """Returns the rest of each earlier item or key that the current one still agrees with."""
        numbers = {self.number}
        if self.number:
            with suppress(Violation):
                numbers.add(self._replace(number=self.number.rstrip(b"+-.eE")).checked_number())
        frames = (frame for frame in self._frames() if frame.texts and frame.start >= 0)
        starts = ((frame, self.text[frame.start :] + number) for frame in frames for number in numbers)
        return [text[len(start) :] for frame, start in starts for text in frame.texts if text.startswith(start)]

    @property
    def has_exponent(self) -> bool:
        """Whether a checked number has one. It may not, since 0 alone would have endless spellings to search."""
        return b"e" in self.number.lower() and self.is_watched

    @property
    def is_safe(self) -> bool:
        """Whether the current value is sure to have an end that passes the checks."""
        if self.number and self.place.steps:
            try:
                value = float(self.checked_number())
            except (Violation, OverflowError):
                return False
            if not all(divides_exactly(step, value) for step in self.place.steps):
                return False
        return not self.continuations()


def _ended(frame: _Frame | None, text: bytes) -> _Frame | None:
    """Returns the frame after one of its values or keys has ended."""
    if frame is None or frame.start < 0:
        return frame
    if frame.is_array and not frame.is_distinct:
        return frame
    try:
        value = json.loads(own := text[frame.start :].decode(errors="replace"))
        key = identity(value)
    except (ValueError, RecursionError):
        raise Violation from None
    frame = frame._replace(start=-1, key=frame.key if frame.is_array else str(value))
    if not frame.is_distinct:
        return frame
    if key in frame.values:
        raise Violation
    return frame._replace(texts=(*frame.texts, own.encode()), values=frame.values | {key})


class Guard:
    """Decides whether a cursor has a way on. `matcher` is an `LLMatcher` for the schema, with a token for each byte."""

    def __init__(self, matcher: Any) -> None:
        self._matcher, self._read = matcher, b""

    @property
    def has_failed(self) -> bool:
        """Whether the matcher has met one of llguidance's limits, so that nothing more can be checked."""
        return bool(self._matcher.is_error())

    def follows(self, written: bytes) -> bool:
        """Moves the matcher to the end of a text, and returns whether its grammar allows that text."""
        shared = len(self._read)
        while not written.startswith(self._read[:shared]):
            shared -= 1
        if shared < len(self._read):
            self._matcher.rollback(len(self._read) - shared)
        self._read = written[: shared + self._matcher.try_consume_tokens(list(written[shared:]))]
        return self._read == written

    def allows(self, cursor: Cursor, data: bytes) -> bool:
        try:
            start = cursor.after(data)
        except Violation:
            return False
        if start.has_exponent:
            return False
        if start.is_safe or not self.follows(start.written):  # The text then belongs to another rule of the grammar.
            return True
        pending, seen = [start], {(start.text, start.number)}
        while pending and len(seen) < _MAX_SEARCHED:
            self.follows((cursor := pending.pop()).written)
            mask = self._matcher.compute_logit_bias()
            ends = [ord(" ")] if cursor.frame is None and self._matcher.is_accepting() else []
            for byte in [*ends, *(byte for byte in range(255) if mask[byte])]:
                with suppress(Violation):
                    if (following := cursor.after(bytes([byte]))).has_exponent:
                        continue
                    if following.is_safe:
                        return True
                    if len(following.number) <= _MAX_NUMBER_BYTES and (following.text, following.number) not in seen:
                        seen.add((following.text, following.number))
                        pending.append(following)
        return False

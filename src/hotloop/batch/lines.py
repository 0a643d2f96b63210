"""Reads a batch file as editors really save it. An error in one line fails only that line."""

import codecs
import hashlib
import io
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TextIO

from hotloop.batch.values import COMMENT, is_spread, split_values
from hotloop.config import RequestLimits
from hotloop.core.errors import InputError, brief, reason
from hotloop.core.nesting import check_nesting

MAX_LINE_BYTES = 32 << 20
_UNDECODABLE = "\udcff"  # no decoder gives this for valid text
codecs.register_error("hotloop-mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


@dataclass(frozen=True)
class Line:
    """One request of a batch file, or the reason why it cannot be read."""

    number: int
    key: str  # follows from what the line says, not from where it stands or how the file is saved
    fields: dict[str, Any]
    error: str | None = None

    @property
    def custom_id(self) -> str | int | None:
        given = self.fields.get("custom_id")
        return given if type(given) in (str, int) else None

    def route(self) -> str:
        """Returns the route that the line asks for, after checking every field but the body."""
        if self.error:
            raise InputError(self.error)
        method, url = self.fields.get("method") or "POST", self.fields.get("url")
        if self.custom_id in (None, ""):
            raise InputError(f"custom_id must be a string, not {brief(self.fields.get('custom_id'))}", "custom_id")
        if not isinstance(method, str) or method.strip().upper() != "POST":
            raise InputError(f"method must be POST, not {brief(method)}", "method")
        path = url.strip().strip("/") if isinstance(url, str) else ""
        return f"/{path}" if path.startswith(("v1/", "v2/")) else f"/v1/{path}"


def read_lines(file: BinaryIO) -> Iterator[Line]:
    """Yields the requests of a seekable file, from its start.

    Blank lines and comments are skipped, and each element of an array counts as a line.
    """
    occurrences: Counter[bytes] = Counter()
    for number, text in _texts(file):
        text = text.lstrip("\ufeff").strip()  # joined files have a byte order mark each
        if text and not COMMENT.match(text):
            fields, problem = _parse(text, number)
            said = text if problem else json.dumps(fields, sort_keys=True)
            digest = hashlib.sha256(said.encode(errors="surrogatepass")).digest()
            occurrences[digest] += 1
            key = hashlib.sha256(b"%b %d" % (digest, occurrences[digest])).hexdigest()[:32]
            yield Line(number, key, fields, problem)


def _texts(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """Yields each request's text, with the number of the line on which it starts."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    reader = io.TextIOWrapper(file, encoding, errors="hotloop-mark")
    try:
        for number, text in split_values(reader, MAX_LINE_BYTES) if is_spread(reader) else enumerate(_lines(reader), 1):
            yield number, "?" * len(text) if len(text.removesuffix("\n")) > MAX_LINE_BYTES else text
    finally:
        if not file.closed:
            reader.detach()


def _lines(reader: TextIO) -> Iterator[str]:
    """Yields each line. Of one that is too long, it yields only enough to show that."""
    while text := (rest := reader.readline(MAX_LINE_BYTES + 1)):
        while rest and not rest.endswith("\n"):
            rest = reader.readline(1 << 20)
        yield text


def _parse(text: str, number: int) -> tuple[dict[str, Any], str | None]:
    """Returns a line's fields, and what is wrong with it, if anything."""
    if text == "[":
        return {}, "the array that opens here is never closed, so the file may have been cut short"
    if len(text) > MAX_LINE_BYTES:
        return {}, f"it is over the limit of {MAX_LINE_BYTES >> 20} Mi characters"
    problem = "it is not valid UTF-8 or UTF-16; save the file as UTF-8" if _UNDECODABLE in text else None
    try:
        check_nesting(text.encode(errors="replace"), RequestLimits.max_json_depth)
        fields = json.loads(text.removesuffix(","))  # a line that was copied from an array ends with a comma
    except InputError as error:
        return {}, str(error)
    except json.JSONDecodeError as error:
        place = f"column {error.colno}"
        if breaks := text.count("\n"):
            place = f"line {number + error.lineno - 1}; it runs to line {number + breaks}"
        return {}, problem or f"it is not one whole JSON object ({error.msg}, at {place})"
    except ValueError as error:
        return {}, f"its JSON cannot be read ({reason(error)})"
    return (fields, problem) if isinstance(fields, dict) else ({}, f"it must hold a JSON object, not {brief(fields)}")

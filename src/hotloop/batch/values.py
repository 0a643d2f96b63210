"""Splits JSON that is not one request to a line: an array of requests, or objects that are pretty-printed."""

import re
from collections.abc import Iterator
from typing import TextIO

COMMENT = re.compile(r"[ \t\ufeff]*(#|//|```)")  # starts a line that is a comment, or a fence from Markdown
_SPREAD = re.compile(
    r"[\s\ufeff]*+ ((\#|//|```) .* \n \s*+)*+ ("
    r"\[ \s* [{\]\n]"  # an array of objects, an empty one, or one that goes on below
    r'| \{ (.*[,{\[])? [ \t]*\n \s* ")',  # an object whose fields go on below
    re.VERBOSE,
)
_TOKEN = re.compile(r'(?:[^\[\]{}",\n\\]|\\[^\n])+|.', re.DOTALL)  # a bracket, quote, comma or newline, or other text
_OPENING_CHARS, _CHUNK_CHARS = 1 << 16, 1 << 16


def is_spread(reader: TextIO) -> bool:
    """Returns whether a file's requests have to be found by their brackets, and rewinds the reader."""
    opening = reader.read(_OPENING_CHARS)
    reader.seek(0)
    return bool(_SPREAD.match(opening))


def split_values(reader: TextIO, max_chars: int) -> Iterator[tuple[int, str]]:
    """Yields each element of an outermost array, and each value outside one, with the line on which it starts.

    Only brackets and quotes are looked at, so an element with any other error fails alone when it is parsed. Of one
    with over `max_chars` characters, only enough is kept to show that. An array that never closes yields its `[` last.
    """
    pieces: list[str] = []
    size = depth = start = array_start = 0
    line, in_string = 1, False
    for token in _tokens(reader):
        is_between = not (depth or in_string)
        if token == "\n":
            line, in_string = line + 1, False  # no string can go on below
        if is_between and token in ("[", "]", "{", ",", "\n") and pieces:  # the end of a value that has no brackets
            yield start, "".join(pieces)
            pieces, size = [], 0
        if is_between and token == ("]" if array_start else "["):
            array_start = 0 if array_start else line
        elif pieces or token.strip(" \t\n,\ufeff"):
            start = start if pieces else line
            if size <= max_chars:
                pieces.append(token)
                size += len(token)
            if token == '"':
                in_string = not in_string
            elif token in ("[", "{") and not in_string:
                depth += 1
            elif token in ("]", "}") and depth and not in_string:
                depth -= 1
                if not depth:
                    yield start, "".join(pieces)
                    pieces, size = [], 0
    if pieces:
        yield start, "".join(pieces)
    elif array_start:
        yield array_start, "["


def _tokens(reader: TextIO) -> Iterator[str]:
    """Yields the file's brackets, quotes, commas, newlines and other text, without comments."""
    rest, is_line_start, is_comment = "", True, False
    while chunk := reader.readline(_CHUNK_CHARS):
        is_comment = bool(COMMENT.match(chunk)) if is_line_start else is_comment
        is_line_start = chunk.endswith("\n")
        if is_comment:
            yield "\n" if is_line_start else ""
        else:
            tokens = _TOKEN.findall(rest + chunk)
            rest = tokens.pop() if tokens[-1] == "\\" else ""  # what it escapes is in the next chunk
            yield from tokens
    yield rest

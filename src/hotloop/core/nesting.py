"""Measures JSON before it is parsed, since parsing is what would overflow the stack or fill the memory."""

import numpy as np

from hotloop.core.errors import InputError

MAX_CONTAINERS = 1 << 19  # two bytes of JSON can make a list of sixty
MAX_STRINGS = 1 << 20  # keys included; the parser holds the GIL, and a large map is the slowest thing to build
MAX_DIGITS = 400  # in a row; reading an integer takes quadratic time
_SIMPLIFIED = bytes.maketrans(b"{}123456789#", b"[]000000000 ")
_IRRELEVANT = bytes(set(range(256)) - set(b'"[]#'))
_STRIP = 1 << 20


def check_nesting(data: bytes, deepest: int) -> None:
    """Raises `InputError` if JSON is nested deeper than `deepest`, or would be too costly to parse."""
    if data.count(b"[") + data.count(b"{") <= deepest and len(data) <= MAX_STRINGS:
        return  # it is too small to cost much
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    simplified = unescaped.translate(_SIMPLIFIED).replace(b"0" * (MAX_DIGITS + 1), b"#")
    marks = np.frombuffer(simplified.translate(None, _IRRELEVANT), np.uint8)
    quotes = depth = containers = 0
    for start in range(0, len(marks), _STRIP):
        strip = marks[start : start + _STRIP]
        seen = quotes + np.cumsum(strip == ord('"'))
        opening, closing, long = ((strip == ord(mark)) & (seen % 2 == 0) for mark in "[]#")
        depths = depth + np.cumsum(opening) - np.cumsum(closing)
        quotes, depth, containers = int(seen[-1]), int(depths[-1]), containers + int(opening.sum())
        if depths.max() > deepest:
            raise InputError(f"the JSON is nested deeper than the limit of {deepest}")
        if containers > MAX_CONTAINERS:
            raise InputError(f"the JSON holds more arrays and objects than the limit of {MAX_CONTAINERS}")
        if long.any():
            raise InputError(f"the JSON holds a number with more digits than the limit of {MAX_DIGITS}")
        if quotes > 2 * MAX_STRINGS:
            raise InputError(f"the JSON holds more strings and keys than the limit of {MAX_STRINGS}")

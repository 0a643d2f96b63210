"""Measures JSON before it is parsed, since parsing is what would overflow the stack or fill the memory."""

import numpy as np

from hotloop.core.errors import InputError

MOST_CONTAINERS = 1 << 20  # two bytes of JSON can make a list of sixty
_IRRELEVANT = bytes(set(range(256)) - set(b'"[]{}'))
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_STRIP = 1 << 20


def check_nesting(data: bytes, deepest: int) -> None:
    if data.count(b"[") + data.count(b"{") <= deepest:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_AS_SQUARE, _IRRELEVANT), np.uint8)
    quotes = depth = containers = 0
    for start in range(0, len(marks), _STRIP):
        strip = marks[start : start + _STRIP]
        seen = quotes + np.cumsum(strip == ord('"'))
        opening, closing = ((strip == ord(bracket)) & (seen % 2 == 0) for bracket in "[]")
        depths = depth + np.cumsum(opening) - np.cumsum(closing)
        quotes, depth, containers = int(seen[-1]), int(depths[-1]), containers + int(opening.sum())
        if depths.max() > deepest:
            raise InputError(f"the JSON is nested deeper than the limit of {deepest}")
        if containers > MOST_CONTAINERS:
            raise InputError(f"the JSON holds more arrays and objects than the limit of {MOST_CONTAINERS}")

"""Writes a regex for JSON that is held in a string, as in a field of Pydantic's type `Json`."""

import json
import math

from hotloop.structured_output.patterns import NO_CHARACTER, escaped, repeat
from hotloop.structured_output.shapes import Node, Shape, Shapes, whole_range
from hotloop.structured_output.validation import Validator

_MAX_DEPTH, _MAX_FREE_DEPTH = 5, 2  # A regex cannot nest without a limit.
_MAX_LISTED = 200  # integers of a range
_CHARACTER, _COMMA, _COLON = r'[^"\\\x00-\x1f]', ", ?", ": ?"


def json_regex(node: Node, shapes: Shapes, validator: Validator, depth: int = _MAX_DEPTH) -> str:
    """Returns a regex for JSON with the types, keys, constants and sizes of a node.

    Validators do not look into such a string, so patterns, sets and the bounds of fractions are not enforced.
    """
    depth = depth if node else min(depth, _MAX_FREE_DEPTH)

    def inner(member: Node) -> str:
        return json_regex(member, shapes, validator, depth - 1)

    def of_object(shape: Shape) -> str:
        def member(name: str) -> str:
            return _constant(name) + _COLON + inner(shapes.of_property(shape, name))

        if not shape.names and not shape.is_closed:
            pair = _string(0, math.inf) + _COLON + inner(shapes.of_property(shape, ""))
            return rf"\{{{_row(pair, shape)}\}}"
        names = sorted(shape.names, key=lambda name: name not in shape.required)
        later = (f"(?:{_COMMA}{member(name)}){'' if name in shape.required else '?'}" for name in names[1:])
        return rf"\{{(?:{''.join([*map(member, names[:1]), *later])}){'' if shape.required else '?'}\}}"

    def of_shape(shape: Shape) -> str:
        if shape.values is not None:
            return "|".join(map(_constant, shape.values))
        if shape.type in ("string", "number"):
            return _string(shape.least, shape.most) if shape.type == "string" else _number(shape)
        if shape.type == "object":
            return of_object(shape) if depth > 0 else NO_CHARACTER
        if depth <= 0:
            return NO_CHARACTER
        return rf"\[{_COMMA.join(map(inner, shape.first)) or _row(inner(shape.rest), shape)}\]"

    regex = "(?:" + ("|".join(map(of_shape, shapes.of(node))) or NO_CHARACTER) + ")"
    validator.spend(len(regex) // 8)
    return regex


def _constant(value: object) -> str:
    return escaped(json.dumps(value, ensure_ascii=False))


def _string(least: int, most: float) -> str:
    return f'"{_CHARACTER}{repeat(least, most)}"'


def _row(item: str, shape: Shape) -> str:
    more = repeat(max(shape.least - 1, 0), shape.most - 1) if shape.most else ""
    return f"(?:{item}(?:{_COMMA}{item}){more}){'' if shape.least else '?'}" if shape.most else ""


def _number(shape: Shape) -> str:
    low, high = whole_range(shape)
    if shape.is_integer and high - low < _MAX_LISTED:
        return "|".join(map(str, range(int(low), int(high) + 1)))
    whole = "[1-9][0-9]{0,14}" if shape.is_integer and low > 0 else "(?:0|[1-9][0-9]{0,14})"
    return ("-?" if shape.low[0] < 0 else "") + whole + ("" if shape.is_integer else r"(?:\.[0-9]{1,15})?")

"""Allows for the rounding of numbers, which llguidance reads as decimals and a client reads as floats."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction

from hotloop.structured_output.schema import Schema, is_number

NINE_DECIMALS = 1e-9  # As a `multipleOf`, this only limits the digits.


def divides_in_floats(step: float, value: float) -> bool:
    """Returns whether `jsonschema` finds the value a multiple of the step. It does not for 0.3 and 0.1."""
    try:
        return (value / step).is_integer() if isinstance(step, float) else not value % step
    except OverflowError:
        return False


def divides_exactly(step: float, value: float) -> bool:
    return abs(value) < math.inf and not Fraction(repr(value)) % Fraction(repr(step))


def is_read_exactly(number: float) -> bool:
    """Returns whether a float64, into which llguidance reads a number's digits, can hold them all."""
    if isinstance(number, int):
        return abs(number) <= 2**53
    return int("".join(map(str, Decimal(repr(number)).normalize().as_tuple().digits)) or 0) <= 2**53


def narrow_bounds(schema: Schema) -> None:
    """Keeps numbers from coming so close to a bound that a client rounds them onto it.

    0.99999999999999999999 is below 1, but a client reads it as 1. So a number with an exclusive bound of an ordinary
    size gets at most nine decimals. Other exclusive bounds, and those with too many digits, move inwards to 15 digits.
    """
    stepped = schema.get("type") == "integer" or "multipleOf" in schema
    for keyword, rounding, tightest in ("minimum", ROUND_CEILING, max), ("maximum", ROUND_FLOOR, min):
        context, exclusive = Context(15, rounding), "exclusive" + keyword.title()
        if schema.get(exclusive) is True and keyword in schema:  # as draft 4 writes it
            schema[exclusive] = schema[keyword]
        for name in keyword, exclusive:
            if is_number(schema.get(name)) and not is_read_exactly(schema[name]):
                schema[name] = float(context.create_decimal(repr(schema[name])))
        bound = schema.get(exclusive)
        if stepped or not (is_number(bound) and bound):
            continue
        if 1e-3 <= abs(bound) <= 1e6 and round(bound, 6) == bound:
            schema["multipleOf"] = NINE_DECIMALS
        else:
            step = context.next_plus if keyword == "minimum" else context.next_minus
            inside = float(step(Decimal(repr(schema.pop(exclusive)))))
            schema[keyword] = tightest(inside, schema[keyword]) if is_number(schema.get(keyword)) else inside

"""Rewrites a JSON schema so that every value which its grammar allows is valid, or refuses the schema.

llguidance refuses most keywords that it cannot enforce. This module handles those that it enforces only roughly.
"""

import json
import re
from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from itertools import permutations, takewhile
from typing import Any

from hotloop.core.errors import InputError, brief
from hotloop.structured_output.overlap import Overlap, Rule
from hotloop.structured_output.schema import NUMBERS, REGEX_PART, Schema, close_objects, is_number, reachable, target

_MAX_TAGS = 8  # required properties that are tried as the tag of a union

# Validators differ on whether these classes are ASCII or Unicode. The wider reading is the safe one to exclude.
_WIDE_CLASSES = {r"\d": r"\p{Nd}", r"\w": r"\p{L}\p{N}_", r"\s": r"\s\x1c-\x1f"}
_OPPOSITES = {name.upper(): f"[^{members}]" for name, members in _WIDE_CLASSES.items()}
_LITERALS = {character: "\\" + character for character in "[&~"}  # in a class, only Rust reads these as operators

_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")  # look-arounds, word boundaries and back-references


def enforceable(schema: Schema, param: str, strict: bool = True) -> Schema:
    """Returns a copy of the schema whose grammar allows only valid values. `param` is the field that an error names.

    Unless `strict`, nothing is refused: the copy enforces all that it can, and ignores the rest.
    """
    root: Schema = json.loads(json.dumps(schema))
    try:
        (_refuse_unenforceable if strict else _relax)(root)
    except InputError as error:
        raise InputError(f"in {param}, {error}", param) from None
    for part in reachable(root):
        _rename_one_of(part)
        _narrow_bounds(part)
        _narrow_patterns(part)
        if not isinstance(part.get("items"), list):  # it then means nothing, but makes llguidance skip prefixItems
            part.pop("additionalItems", None)
    return root


def _refuse_unenforceable(root: Schema) -> None:
    if "draft-03" in str(root.get("$schema")):
        raise InputError("$schema of draft 3 cannot be enforced; use draft 4 or a later one")
    _check_references(root)
    for part in reachable(root):
        _check(part)
    overlap = Overlap()
    for _, one, other in _overlapping_branches(root, overlap):
        both = f"a value may fit both its branches {one + 1} and {other + 1}"
        remedy = "use anyOf, or give each branch a required property with a const of its own"
        cause = "it is too complex" if overlap.exhausted else both
        raise InputError(f"oneOf cannot be enforced, since {cause}; {remedy}")


def _relax(root: Schema) -> None:
    """Drops the values that llguidance refuses even when it is lenient, and separates the branches of each `oneOf`."""
    for part in reachable(root):
        if _NOT_REGULAR.search(str(part.get("pattern", ""))):
            del part["pattern"]
        for keyword in NUMBERS:
            if is_number(value := part.get(keyword)) and value and not 1e-6 <= abs(value) < 2**53:
                del part[keyword]
    overlap = Overlap()
    for branches, one, other in list(takewhile(lambda _: not overlap.exhausted, _overlapping_branches(root, overlap))):
        own_keys, rival_keys = (_required_keys(root, branches[index]) for index in (one, other))
        if isinstance(own := branches[one], dict) and (extra := rival_keys - own_keys):
            # A value without this key cannot fit the other branch.
            own["properties"] = Rule(root, own).get("properties", dict) | {min(extra): False}
        elif rival_keys and own_keys > rival_keys:  # Its values have all the keys that the other branch needs.
            branches[one] = False


def _check_references(root: Schema) -> None:
    """Refuses a `$ref` from `#` below a nested `$id`. It starts at that schema, but `target` starts at the root."""
    keyword = "id" if "draft-04" in str(root.get("$schema")) else "$id"
    pending = [(value, False) for value in root.values()]
    for value, is_nested in pending:  # which grows
        if isinstance(value, dict):
            is_nested |= isinstance(value.get(keyword), str) and not value[keyword].startswith("#")
            if is_nested and str(value.get("$ref")).startswith("#"):
                raise InputError(f"a $ref below a nested {keyword} cannot be enforced; refer to $defs at the root")
            value = list(value.values())
        if isinstance(value, list):
            pending += [(inner, is_nested) for inner in value]


def _check(schema: Schema) -> None:
    step, min_keys, required = (schema.get(keyword) for keyword in ("multipleOf", "minProperties", "required"))
    if isinstance(step, float) and Decimal(step) != Decimal(repr(step)):
        cause = "validators reject some of its multiples in floating point"
        problem = f"multipleOf of {step} cannot be enforced, since {cause}"
        raise InputError(f"{problem}; ask for an integer in a smaller unit")
    names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    if isinstance(min_keys, int) and min_keys > len(names) + 1:
        problem = f"minProperties of {brief(min_keys)} cannot be enforced, since the model could repeat a key"
        raise InputError(f"{problem}; list the keys in required")
    values: list[Any] = [schema.get("const"), schema.get("enum")]
    for value in values:  # which grows
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif is_number(value) and not _is_read_exactly(value):
            raise InputError(f"{brief(value)} in const or enum has too many digits to be enforced; use a string")


def _overlapping_branches(root: Schema, overlap: Overlap) -> Iterator[tuple[list[Any], int, int]]:
    """Yields a `oneOf`'s branches and two indices, if what the grammar writes for the first may fit the second."""
    closed = json.loads(json.dumps(root))
    close_objects(closed)
    for given, written in zip(reachable(root), reachable(closed), strict=True):
        branches = given.get("oneOf")
        if not isinstance(branches, list) or _are_tagged(branches, root):
            continue
        siblings = Rule(closed, {keyword: value for keyword, value in written.items() if keyword != "oneOf"})
        for one, other in permutations(range(len(branches)), 2):
            if overlap.exists([siblings, Rule(closed, written["oneOf"][one]), Rule(root, branches[other])]):
                yield branches, one, other


def _required_keys(root: Schema, branch: object) -> set[str]:
    return set(map(str, Rule(root, _followed(root, branch) or {}).get("required", list)))


def _followed(root: Schema, branch: object) -> Schema | None:
    """Returns the schema that a branch is or refers to."""
    if not isinstance(branch, dict):
        return None
    return target(root, branch["$ref"]) if "$ref" in branch else branch


def _are_tagged(branches: list[Any], root: Schema) -> bool:
    """Returns whether each branch has a `const` of its own, or an object's property does.

    Long unions are of this kind.
    """

    def differ(schemas: list[Any]) -> bool:
        values = [part.get("const") if isinstance(part, dict) and "$ref" not in part else None for part in schemas]
        return all(isinstance(value, str | int) for value in values) and len(set(values)) == len(values)

    parts = [_followed(root, branch) for branch in branches]
    if "draft-04" in str(root.get("$schema")) or not all(isinstance(p, dict) and "$ref" not in p for p in parts):
        return False
    objects = [Rule(root, part) for part in parts if part and part.get("type") == "object"]
    keys = objects[0].get("required", list) if parts and len(objects) == len(parts) else []
    tags = (key for key in keys[:_MAX_TAGS] if isinstance(key, str))
    common = (tag for tag in tags if all(tag in rule.get("required", list) for rule in objects))
    return differ(parts) or any(differ([rule.of_property(tag).schema for rule in objects]) for tag in common)


def _rename_one_of(schema: Schema) -> None:
    """Renames `oneOf` to `anyOf`, which is the same once the branches exclude each other.

    The keywords keep their order, since the output follows it.
    """
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"/oneOf(?=/\d)", "/anyOf", reference)
    if "anyOf" not in schema:
        for keyword in list(schema):
            schema["anyOf" if keyword == "oneOf" else keyword] = schema.pop(keyword)
    elif "oneOf" in schema and isinstance(schema.setdefault("allOf", []), list):
        schema["allOf"].append({"anyOf": schema.pop("oneOf")})


def _is_read_exactly(number: float) -> bool:
    """Returns whether a float64, into which llguidance reads a number's digits, can hold them all."""
    if isinstance(number, int):
        return abs(number) <= 2**53
    return int("".join(map(str, Decimal(repr(number)).normalize().as_tuple().digits)) or 0) <= 2**53


def _narrow_bounds(schema: Schema) -> None:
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
            if is_number(schema.get(name)) and not _is_read_exactly(schema[name]):
                schema[name] = float(context.create_decimal(repr(schema[name])))
        bound = schema.get(exclusive)
        if stepped or not (is_number(bound) and bound):
            continue
        if 1e-3 <= abs(bound) <= 1e6 and round(bound, 6) == bound:
            schema["multipleOf"] = 1e-9
        else:
            step = context.next_plus if keyword == "minimum" else context.next_minus
            inside = float(step(Decimal(repr(schema.pop(exclusive)))))
            schema[keyword] = tightest(inside, schema[keyword]) if is_number(schema.get(keyword)) else inside


def _narrow_patterns(schema: Schema) -> None:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _portable(schema["pattern"])
    keyed = schema.get("patternProperties")
    if isinstance(keyed, dict) and any(re.search(r"\\[dwsDWS]", pattern) for pattern in keyed):
        schema["patternProperties"] = {_portable(pattern): inner for pattern, inner in keyed.items()}
        schema["additionalProperties"] = False  # a key that matches no pattern here might match one in a validator


def _portable(pattern: str) -> str:
    """Returns a pattern for Rust's regex engine that matches only what this one matches in Python and JavaScript."""

    def rewritten(found: re.Match[str]) -> str:
        part = found[0]
        if not part.startswith("["):
            return _OPPOSITES.get(part, part)
        changes = _LITERALS | (_WIDE_CLASSES if part.startswith("[^") else _OPPOSITES)
        return "[" + re.sub(r"\\.|.", lambda member: changes.get(member[0], member[0]), part[1:])

    return REGEX_PART.sub(rewritten, pattern)

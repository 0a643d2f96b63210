"""Decides whether a value can fit several JSON schemas at once.

A keyword that is not understood here is taken to allow everything. So "no" is always right, and "yes" means "perhaps".
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from hotloop.structured_output.schema import BOUNDS, SIZES, Schema, is_number, shared_types, target, types_of

_MAX_STEPS, _MAX_DEPTH = 200_000, 100  # references and alternatives multiply, and may form cycles


class Rule(NamedTuple):
    """A schema, with the document in which its references are looked up."""

    root: Schema
    schema: Any

    def get(self, keyword: str, kind: type) -> Any:
        """Returns the keyword's value, or an empty one if it is missing or of the wrong type."""
        value = self.schema.get(keyword)
        return value if isinstance(value, kind) else kind()

    def of_property(self, name: str) -> "Rule":
        others = True if "patternProperties" in self.schema else self.schema.get("additionalProperties")
        return Rule(self.root, self.get("properties", dict).get(name, others))

    def of_item(self, index: int) -> "Rule":
        first = self.get("prefixItems", list)
        return Rule(self.root, first[index] if index < len(first) else self.schema.get("items"))


class Overlap:
    """A search for values that fit several schemas.

    Its work is bounded, and once that is used up, every answer is "perhaps".
    """

    def __init__(self) -> None:
        self._steps = 0

    @property
    def exhausted(self) -> bool:
        return self._steps > _MAX_STEPS

    def exists(self, rules: list[Rule], depth: int = 0) -> bool:
        """Returns whether some value may fit all of the rules."""
        return any(self._exists(plain, depth) for plain in self._alternatives(rules, depth))

    def fits(self, value: object, rules: list[Rule], depth: int = 0) -> bool:
        """Returns whether this value may fit all of the rules."""
        return any(self._fits(value, plain, depth) for plain in self._alternatives(rules, depth))

    def _alternatives(self, rules: list[Rule], depth: int) -> Iterator[list[Rule]]:
        """Follows `$ref`, `allOf`, `anyOf` and `oneOf`. A value that fits the rules fits all of one alternative."""
        pending = [(rules, list[Rule]())]
        while pending:
            unread, plain = pending.pop()
            self._steps += 1 + len(unread) + len(plain)
            if self.exhausted or depth > _MAX_DEPTH:
                yield []
                return
            if not unread:
                yield plain
                continue
            (root, schema), *rest = unread
            if not isinstance(schema, dict):
                pending += [] if schema is False else [(rest, plain)]
                continue
            rule = Rule(root, schema := _as_its_draft_reads(root, schema))
            rest += [Rule(root, part) for part in rule.get("allOf", list)]
            rest += [Rule(root, target(root, schema["$ref"]))] if "$ref" in schema else []
            rest += [Rule(root, {"anyOf": schema["oneOf"]})] if "oneOf" in schema else []
            branches = rule.get("anyOf", list) or [True]
            self._steps += len(branches) * (1 + len(rest) + len(plain))
            if not self.exhausted:
                pending += [([Rule(root, branch), *rest], [*plain, rule]) for branch in branches]
            else:
                pending.append(([], []))

    def _exists(self, plain: list[Rule], depth: int) -> bool:
        for rule in plain:
            if (values := _named_values(rule)) is not None:
                return any(self._fits(value, plain, depth) for value in values)
        return any(self._exists_of_type(name, plain, depth) for name in _shared_types(plain))

    def _exists_of_type(self, name: str, plain: list[Rule], depth: int) -> bool:
        def numbers(keyword: str) -> list[float]:
            return [rule.schema[keyword] for rule in plain if is_number(rule.schema.get(keyword))]

        if name in ("number", "integer"):
            low = max([-math.inf, *numbers("minimum"), *numbers("exclusiveMinimum")])
            high = min([math.inf, *numbers("maximum"), *numbers("exclusiveMaximum")])
            return low < high or (low == high and self._fits(low, plain, depth))
        if name not in SIZES:
            return True
        min_size = max([0, *numbers("min" + SIZES[name])])
        if min_size > min([math.inf, *numbers("max" + SIZES[name])]):
            return False
        if name == "object":
            required = dict.fromkeys(key for rule in plain for key in self._required(rule))
            return all(self.exists([rule.of_property(key) for rule in plain], depth + 1) for key in required)
        return name != "array" or not min_size or self.exists([rule.of_item(0) for rule in plain], depth + 1)

    def _required(self, rule: Rule) -> list[str]:
        self._steps += len(names := rule.get("required", list))
        return [name for name in names if isinstance(name, str)] if not self.exhausted else []

    def _fits(self, value: Any, plain: list[Rule], depth: int) -> bool:
        if self.exhausted:
            return True
        if not types_of(value) & _shared_types(plain) or not all(_within_limits(value, rule) for rule in plain):
            return False
        for rule in plain:
            values = _named_values(rule)
            self._steps += 1 + len(values or ()) // 16
            if values is not None and not any(types_of(v) == types_of(value) for v in values if v == value):
                return False
        if isinstance(value, dict):
            is_complete = all(key in value for rule in plain for key in self._required(rule))
            members = ((inner, [rule.of_property(key) for rule in plain]) for key, inner in value.items())
            return is_complete and all(self.fits(inner, rules, depth + 1) for inner, rules in members)
        items = enumerate(value) if isinstance(value, list) else ()
        return all(self.fits(item, [rule.of_item(index) for rule in plain], depth + 1) for index, item in items)


def _as_its_draft_reads(root: Schema, schema: Schema) -> Schema:
    """Up to draft 7, nothing beside a `$ref` counts and there is no `prefixItems`. Draft 4 has no `const` either."""
    if not (draft := re.search(r"draft-0([4-7])", str(root.get("$schema", ""))[:100])):
        return schema
    unknown = ("prefixItems", "const") if draft[1] == "4" else ("prefixItems",)
    return {"$ref": schema["$ref"]} if "$ref" in schema else {k: v for k, v in schema.items() if k not in unknown}


def _named_values(rule: Rule) -> list[Any] | None:
    values = rule.schema["enum"] if isinstance(rule.schema.get("enum"), list) else None
    if "const" not in rule.schema:
        return values
    return [rule.schema["const"]] if values is None or rule.schema["const"] in values else []


def _shared_types(plain: list[Rule]) -> set[str]:
    stated = (rule.get("type", list) or rule.get("type", str) for rule in plain)
    return set(shared_types(*filter(None, stated)))


def _within_limits(value: Any, rule: Rule) -> bool:
    limits = {keyword: limit for keyword, limit in rule.schema.items() if is_number(limit)}
    if is_number(value):
        for name in "Minimum", "Maximum":  # draft 4 marks a bound as exclusive with a flag
            if rule.schema.get("exclusive" + name) is True and name.lower() in limits:
                limits["exclusive" + name] = limits[name.lower()]
        with suppress(OverflowError):  # the remainder is exact only for a step such as 3 or 0.25
            if (step := limits.get("multipleOf")) and not step % 2**-20 and value % step:
                return False
        return all(compare(value, limits[keyword]) for keyword, compare in BOUNDS.items() if keyword in limits)
    if not (size := SIZES.get(min(types_of(value)))):
        return True
    if isinstance(value, str) and (pattern := rule.get("pattern", str)):
        from pydantic_core import SchemaError, SchemaValidator, core_schema  # It would add 15 ms to every start.

        with suppress(SchemaError):  # Rust's regexes take linear time, whatever pattern a client sends
            if not SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(value):
                return False
    return bool(limits.get("min" + size, 0) <= len(value) <= limits.get("max" + size, math.inf))

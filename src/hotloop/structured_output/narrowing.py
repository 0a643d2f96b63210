"""Narrows a JSON schema to a plain one, all of whose values are valid by the original.

The plain schema has only `anyOf`, references to its own `$defs`, and keywords that llguidance or the guard enforces.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import combinations, islice
from typing import Any, NamedTuple

from hotloop.core.errors import InputError, brief
from hotloop.structured_output.bounds import NINE_DECIMALS, is_read_exactly, narrow_bounds
from hotloop.structured_output.embedded import json_regex
from hotloop.structured_output.formats import COMMON_FORMATS, FORMATS
from hotloop.structured_output.keys import other_keys
from hotloop.structured_output.patterns import NO_CHARACTER, fullmatch, is_empty, string_schema
from hotloop.structured_output.schema import Schema, identity, is_number
from hotloop.structured_output.shapes import MAX_SHAPES, TYPE_SHAPES, Node, Shape, Shapes, joined, whole_range
from hotloop.structured_output.terms import NOTHING, read
from hotloop.structured_output.validation import TOO_COMPLEX, Validator

_MAX_INLINE_DEPTH = 8  # llguidance's JSON parser limits nesting.
_MAX_INLINE_CHARS = 100
_MAX_COUNTED = 4096  # llguidance writes a rule for each item that `maxItems` counts, and a greater limit is lowered.
_LARGEST = 2**53 - 1


class _Entry(NamedTuple):
    """An array or an object, with the node of each of its members."""

    shape: Shape
    members: dict[str, Node]
    patterns: dict[str, Node]
    others: Node

    @property
    def needs(self) -> list[Node]:
        shape = self.shape
        if shape.type == "array":
            return [shape.item(index) for index in range(min(shape.least, len(shape.first) + 1))]
        return [self.members[name] for name in shape.required]

    @property
    def nodes(self) -> list[Node]:
        return [*self.members.values(), *self.patterns.values(), self.others, *self.shape.first]


def narrowed(schema: Schema) -> Schema:
    """Returns the plain schema. Raises `InputError` if the schema is malformed, or if no value is left."""
    try:
        return _Narrowing(joined((), read(schema))).schema()
    except (RecursionError, OverflowError):
        raise InputError(TOO_COMPLEX) from None


class _Narrowing:
    def __init__(self, root: Node) -> None:
        self._root, self._validator = root, Validator()
        self._shapes = Shapes(self._validator)
        self._scalars: dict[Node, list[Schema]] = {}
        self._entries: dict[Node, list[_Entry]] = {}
        self._live: set[Node] = set()  # the nodes that have a finite value
        self._uses: Counter[Node] = Counter()
        self._numbers: dict[Node, int] = {}
        self._alike: dict[str, Node] = {}
        self._defined: list[Node] = []

    def schema(self) -> Schema:
        self._explore()
        self._find_live()
        if self._root not in self._live:
            raise InputError(self._why_empty())
        root, definitions = self._body(self._root, 0), {}
        for node in self._defined:  # which grows
            definitions[str(self._numbers[node])] = self._body(node, 0)
        return root | ({"$defs": definitions} if definitions else {})

    def _explore(self) -> None:
        pending = [self._root]
        for node in pending:  # which grows
            self._uses[node] += 1
            if node in self._entries:
                continue
            shapes = self._shapes.of(node)
            self._entries[node], self._scalars[node] = [], [{}]
            if shapes != TYPE_SHAPES:
                nested = [shape for shape in shapes if shape.values is None and shape.type in ("array", "object")]
                self._scalars[node] = self._scalars_of(node, shapes)
                self._entries[node] = [variant for shape in nested for variant in self._variants(self._entry(shape))]
                pending += [inner for entry in self._entries[node] for inner in entry.nodes]

    def _entry(self, shape: Shape) -> _Entry:
        if shape.type == "array":
            return _Entry(shape, {}, {}, shape.rest)
        names, patterns, others = other_keys(shape, self._shapes, self._validator)
        members = {name: self._shapes.of_property(shape, name) for name in [*shape.names, *names]}
        return _Entry(shape, members, patterns, others)

    def _variants(self, entry: _Entry) -> list[_Entry]:
        """Keeps patterns away from properties that match them, since llguidance cannot intersect nested schemas."""

        def is_nested(node: Node) -> bool:
            shapes = self._shapes.of(node)
            return shapes != TYPE_SHAPES and any(shape.type in ("array", "object") for shape in shapes)

        patterns = [pattern for pattern, node in entry.patterns.items() if is_nested(node)]
        self._validator.spend(len(patterns) * len(entry.members))
        clashing = [name for name in entry.members if any(fullmatch(pattern, name, True) for pattern in patterns)]
        if not clashing:
            return [entry]
        without = entry._replace(members=entry.members | dict.fromkeys(clashing, (NOTHING,)))
        return [entry._replace(patterns={}, others=(NOTHING,)), without]

    def _find_live(self) -> None:
        while True:
            before = len(self._live)
            for node in reversed(self._entries):
                if node not in self._live and (self._scalars[node] or any(map(self._is_live, self._entries[node]))):
                    self._live.add(node)
            if len(self._live) == before:
                return

    def _is_live(self, entry: _Entry) -> bool:
        self._validator.spend()
        shape = entry.shape
        if shape.type == "array":
            return self._live.issuperset(entry.needs) and shape.least <= self._most_items(shape)
        available = math.inf if self._is_open(entry) else sum(node in self._live for node in entry.members.values())
        return self._live.issuperset(entry.needs) and shape.least <= available

    def _is_open(self, entry: _Entry) -> bool:
        return not self._live.isdisjoint([entry.others, *entry.patterns.values()])

    def _most_items(self, shape: Shape) -> float:
        nodes = [*shape.first, shape.rest]
        most = min(shape.most, next((n for n, node in enumerate(nodes) if node not in self._live), math.inf))
        if shape.is_set:
            options = [option for node in dict.fromkeys(nodes) for option in self._shapes.of(node)]
            values = {identity(value) for option in options for value in option.values or ()}
            most = min(most, len(values) + sum(_count(option) for option in options if option.values is None))
        return most

    def _why_empty(self) -> str:
        node, path, seen, dead = self._root, "", set(), []
        while node not in seen and node not in self._shapes.causes:
            seen.add(node)
            for entry in self._entries[node][:1]:
                names = entry.shape.required or range(len(entry.needs))
                dead = [pair for pair in zip(names, entry.needs, strict=True) if pair[1] not in self._live]
                path, node = (f"{path}/{dead[0][0]}", dead[0][1]) if dead else (path, node)
        cause = self._shapes.causes.get(node, "its keywords are unsatisfiable, or no grammar holds them; loosen them")
        if dead and node not in self._shapes.causes and self._entries[node]:
            cause = "it must hold itself without end; make that part optional"
        return f"no valid value can be written{f' for {brief(path)}' if path else ''}, since {cause}"

    def _scalars_of(self, node: Node, shapes: list[Shape]) -> list[Schema]:
        found: list[Schema] = []
        values = {identity(value): value for shape in shapes for value in shape.values or ()}
        for shape in shapes:
            if shape.values is None and shape.type in ("number", "string"):
                found += _number(shape) if shape.type == "number" else self._string(shape)
        for name, members in ("boolean", [True, False]), ("null", [None]):
            if all(identity(member) in values for member in members):
                found.append({"type": name})
                values = {key: value for key, value in values.items() if key not in map(identity, members)}
        exact = list(filter(_has_exact_numbers, values.values()))
        if len(exact) < len(values):
            self._shapes.causes[node] = "its const or enum has a number with too many digits; use a string"
        return ([{"enum": exact}] if exact else []) + found

    def _string(self, shape: Shape) -> list[Schema]:
        regexes = list(shape.regexes)
        if shape.content:
            regexes.append(json_regex(joined((), shape.content), self._shapes, self._validator))
        if shape.regexes and (regexes[1:] or shape.least or shape.most < math.inf or NO_CHARACTER in regexes[0]):
            self._validator.spend(100)
            if is_empty(regexes, shape.least, shape.most):
                return []
        self._validator.spend(sum(map(len, regexes)) // 16)
        # Tool calls that are not spelled as JSON can hold a pattern and a format, but not two patterns.
        named = next((name for name in COMMON_FORMATS if regexes[1:] and FORMATS[name] in regexes), None)
        schema = string_schema([own for own in regexes if own != FORMATS.get(named or "")], shape.least, shape.most)
        return [schema | ({"format": named} if named else {})]

    def _reference(self, node: Node, depth: int) -> Schema | bool:
        if node not in self._live:
            return False
        if not self._entries[node]:  # Many properties may have the same long regex, such as that of a URI.
            if len(text := str(self._scalars[node])) < _MAX_INLINE_CHARS:
                return self._body(node, depth)
            node = self._alike.setdefault(text, node)
        elif self._uses[node] == 1 and depth < _MAX_INLINE_DEPTH:
            return self._body(node, depth + 1)
        if node not in self._numbers:
            self._numbers[node] = len(self._numbers)
            self._defined.append(node)
        return {"$ref": f"#/$defs/{self._numbers[node]}"}

    def _body(self, node: Node, depth: int) -> Schema:
        options: list[Schema] = []
        for entry in filter(self._is_live, self._entries[node]):
            options += [self._array(entry.shape, depth)] if entry.shape.type == "array" else self._objects(entry, depth)
        options += self._scalars[node]
        return dict(options[0]) if len(options) == 1 else {"anyOf": options}

    def _array(self, shape: Shape, depth: int) -> Schema:
        most = self._most_items(replace(shape, is_set=False))
        if most > _MAX_COUNTED:
            most = math.inf if shape.most == math.inf else max(_MAX_COUNTED, shape.least)
        first = [self._reference(node, depth) for index, node in enumerate(shape.first) if index < most]
        schema: Schema = {"type": "array"} | ({"prefixItems": first} if first else {})
        schema["items"] = self._reference(shape.rest, depth) if most > len(first) else False
        schema |= {"minItems": shape.least} if shape.least else {}
        schema |= {"maxItems": most} if most < math.inf else {}
        return schema | ({"uniqueItems": True} if shape.is_set and most > 1 else {})

    def _objects(self, entry: _Entry, depth: int) -> Iterator[Schema]:
        """Yields the variants of an object. llguidance counts keys only in objects with no optional properties."""
        shape, is_open = entry.shape, self._is_open(entry)
        optional = [name for name, node in entry.members.items() if node in self._live and name not in shape.required]
        lacking, room = max(shape.least - len(shape.required), 0), shape.most - len(shape.required)
        if not lacking and room >= (math.inf if is_open else len(optional)):
            yield self._object(entry, depth)
            return
        depth, closed = _MAX_INLINE_DEPTH, entry._replace(patterns={}, others=(NOTHING,))
        counts = {"minProperties": shape.least} if lacking else {}
        counts |= {"maxProperties": int(shape.most)} if room < math.inf else {}
        if is_open:
            yield self._object(_keeping(entry, optional, (), ()), depth) | counts
        if len(optional) > 4 and lacking <= 1 and room in (1, math.inf):  # It can count to one, though.
            yield self._object(closed, depth) | counts
            return
        variants = (
            _keeping(entry if room == math.inf else closed, optional, added, kept)
            for added in combinations(optional, lacking)
            for later in [optional[optional.index(added[-1]) + 1 :] if added else optional]
            for kept in combinations(later, int(min(room - lacking, len(later))))
        )
        yield from (self._object(variant, depth) for variant in islice(variants, MAX_SHAPES))

    def _object(self, entry: _Entry, depth: int) -> Schema:
        self._validator.spend(1 + len(entry.members))
        is_open = self._is_open(entry)
        members = {name: node for name, node in entry.members.items() if is_open or node in self._live}
        schema: Schema = {"type": "object"}
        schema["properties"] = {name: self._reference(node, depth) for name, node in members.items()}
        schema |= {"required": list(entry.shape.required)} if entry.shape.required else {}
        if is_open and entry.patterns:
            schema["patternProperties"] = {key: self._reference(node, depth) for key, node in entry.patterns.items()}
        return schema | {"additionalProperties": self._reference(entry.others, depth)}


def _keeping(entry: _Entry, optional: list[str], added: tuple[str, ...], kept: tuple[str, ...]) -> _Entry:
    """Returns an object in which, of the optional properties, `added` are required and only `kept` stay optional."""
    dropped = dict.fromkeys(set(optional) - {*added, *kept}, (NOTHING,))
    shape = replace(entry.shape, required=entry.shape.required + added)
    return entry._replace(shape=shape, members=entry.members | dropped)


def _count(shape: Shape) -> float:
    """Returns how many values a shape has at most."""
    low, high = whole_range(shape)
    return high - low + 1 if shape.is_integer else math.inf


def _has_exact_numbers(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_has_exact_numbers, value.values() if isinstance(value, dict) else value))
    return not is_number(value) or is_read_exactly(value)


def _number(shape: Shape) -> list[Schema]:
    """Returns a schema for numbers, unless none is left. Bounds move inwards to a size that llguidance can read."""
    schema: Schema = {"type": "integer" if shape.is_integer else "number"}
    low, high = whole_range(shape)
    bounds = [(low, False), (-high, False)] if shape.is_integer else [shape.low, shape.high]
    for sign, name, (bound, is_exclusive) in zip((1, -1), ("minimum", "maximum"), bounds, strict=True):
        if bound > _LARGEST:
            return []
        if 0 < abs(bound) < 1e-6:
            bound, is_exclusive = 1e-6 if bound > 0 else 0, False
        if bound > -math.inf:
            schema["exclusive" + name.title() if is_exclusive else name] = sign * max(bound, -_LARGEST) + 0
    if shape.steps:
        if NINE_DECIMALS in shape.steps or not _has_multiple(shape):
            return []
        first, *others = ({"multipleOf": step} for step in shape.steps)
        schema |= first | ({"allOf": others} if others else {})
    narrow_bounds(schema)
    return [schema]


def _has_multiple(shape: Shape) -> bool:
    steps = [Fraction(repr(step)) for step in (*shape.steps, *[1] * shape.is_integer)]
    step = Fraction(math.lcm(*(own.numerator for own in steps)), math.gcd(*(own.denominator for own in steps)))
    if -math.inf in (shape.low[0], shape.high[0]):
        return True
    scaled = [(Fraction(repr(bound)) / step, is_exclusive) for bound, is_exclusive in (shape.low, shape.high)]
    return sum(math.floor(bound) + 1 if is_exclusive else math.ceil(bound) for bound, is_exclusive in scaled) <= 0

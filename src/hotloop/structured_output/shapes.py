"""Turns terms into shapes: alternatives of one type each, with no negation or composition left in them.

Every value of a shape fits the terms that it was made from. Values are lost only where a shape cannot describe them,
or where there would be too many shapes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, pairwise, zip_longest
from typing import Any, TypeAlias

from hotloop.core.errors import brief
from hotloop.structured_output.formats import WEB_URL, WEB_URL_LENGTH, format_regex
from hotloop.structured_output.patterns import MAX_EXCLUDED_CHARS, Pattern, is_empty, other_than
from hotloop.structured_output.schema import BOUNDS, NUMBERS, SIZES, is_number, types_of
from hotloop.structured_output.terms import ANYTHING, NOTHING, Term
from hotloop.structured_output.validation import Validator, item_terms

Node: TypeAlias = tuple[Term, ...]  # the terms that one value must fit
Bound: TypeAlias = tuple[float, bool]  # a lower bound, or a negated upper one, and whether it is exclusive

MAX_SHAPES = 32  # that conditions and negations may split a value into; a plain union may have more
_MAX_LOOKAHEAD = 6  # levels of an object that are searched for a contradiction
_NO_BOUND: Bound = -math.inf, False
_KEYED = {"properties", "patternProperties", "additionalProperties", "propertyNames", "unevaluatedProperties"}
_IMPLYING = {
    "object": {"properties", "patternProperties", "required"},
    "array": {"items", "prefixItems"},
    "string": {"minLength", "maxLength", "pattern"},
    "number": set(NUMBERS),
}


@dataclass(frozen=True)
class Shape:
    """Values of one type. If `values` is set, they are those, and nothing else here counts."""

    type: str
    values: tuple[Any, ...] | None = None
    least: int = 0  # characters, items or properties
    most: float = math.inf
    # Numbers
    is_integer: bool = False
    low: Bound = _NO_BOUND
    high: Bound = _NO_BOUND
    steps: tuple[float, ...] = ()
    # Strings
    regexes: tuple[str, ...] = ()
    content: Term | None = None  # of the JSON that the string holds
    # Arrays
    first: tuple[Node, ...] = ()
    rest: Node = ()
    is_set: bool = False
    witnesses: int = 0  # first items that have been given to a `contains`
    # Objects
    required: tuple[str, ...] = ()
    keyed: tuple[Term, ...] = ()  # the terms that say something about keys
    extra: dict[str, Node] = field(default_factory=dict)  # what negations ask of properties

    @property
    def names(self) -> list[str]:
        """The keys that an object's terms name, in order."""
        listed = (name for term in self.keyed for name in term.get("properties", ()))
        return list(dict.fromkeys(chain(listed, self.required, self.extra)))

    @property
    def is_closed(self) -> bool:
        """Whether an object is written with its named keys only. A model could otherwise invent keys for ever."""
        others = [term.get("additionalProperties") for term in self.keyed]
        if any(others) or any(term.get("patternProperties") or term.get("propertyNames") for term in self.keyed):
            return NOTHING in others and not any(term.get("patternProperties") for term in self.keyed)
        return any("properties" in term.keywords for term in self.keyed) and self.least <= len(self.names)

    def item(self, index: int) -> Node:
        return self.first[index] if index < len(self.first) else self.rest


TYPE_SHAPES = [Shape(name) for name in ("object", "array", "string", "number")]
TYPE_SHAPES += [Shape("boolean", (True, False)), Shape("null", (None,))]


def joined(node: Node, *terms: Term) -> Node:
    if NOTHING in terms or NOTHING in node:
        return (NOTHING,)
    return tuple(dict.fromkeys([*node, *(term for term in terms if term.keywords)]))


class Shapes:
    """Works out the shapes of nodes, and remembers them. `causes` says why some were given up."""

    def __init__(self, validator: Validator) -> None:
        self._validator = validator
        self._known: dict[Node, list[Shape]] = {}
        self._open: list[Node] = []
        self.causes: dict[Node, str] = {}

    def of(self, node: Node) -> list[Shape]:
        if node not in self._known:
            self._open.append(node)
            whole = Term({"allOf": list(node)})
            # A schema that has `properties` and no type is meant for objects.
            keywords = {keyword for part in whole.parts for keyword in part.keywords}
            implied = [shape for shape in TYPE_SHAPES if keywords & _IMPLYING.get(shape.type, set())]
            shapes = [] if keywords & {"type", "enum", "anyOf", "oneOf"} else self._fitting(implied, whole)
            self._known[node] = shapes or self._fitting(TYPE_SHAPES, whole)
            self._open.pop()
        return self._known[node]

    def of_property(self, shape: Shape, name: str) -> Node:
        validator = self._validator
        validator.spend(len(shape.keyed))
        if any("propertyNames" in t.keywords and not validator.fits(name, t.get("propertyNames")) for t in shape.keyed):
            return (NOTHING,)
        terms = (inner for term in shape.keyed for inner in validator.of_property(term, name, True, shape.keyed))
        return joined((), *terms, *shape.extra.get(name, ()))

    def _fitting(self, starts: list[Shape], whole: Term) -> list[Shape]:
        shapes = [shape for start in starts for shape in self._with(start, whole)]
        return [kept for shape in shapes for kept in ([shape] if shape.values is None else self._with(shape, whole))]

    def _give_up(self, cause: str) -> list[Shape]:
        self.causes[self._open[-1]] = cause
        return []

    def _peek(self, node: Node) -> list[Shape] | None:
        """Returns a node's shapes, unless working them out now could go on for ever."""
        is_safe = node in self._known or (node not in self._open and len(self._open) < _MAX_LOOKAHEAD)
        return self.of(node) if is_safe else None

    def _possible(self, shapes: Iterable[Shape]) -> list[Shape]:
        """Leaves out the shapes that plainly contradict themselves."""

        def is_possible(shape: Shape) -> bool:
            self._validator.spend()
            if shape.values is not None:
                return bool(shape.values)
            if shape.type == "number":
                return _has_room(shape)
            nodes = chain((self.of_property(shape, name) for name in shape.required), shape.first[: shape.least])
            if max(shape.least, len(shape.required)) > shape.most:
                return False
            return not any((len(node) > 1 or NOTHING in node) and self._peek(node) == [] for node in nodes)

        return list(filter(is_possible, shapes))

    def _each(self, shapes: list[Shape], ways: Callable[[Shape], list[Shape]]) -> list[Shape]:
        """Splits each shape. If that makes too many, each keeps its first ways."""
        groups = [ways(shape) for shape in shapes]
        if len(groups) > 1 and sum(map(len, groups)) > MAX_SHAPES:
            in_turns = (shape for turn in zip_longest(*groups) for shape in turn if shape)
            return list(islice(in_turns, max(MAX_SHAPES, *map(len, groups), sum(map(bool, groups)))))
        return list(chain(*groups))

    def _union(self, shape: Shape, groups: Iterable[list[Shape]]) -> list[Shape]:
        found: list[Shape] = []
        for group in groups:
            if shape in group:
                return [shape]
            found += [new for new in group if new.values is not None or new not in found[-MAX_SHAPES:]]
        return found

    def _with(self, shape: Shape, term: Term) -> list[Shape]:
        """Returns the parts of a shape that fit a term."""
        if shape.values is not None:
            values = tuple(value for value in shape.values if self._validator.fits(value, term))
            return [replace(shape, values=values)] if values else []
        parts = term.hinted_parts
        self._validator.spend(len(parts))
        name = "integer" if shape.type == "number" else shape.type
        if any(name not in part.get("type", [name]) for part in parts):
            return []
        if enums := [part.get("enum") for part in parts if "enum" in part.keywords]:
            self._validator.spend(len(enums[0]) // 8)
            values = tuple(value for value in enums[0].values() if shape.type in types_of(value))
            return self._with(Shape(shape.type, values), term)  # `_fitting` checks them against the earlier terms.
        shapes = [shape]
        for part in parts:
            shapes = [merged for own in shapes for merged in self._merged(own, part)]
        shapes = self._possible(shapes)
        steps = self._with_any_of, self._with_one_of, self._with_contains, self._with_not
        for keyword, step in zip(("anyOf", "oneOf", "contains", "not"), steps, strict=True):
            for part in parts:
                if keyword in part.keywords:
                    shapes = self._each(shapes, partial(step, term=part))
        return shapes

    def _with_any_of(self, shape: Shape, term: Term) -> list[Shape]:
        return self._union(shape, (self._with(shape, branch) for branch in term.get("anyOf")))

    def _with_one_of(self, shape: Shape, term: Term) -> list[Shape]:
        branches = term.get("oneOf")
        groups = []
        for index, branch in enumerate(branches):
            shapes = self._with(shape, branch)
            groups.append(self._without_all(shapes, branches[:index] + branches[index + 1 :]))
            if shapes and not groups[-1]:
                self._give_up("the branches of its oneOf cannot be told apart; use anyOf")
        return self._union(shape, groups)

    def _with_not(self, shape: Shape, term: Term) -> list[Shape]:
        return self._without(shape, term.get("not"))

    def _with_contains(self, shape: Shape, term: Term) -> list[Shape]:
        """Puts the items that an array must contain as early as they can go."""
        if shape.type != "array" or shape.values is not None:
            return [shape]
        inner, least, most = term.get("contains")
        self._validator.spend(least + len(shape.first))
        ways = []
        for start in dict.fromkeys([shape.witnesses, *range(len(shape.first) + 1)]):
            others = inner.negated if most < math.inf else ANYTHING
            count = max(start + least, len(shape.first))
            first = [joined(shape.item(n), inner if start <= n < start + least else others) for n in range(count)]
            way = replace(shape, first=tuple(first), rest=joined(shape.rest, others), witnesses=start + least)
            ways.append(replace(way, least=max(shape.least, start + least)))
        return self._possible(ways)[:1] if least <= most else []

    def _merged(self, shape: Shape, term: Term) -> list[Shape]:
        """Adds the keywords of a term that need no alternatives."""
        own = term.keywords
        if (size := SIZES.get(shape.type)) and ("min" + size in own or "max" + size in own):
            shape = _sized(shape, own.get("min" + size, 0), own.get("max" + size, math.inf))
        if shape.type == "number":
            for keyword in BOUNDS.keys() & own.keys():
                shape = _bounded(shape, "inimum" in keyword, own[keyword], keyword.startswith("exclusive"))
            steps = tuple(dict.fromkeys([*shape.steps, *filter(None, [own.get("multipleOf")])]))
            is_integer = "number" not in own.get("type", ["number"]) or any(step == int(step) for step in steps)
            return [replace(shape, steps=steps, is_integer=shape.is_integer or is_integer)]
        if shape.type == "string":
            return self._merged_string(shape, term)
        if shape.type == "array":
            first, rest = item_terms(term)
            self._validator.spend(count := max(len(first), len(shape.first)))
            nodes = tuple(joined(shape.item(n), first[n] if n < len(first) else rest) for n in range(count))
            is_set = shape.is_set or own.get("uniqueItems", False)
            return [replace(shape, first=nodes, rest=joined(shape.rest, rest), is_set=is_set)]
        if "required" in own:
            shape = _requiring(shape, *own["required"])
        return [replace(shape, keyed=joined(shape.keyed, term)) if own.keys() & _KEYED else shape]

    def _merged_string(self, shape: Shape, term: Term) -> list[Shape]:
        is_web = term.get("format") == "uri" and shape.most == WEB_URL_LENGTH
        if regex := WEB_URL if is_web else format_regex(term.get("format")):
            shape = _matching(shape, regex)
        shapes = [replace(shape, content=term.get("json")) if term.get("json") else shape]
        if "pattern" not in term.keywords:
            return shapes
        self._validator.spend(len(term.get("pattern")) // 8)
        if reading := self._validator.pattern(term.get("pattern")).narrow:
            shapes = [_matching(shapes[0], *reading.regexes)]
            for other in reading.unless:
                shapes = [kept for own in shapes for kept in self._not_matching(own, other)]
        problem = f"no grammar can hold the pattern {brief(term.get('pattern'))}"
        return (reading and shapes) or self._give_up(f"{problem}; write it without look-arounds and back-references")

    def _not_matching(self, shape: Shape, pattern: Pattern) -> list[Shape]:
        self._validator.spend(400)
        if is_empty([*shape.regexes, pattern.wide], shape.least, shape.most):
            return [shape]
        ways = [_matching(shape, regex)] if (regex := pattern.avoiding()) else []
        return [way for way in ways if not is_empty(way.regexes, way.least, way.most)]

    def _without_all(self, shapes: list[Shape], terms: Sequence[Term]) -> list[Shape]:
        for term in terms:
            shapes = self._each(shapes, partial(self._without, term=term))
        return shapes

    def _without(self, shape: Shape, term: Term) -> list[Shape]:
        """Returns parts of a shape that do not fit a term."""
        if shape.values is not None:
            values = tuple(value for value in shape.values if not self._validator.fits(value, term, False))
            return [replace(shape, values=values)] if values else []
        self._validator.spend(len(term.parts) + len(shape.extra) // 32)
        name = "integer" if shape.type == "number" else shape.type
        if any(name not in part.get("type", [name]) for part in term.parts):
            return [shape]
        for part in term.parts if shape.type == "object" else ():
            if free := self._free_miss(shape, part):
                return [free]
        ways = (self._possible(group) for part in term.parts for group in self._misses(shape, part))
        return self._union(shape, ways)[:MAX_SHAPES]

    def _free_miss(self, shape: Shape, term: Term) -> Shape | None:
        """Returns the object made to miss a term, if that loses none of the values that would be written."""
        self._validator.spend(len(term.get("required", ())) + len(shape.required))
        for name in term.get("required", ()):
            is_unnamed = shape.is_closed and name not in shape.names
            if is_unnamed or self.of_property(shape, name) == (NOTHING,):
                return _asking(shape, name, NOTHING)
        for name in dict.fromkeys([*shape.required, *term.get("required", ())]):
            for inner in self._validator.of_property(term, name, False):
                if inner is NOTHING and name in shape.required:
                    return shape
                shapes = self._peek(node := self.of_property(shape, name))
                if shapes is not None and self._peek(joined(node, inner.negated)) == shapes:
                    return _asking(shape, name, inner.negated)  # It is either absent and needed, or wrong.
        return None

    def _misses(self, shape: Shape, term: Term) -> Iterator[list[Shape]]:
        """Yields the ways in which a shape can fail one of a term's own keywords."""
        own = term.keywords
        if size := SIZES.get(shape.type):
            yield [_sized(shape, 0, own["min" + size] - 1)] if "min" + size in own else []
            yield [_sized(shape, own["max" + size] + 1, math.inf)] if "max" + size in own else []
        if "enum" in own:
            self._validator.spend(len(own["enum"]))
            yield _other_than(shape, [value for value in own["enum"].values() if shape.type in types_of(value)])
        if shape.type == "number":
            for keyword in filter(own.__contains__, BOUNDS):
                yield [_bounded(shape, "inimum" not in keyword, own[keyword], not keyword.startswith("exclusive"))]
            yield self._listed_misses(shape, term)
        elif shape.type == "string" and "pattern" in own:
            yield self._not_matching(shape, self._validator.pattern(own["pattern"]))
        elif shape.type == "array":
            yield from self._array_misses(shape, term)
        elif shape.type == "object":
            yield [_asking(shape, name, NOTHING) for name in own.get("required", ()) if name not in shape.required]
            for name in dict.fromkeys([*shape.names, *(() if shape.is_closed else own.get("properties", ()))]):
                inners = [inner for inner in self._validator.of_property(term, name, False) if inner.keywords]
                yield [_asking(_requiring(shape, name), name, inner.negated) for inner in inners]
        if "not" in own:
            yield self._with(shape, own["not"])
        for keyword in filter(own.__contains__, ("anyOf", "oneOf")):
            yield self._without_all([shape], own[keyword])

    def _listed_misses(self, shape: Shape, term: Term) -> list[Shape]:
        """Returns numbers that are no integers, or no multiples. No shape says that, so some near 0 are listed."""
        is_whole = "number" not in term.get("type", ["number"])
        if not ("multipleOf" in term.keywords or (is_whole and not shape.is_integer)):
            return []
        start = max(shape.low[0], min(-10, -shape.high[0] - 110))
        if abs(start) > 2**50:
            return []
        scale = 1 if shape.is_integer else 2
        values = (n if scale == 1 else n / scale for n in range(int(start) * scale, (int(start) + 111) * scale))
        whole = [int(value) if value == int(value) else value for value in values]
        return self._without(Shape("number", tuple(whole)), term)

    def _array_misses(self, shape: Shape, term: Term) -> Iterator[list[Shape]]:
        first, rest = term.get("prefixItems", []), term.get("items", ANYTHING)
        for index, inner in enumerate([*first, rest][:MAX_SHAPES]):
            if inner.keywords:
                nodes = [shape.item(n) for n in range(max(index + 1, len(shape.first)))]
                nodes[index] = joined(nodes[index], inner.negated)
                yield [replace(shape, first=tuple(nodes), least=max(shape.least, index + 1))]
        if "contains" in term.keywords and term.get("contains")[1]:
            other = term.get("contains")[0].negated
            yield [replace(shape, first=tuple(joined(n, other) for n in shape.first), rest=joined(shape.rest, other))]


def _sized(shape: Shape, least: int, most: float) -> Shape:
    return replace(shape, least=max(shape.least, least), most=min(shape.most, most))


def _bounded(shape: Shape, is_low: bool, bound: float, is_exclusive: bool) -> Shape:
    if is_low:
        return replace(shape, low=max(shape.low, (bound, is_exclusive)))
    return replace(shape, high=max(shape.high, (-bound, is_exclusive)))


def whole_range(shape: Shape) -> tuple[float, float]:
    """Returns the least and the greatest integer within a shape's bounds."""
    low, high = (
        bound if bound == -math.inf else math.floor(bound) + 1 if is_exclusive else math.ceil(bound)
        for bound, is_exclusive in (shape.low, shape.high)
    )
    return low, -high


def _has_room(shape: Shape) -> bool:
    low, high = whole_range(shape) if shape.is_integer else (shape.low[0], -shape.high[0])
    return low < high or (low == high and (shape.is_integer or not (shape.low[1] or shape.high[1])))


def _matching(shape: Shape, *regexes: str) -> Shape:
    return replace(shape, regexes=tuple(dict.fromkeys([*shape.regexes, *regexes])))


def _requiring(shape: Shape, *names: str) -> Shape:
    return replace(shape, required=tuple(dict.fromkeys([*shape.required, *names])))


def _asking(shape: Shape, name: str, term: Term) -> Shape:
    return replace(shape, extra=shape.extra | {name: joined(shape.extra.get(name, ()), term)})


def _other_than(shape: Shape, values: list[Any]) -> list[Shape]:
    if not values:
        return [shape]
    if shape.type == "string":
        most = min((len(value) - 1 for value in values if len(value) > MAX_EXCLUDED_CHARS), default=math.inf)
        return [_matching(_sized(shape, 0, most), other_than(value for value in values if len(value) <= most))]
    if shape.type == "number":
        cuts = [-math.inf, *sorted(filter(is_number, values)), math.inf]
        return [_bounded(_bounded(shape, True, a, a > cuts[0]), False, b, b < cuts[-1]) for a, b in pairwise(cuts)]
    sizes = list(map(len, values))
    return [_sized(shape, max(sizes) + 1, math.inf), _sized(shape, 0, min(sizes) - 1)]

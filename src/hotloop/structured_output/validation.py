"""Checks a given value, such as a member of an `enum`, against a term."""

import math
import time
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

from hotloop.core.errors import InputError
from hotloop.structured_output.bounds import divides_exactly, divides_in_floats
from hotloop.structured_output.formats import format_regex
from hotloop.structured_output.patterns import fullmatch, pattern_of
from hotloop.structured_output.schema import BOUNDS, SIZES, identity, is_number, types_of
from hotloop.structured_output.terms import ANYTHING, Term

TOO_COMPLEX = "the schema is too large or too deep to be enforced; split it, or use fewer oneOf, not and if"
_MAX_STEPS = 400_000  # References and alternatives multiply.
_MAX_SECONDS = 5  # of this thread's own CPU time, for schemas whose steps are costly


class Validator:
    """Validates values, and counts all the work that is done for one schema.

    Validators disagree on some values. With `surely`, a value fits if all of them accept it, and otherwise if any may.
    """

    def __init__(self) -> None:
        self._steps, self._deadline = 0, time.thread_time() + _MAX_SECONDS
        self.pattern = cache(pattern_of)

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS or time.thread_time() > self._deadline:
            raise InputError(TOO_COMPLEX)

    def fits(self, value: Any, term: Term, surely: bool = True) -> bool:
        parts = term.hinted_parts if surely else term.parts
        self.spend(len(parts))
        return all(all(self._checks(value, part, surely)) for part in parts)

    def of_property(self, term: Term, name: str, surely: bool, applied: Collection[Term] = ()) -> list[Term]:
        """Returns what a term's own keywords ask of a property. `applied` are terms that the object is known to fit."""
        found = [term.get("properties")[name]] if name in term.get("properties", ()) else []
        for text, inner in term.get("patternProperties", {}).items():
            self.spend(4 + len(text) // 8)
            found += [inner] if self.pattern(text).matches(name, not surely) else []
        if "additionalProperties" in term.keywords and not self._lists(term, name, surely):
            found.append(term.get("additionalProperties"))
        if "unevaluatedProperties" in term.keywords:
            inner, owner = term.get("unevaluatedProperties")
            known = [*owner.parts, *(other for other in applied if other in owner.relatives)]
            self.spend(len(known))
            if not any("additionalProperties" in other.keywords or self._lists(other, name, True) for other in known):
                found.append(inner)
        return found

    def _lists(self, term: Term, name: str, surely: bool) -> bool:
        patterns = map(self.pattern, term.get("patternProperties", ()))
        return name in term.get("properties", ()) or any(pattern.matches(name, surely) for pattern in patterns)

    def _checks(self, value: Any, term: Term, surely: bool) -> Iterator[bool]:
        own, types = term.keywords, types_of(value)
        yield bool(types & own.get("type", types))
        yield "enum" not in own or identity(value) in own["enum"]
        if size := SIZES.get(min(types)):
            yield own.get("min" + size, 0) <= len(value) <= own.get("max" + size, math.inf)
        if is_number(value):
            yield all(compare(value, own[keyword]) for keyword, compare in BOUNDS.items() if keyword in own)
            if step := own.get("multipleOf"):
                yield (all if surely else any)(test(step, value) for test in (divides_in_floats, divides_exactly))
        elif isinstance(value, str):
            if "pattern" in own:
                self.spend(2 + (len(own["pattern"]) + len(value)) // 64)
                yield self.pattern(own["pattern"]).matches(value, surely)
            yield not (regex := format_regex(own.get("format"))) or fullmatch(regex, value, unknown=True)
        elif isinstance(value, list):
            yield from self._array_checks(value, term, surely)
        elif isinstance(value, dict):
            yield all(name in value for name in own.get("required", ()))
            for name, member in value.items():
                yield self.fits(name, own.get("propertyNames", ANYTHING), surely)
                yield all(self.fits(member, inner, surely) for inner in self.of_property(term, name, surely))
        yield "not" not in own or not self.fits(value, own["not"], not surely)
        yield "anyOf" not in own or any(self.fits(value, branch, surely) for branch in own["anyOf"])
        if "oneOf" in own:
            rivals = [branch for branch in own["oneOf"] if self.fits(value, branch, not surely)]
            fitting = (branch for branch in own["oneOf"] if self.fits(value, branch, surely))
            yield any(rivals in ([], [branch]) for branch in fitting)

    def _array_checks(self, items: list[Any], term: Term, surely: bool) -> Iterator[bool]:
        first, rest = item_terms(term)
        yield all(self.fits(item, first[n] if n < len(first) else rest, surely) for n, item in enumerate(items))
        yield not term.get("uniqueItems") or len(set(map(identity, items))) == len(items)
        if "contains" in term.keywords:
            inner, least, most = term.get("contains")
            yield sum(self.fits(item, inner, surely) for item in items) >= least
            yield sum(self.fits(item, inner, not surely) for item in items) <= most


def item_terms(term: Term) -> tuple[list[Term], Term]:
    """Returns what a term's own keywords ask of the first items of an array, and of the others."""
    if "unevaluatedItems" in term.keywords and "items" not in term.keywords:
        inner, owner = term.get("unevaluatedItems")
        if not any("items" in part.keywords for part in owner.parts):
            first = term.get("prefixItems", [])
            evaluated = max(len(part.get("prefixItems", ())) for part in owner.parts)
            return [*first, *[ANYTHING] * (evaluated - len(first))], inner
    return term.get("prefixItems", []), term.get("items", ANYTHING)

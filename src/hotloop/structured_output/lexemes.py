"""Chooses which parts of a GBNF grammar become lexemes of llguidance.

Long lexemes make masks fast. But llguidance's lexer is greedy, and GBNF has no lexer: after `[a-z]+`, it would never
get to a following `"s"`. So each regular part starts as one lexeme, and is split while it could swallow what follows.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from typing import TypeAlias

from hotloop.structured_output.gbnf import Expression

Stack: TypeAlias = tuple[()] | tuple[Expression, int, "Stack"]  # what is left to match: parts from an index, and so on

_MAX_STEPS = 300_000  # After these, the remaining lexemes stay greedy. They then allow less, but nothing wrong.


class _Exhausted(Exception):
    pass


def lexemes_of(root: Expression) -> set[Expression]:
    """Returns the expressions that are matched whole, wherever a rule comes to them."""
    found = {root: None}
    for expression in (pending := [root]):  # which grows
        pending += [part for part in dict.fromkeys(expression.parts) if part not in found]
        found.update(dict.fromkeys(expression.parts))

    @cache
    def is_regular(expression: Expression) -> bool:
        if expression in inside:
            return False
        inside.add(expression)
        return all(map(is_regular, expression.parts))

    inside: set[Expression] = set()
    whole = set(filter(is_regular, found))
    if root not in whole:
        search = _Search(root, whole, list(found))
        with suppress(_Exhausted):
            while greedy := search.greedy():
                whole -= greedy
    return whole


class _Search:
    def __init__(self, root: Expression, whole: set[Expression], expressions: list[Expression]) -> None:
        self._root, self._whole, self._steps = root, whole, 0
        # A set of characters is a bit mask over the stretches between these code points.
        self._cuts = sorted({cut for own in expressions for low, high in own.ranges for cut in (low, high + 1)})
        self._moves, self._race = cache(self._moves_from), cache(self._race_of)

    def _spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _Exhausted

    def greedy(self) -> set[Expression]:
        """Returns the lexemes that could take a character which another reading needs for its next lexeme."""
        start, follow = self._neighbours()
        openers = {own: _union(self._opening(other) for other in others) for own, others in follow.items()}
        greedy, seen = set(), {(start, start)}
        for ones, others in (pending := list(seen)):  # These are lexemes that may be expected at the same place.
            self._spend(len(ones) * len(others) // 4)
            for one, other in product(ones, others):
                if self._opening(one) & self._opening(other):
                    overrun, may_tie = self._race(one, other)
                    greedy |= {other} if overrun & openers[one] else set()
                    if may_tie and (pair := (follow[one], follow[other])) not in seen:
                        seen.add(pair)
                        pending.append(pair)
        return greedy

    def _neighbours(self) -> tuple[frozenset[Expression], dict[Expression, frozenset[Expression]]]:
        """Returns the lexemes that may come first, and those that may follow each one."""
        first: dict[Expression, frozenset[Expression]] = defaultdict(frozenset)
        follow: dict[Expression, frozenset[Expression]] = defaultdict(frozenset)
        empty: set[Expression] = set()
        order, seen = [self._root], {self._root}
        for own in order:  # which grows
            order += [] if own in self._whole else [part for part in dict.fromkeys(own.parts) if part not in seen]
            seen.update(() if own in self._whole else own.parts)
        size, before = 0, -1
        while size != before:
            self._spend(len(order))
            for own in reversed(order):
                if own in self._whole:
                    first[own], may_be_empty = frozenset([own]), self._moves((own, 0, ()))[1]
                elif own.kind == "choice":
                    first[own] = frozenset().union(*(first[part] for part in own.parts))
                    may_be_empty = not empty.isdisjoint(own.parts)
                else:
                    count = next((n for n, part in enumerate(own.parts) if part not in empty), len(own.parts))
                    first[own] = frozenset().union(*(first[part] for part in own.parts[: count + 1]))
                    may_be_empty = count == len(own.parts) or not own.least
                empty.update([own] * may_be_empty)
            for own in (own for own in order if own not in self._whole):
                after = follow[own] | first[own] if own.most > 1 else follow[own]
                for part in reversed(own.parts):
                    follow[part] |= after
                    if own.kind == "sequence":
                        after = first[part] | after if part in empty else first[part]
            before, size = size, len(empty) + sum(len(first[own]) + len(follow[own]) for own in order)
            self._spend(size // 32)
        return first[self._root], {own: follow[own] for own in order if own in self._whole}

    def _opening(self, lexeme: Expression) -> int:
        return self._moves((lexeme, 0, ()))[2]

    def _moves_from(self, start: Stack) -> tuple[list[tuple[int, Stack]], bool, int]:
        """Returns each class that may come next with what is left after it, whether it may end, and those classes."""
        moves, seen = [], set()
        for stack in (pending := [start]):  # which grows
            self._spend()
            is_new = stack not in seen
            seen.add(stack)
            if not (is_new and stack):
                continue
            own, index, rest = stack
            if own.kind == "class":
                bits = (
                    (1 << bisect_left(self._cuts, high + 1)) - (1 << bisect_left(self._cuts, low))
                    for low, high in own.ranges
                )
                moves.append((_union(bits), rest))
            elif own.kind == "choice":
                pending += [(part, 0, rest) for part in own.parts]
            elif own.kind == "repeat":  # Any count above one is taken to have no limit.
                pending += [rest] if index or not own.least else []
                pending += [(own.parts[0], 0, (own, 1, rest) if own.most > 1 else rest)]
            else:
                pending += [(part, 0, (own, index + 1, rest)) for part in own.parts[index : index + 1]] or [rest]
        return moves, () in seen, _union(bits for bits, _ in moves)

    def _race_of(self, one: Expression, other: Expression) -> tuple[int, bool]:
        """Returns what `other` may go on with where `one` has ended, and whether both may end at once."""
        overrun, may_tie = 0, False
        seen: set[tuple[Stack, Stack]] = set()
        pending: list[tuple[Stack, Stack]] = [((one, 0, ()), (other, 0, ()))]
        for number, (left, right) in enumerate(pending):  # which grows
            (own_moves, has_ended, _), (moves, also_ended, onwards) = self._moves(left), self._moves(right)
            if number and has_ended:
                overrun, may_tie = overrun | onwards, may_tie or also_ended
            self._spend(1 + len(own_moves) * len(moves) // 8)
            fresh = {(a, b) for (own, a), (bits, b) in product(own_moves, moves) if own & bits} - seen
            seen |= fresh
            pending += fresh
        return overrun, may_tie


def _union(masks: Iterator[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union

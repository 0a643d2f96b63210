"""Translates a schema's `pattern` into regexes for whole strings, in the syntax of Rust that llguidance reads.

Validators differ on details, such as whether `\\d` is ASCII. So a pattern has a narrow reading, which every validator
matches, and a wide one, outside which none does. Python's own parser reads the pattern, as it does for `jsonschema`.
"""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple, TypeAlias

from hotloop.structured_output.schema import REGEX_PART

Tree: TypeAlias = list[tuple[str, Any]]

CHARACTER, NO_CHARACTER = "(?s:.)", r"[^\s\S]"
GAP = CHARACTER + "*"
MAX_EXCLUDED_CHARS = 50  # of a string for `other_than`, since each character nests the regex further
_MAX_PROOF_CHARS = 6000  # llguidance recurses without a limit, so it sees only short regexes outside the sandbox.
_ASCII = {"DIGIT": "0-9", "WORD": "0-9a-zA-Z_", "SPACE": r"\x20\t\n\r\x0b\x0c"}
_UNICODE = {"DIGIT": r"\p{Nd}", "WORD": r"\p{L}\p{N}_", "SPACE": r"\s\x1c-\x1f\x{feff}"}
_SINGLES = "LITERAL", "NOT_LITERAL", "IN", "ANY"
_REPEATS = "MAX_REPEAT", "MIN_REPEAT"

_WIDE_CLASSES = {r"\d": r"\p{Nd}", r"\w": r"\p{L}\p{N}_", r"\s": r"\s\x1c-\x1f"}
_OPPOSITES = {name.upper(): f"[^{members}]" for name, members in _WIDE_CLASSES.items()}
_LITERALS = {character: "\\" + character for character in "[&~"}  # in a class, only Rust reads these as operators


class _Irregular(Exception):
    """The pattern has something that no regular expression can hold, such as a back-reference."""


class Reading(NamedTuple):
    """A string matches a pattern if it matches all of these regexes, and none of these other patterns."""

    regexes: tuple[str, ...]
    unless: tuple["Pattern", ...] = ()


class Pattern:
    """A parsed pattern. `tree` is None if Python cannot parse it, as with `\\p{L}`."""

    def __init__(self, text: str, tree: Tree | None) -> None:
        self._text, self._tree = text, tree

    @cached_property
    def narrow(self) -> Reading | None:
        """A reading that every validator agrees to, or None if there is none."""
        if self._tree is None:
            regex = f"{GAP}(?:{portable(self._text)}){GAP}"
            if self._text.startswith("^") and self._text.endswith("$") and "|" not in _outermost(self._text):
                regex = portable(self._text)[1:-1]
            has_anchors = {"^", "$", r"\b", r"\B", r"\A", r"\z"} & set(REGEX_PART.findall(regex))
            return None if has_anchors or _matcher(regex) is None else Reading((regex,))
        tree, edges = _without_boundaries(self._tree)
        rest, looks = _without_lookaheads(tree)
        readings = [Pattern("", tree).narrow for kind, tree in looks if kind == "ASSERT"]
        try:
            regexes, unless = (
                [_whole(rest, False), *edges],
                [Pattern("", tree) for kind, tree in looks if kind != "ASSERT"],
            )
        except _Irregular:
            return None
        for reading in readings:
            if reading is None:
                return None
            regexes, unless = [*regexes, *reading.regexes], [*unless, *reading.unless]
        return Reading(tuple(regexes), tuple(unless))

    @cached_property
    def wide(self) -> str:
        """A regex for all that any validator may match."""
        return GAP if self._tree is None else _whole(self._tree, True)

    def exact(self) -> str | None:
        """Returns a regex for just what Python matches, if the readings differ in no more than the meaning of `$`."""
        reading = self.narrow
        return self.wide if reading == Reading((self.wide.replace(r"\n?", ""),)) else None

    def matches(self, text: str, surely: bool) -> bool:
        if not surely:
            return fullmatch(self.wide, text, unknown=True)
        if (reading := self.narrow) is None or any(other.matches(text, False) for other in reading.unless):
            return False
        return all(fullmatch(regex, text) for regex in reading.regexes)

    def avoiding(self) -> str | None:
        """Returns a regex for strings that cannot match, since they lack the characters that a match starts with."""
        tree = list(self._tree or [])
        is_anchored = bool(tree) and _is_anchor(tree[0], "BEGINNING")
        tree = tree[is_anchored:]
        if tree and tree[0][0] in _REPEATS and tree[0][1][2] == [("ANY", None)]:
            tree, is_anchored = tree[1:], False
        first, may_be_empty = _first(tree)
        if self._tree is None or (may_be_empty and not (is_anchored and tree and _is_anchor(tree[-1], "END"))):
            return None
        other = "[^" + "".join(first) + (r"\n" if may_be_empty else "") + "]"
        return f"{other}*" if not is_anchored else other + GAP if may_be_empty else f"(?:{other}{GAP})?"

    def within(self, shortest: int, longest: float) -> str | None:
        """Returns a regex for matches of such a length, if the pattern is a plain row of repeated characters."""
        tree: Tree = self._tree or [("", None)]
        tree = tree[_is_anchor(tree[0], "BEGINNING") :]
        tree = tree[:-1] if tree and _is_anchor(tree[-1], "END") else [*tree, (_REPEATS[0], (0, math.inf, [_DOT]))]
        runs: list[list[Any]] = [list(value) if kind in _REPEATS else [1, 1, [(kind, value)]] for kind, value in tree]
        if not runs or not all(len(inner) == 1 and inner[0][0] in _SINGLES for _, _, inner in runs):
            return None
        free = max(runs, key=lambda run: run[1] - run[0])
        fixed = sum(run[0] for run in runs) - free[0]
        free[:2] = max(free[0], shortest - fixed), min(free[1], longest - fixed)
        rows = ((_REPEATS[0], run if run is free else (run[0], run[0], run[2])) for run in runs)
        return _sequence(list(rows), False) if free[0] <= free[1] else None


_DOT = "ANY", None


def pattern_of(text: str) -> Pattern:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of classes such as [[a]].
            parsed = _parser.parse(re.sub(r"\(\?<(?=[a-zA-Z_])", "(?P<", text))
        return Pattern(text, _tree(parsed, parsed.state.flags))
    except (re.error, OverflowError):
        return Pattern(text, None)


def _tree(parsed: Any, flags: int) -> Tree:
    """Returns the parser's result as plain lists, with no groups or flags."""
    tree: Tree = []
    for operator, value in parsed:
        kind = str(operator)
        if kind == "SUBPATTERN":
            tree += _tree(value[3], flags & ~value[2] | value[1])
        elif kind == "BRANCH":
            tree.append((kind, [_tree(branch, flags) for branch in value[1]]))
        elif kind in _REPEATS:
            most = math.inf if value[1] == _parser.MAXREPEAT else value[1]
            tree.append((kind, (value[0], most, _tree(value[2], flags))))
        elif kind.startswith("ASSERT") and value[0] > 0:
            tree.append((kind, _tree(value[1], flags)))
        elif kind in _SINGLES[:3] and flags & re.IGNORECASE:
            tree.append(("FOLDED", (kind, value)))
        elif kind in _SINGLES or (kind == "AT" and not flags & re.MULTILINE):
            tree.append((kind, str(value) if kind == "AT" else value))
        else:
            tree.append(("IRREGULAR", None))
    return tree


def _outermost(text: str) -> list[str]:
    depth, parts = 0, []
    for part in REGEX_PART.findall(text):
        depth += (part == "(") - (part == ")")
        parts += [] if depth else [part]
    return parts


def _is_anchor(node: tuple[str, Any], end: str) -> bool:
    return node[0] == "AT" and node[1].startswith(f"AT_{end}")


def _without_boundaries(tree: Tree) -> tuple[Tree, list[str]]:
    """Turns a `\\b` at either end into an anchor, and a regex that asks for a letter or a digit at that end."""
    tree, edges, word = list(tree), [], f"[{_ASCII['WORD']}]"
    for index, step, end, regex in (0, 1, "BEGINNING", word + GAP), (-1, -1, "END", GAP + word):
        index += step * (len(tree) > 1 and _is_anchor(tree[index], end))
        if tree and tree[index] == ("AT", "AT_BOUNDARY"):
            tree[index] = "AT", f"AT_{end}"
            edges.append(regex)
    return tree, edges


def _without_lookaheads(tree: Tree) -> tuple[Tree, list[tuple[str, Tree]]]:
    """Takes out the lookaheads that open a pattern, and anchors them and the rest at the start."""
    count = next((n for n, node in enumerate(tree) if node[0][:6] != "ASSERT" and not _is_anchor(node, "BEGIN")), None)
    start: Tree = [("AT", "AT_BEGINNING")]
    looks = [(kind, start + inner) for kind, inner in tree[:count] if kind != "AT"]
    return (start + tree[len(tree) if count is None else count :] if looks else tree), looks


def _whole(tree: Tree, wide: bool, before: str | None = GAP, after: str | None = GAP) -> str:
    """Returns a regex with no anchors. `before` and `after` are what may lie beyond an end that has no anchor.

    They are None where the tree is not at that end of the pattern.
    """
    while before is not None and tree and _is_anchor(tree[0], "BEGINNING"):
        tree, before = tree[1:], ""
    while after is not None and tree and _is_anchor(tree[-1], "END"):
        tree, after = tree[:-1], r"\n?" if wide else ""  # Python's $ also matches before a last line break.

    def branches(node: tuple[str, Any], left: str | None, right: str | None) -> str:
        return "(?:" + "|".join(_whole(branch, wide, left, right) for branch in node[1]) + ")"

    if len(tree) == 1 and tree[0][0] == "BRANCH":
        return branches(tree[0], before, after)
    if before is not None and tree and tree[0][0] == "BRANCH":
        tree, before = tree[1:], branches(tree[0], before, None)
    if after is not None and tree and tree[-1][0] == "BRANCH":
        tree, after = tree[:-1], branches(tree[-1], None, after)
    return (before or "") + _sequence(tree, wide) + (after or "")


def _sequence(tree: Tree, wide: bool) -> str:
    return "".join(_node(kind, value, wide) for kind, value in tree)


def _node(kind: str, value: Any, wide: bool) -> str:
    if kind in _SINGLES:
        return _class(kind, value, wide)
    if kind == "FOLDED":
        return CHARACTER if wide else f"(?i:{_class(value[0], value[1], False)})"
    if kind == "BRANCH":
        return "(?:" + "|".join(_sequence(branch, wide) for branch in value) + ")"
    if kind in _REPEATS:
        try:
            return f"(?:{_sequence(value[2], wide)}){repeat(value[0], value[1])}"
        except _Irregular:
            if value[0]:
                raise
            return ""
    if wide:
        return GAP if kind == "IRREGULAR" else ""
    if kind == "AT" and "BOUNDARY" not in value:
        return NO_CHARACTER
    raise _Irregular


def repeat(least: int, most: float) -> str:
    return f"{{{least},{'' if most == math.inf else int(most)}}}"


def _class(kind: str, value: Any, wide: bool) -> str:
    if kind == "ANY":
        return CHARACTER if wide else r"[^\n\r\x{2028}\x{2029}]"
    if kind != "IN":
        return span(value, value, kind == "NOT_LITERAL")
    is_negated = str(value[0][0]) == "NEGATE"
    members, more = [], wide != is_negated
    for operator, member in value[is_negated:]:
        if str(operator) == "CATEGORY":
            name = str(member).rpartition("_")[2]
            is_opposite = "_NOT_" in str(member)
            members.append(f"[{'^' * is_opposite}{(_UNICODE if more != is_opposite else _ASCII)[name]}]")
        else:
            members.append(span(*(member if str(operator) == "RANGE" else (member, member))))
    return f"[{'^' * is_negated}{''.join(members)}]"


def span(low: int, high: int, is_negated: bool = False) -> str:
    """Returns a class, without the surrogates, which Rust has no characters for."""
    low, high = 0xE000 if 0xD800 <= low < 0xE000 else low, 0xD7FF if 0xD800 <= high < 0xE000 else high
    if low > high:
        return r"[\s\S]" if is_negated else NO_CHARACTER
    if low == high and not is_negated:
        return escaped(chr(low))
    return f"[{'^' * is_negated}{escaped(chr(low))}-{escaped(chr(high))}]"


def escaped(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def _first(tree: Tree) -> tuple[list[str], bool]:
    """Returns the classes that a match may start with, and whether it may be empty."""
    first: list[str] = []
    for kind, value in tree:
        if kind in _SINGLES[:3]:
            return [*first, _class(kind, value, True)], False
        if kind in ("ANY", "FOLDED", "IRREGULAR"):
            return [r"\s\S"], True
        inner = [_first(own) for own in (value if kind == "BRANCH" else [value[2]] if kind in _REPEATS else [[]])]
        first += [member for members, _ in inner for member in members]
        if not (any(is_empty for _, is_empty in inner) or (kind in _REPEATS and not value[0])):
            return first, False
    return first, True


def other_than(texts: Iterable[str]) -> str:
    """Returns a regex for every string but these."""
    tails: dict[str, list[str]] = {}
    for text in texts:
        tails.setdefault(text[:1], []).append(text[1:])
    options = [] if tails.pop("", None) else [""]
    options.append(f"[^{escaped(''.join(tails))}]{GAP}" if tails else CHARACTER + GAP)
    return "(?:" + "|".join([*options, *(escaped(start) + other_than(rest) for start, rest in tails.items())]) + ")"


@lru_cache(256)
def _matcher(regex: str) -> Callable[[str], bool] | None:
    from pydantic_core import SchemaError, SchemaValidator, core_schema  # It would add 15 ms to every start.

    try:  # Rust's regexes take linear time, whatever pattern a client sends.
        return SchemaValidator(core_schema.str_schema(pattern=f"^(?:{regex})$")).isinstance_python
    except SchemaError:
        return None


def fullmatch(regex: str, text: str, unknown: bool = False) -> bool:
    """Returns `unknown` if the regex is too large to run."""
    return matcher(text) if (matcher := _matcher(regex)) else unknown


def string_schema(regexes: Sequence[str], shortest: int = 0, longest: float = math.inf) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "string"} | ({"minLength": shortest} if shortest else {})
    schema |= {"maxLength": longest} if longest < 2**31 else {}
    first, *others = [{"pattern": f"^(?:{regex})$"} for regex in regexes] or [{}]
    return schema | first | ({"allOf": others} if others else {})


def is_empty(regexes: Sequence[str], shortest: int = 0, longest: float = math.inf) -> bool:
    """Returns whether llguidance can prove that no string of such a length matches all of the regexes."""
    from llguidance import LLMatcher  # It is slow to import.

    if sum(map(len, regexes)) > _MAX_PROOF_CHARS:
        return False
    error = LLMatcher.validate_grammar("start: %json " + json.dumps(string_schema(regexes, shortest, longest)))
    return "Unsatisfiable schema" in error.partition("\n")[0]


def portable(pattern: str) -> str:
    """Returns a pattern for Rust's regex engine that matches only what this one matches in Python and JavaScript."""

    def rewritten(found: re.Match[str]) -> str:
        part = found[0]
        if not part.startswith("["):
            return _OPPOSITES.get(part, part)
        changes = _LITERALS | (_WIDE_CLASSES if part.startswith("[^") else _OPPOSITES)
        return "[" + re.sub(r"\\.|.", lambda member: changes.get(member[0], member[0]), part[1:])

    return REGEX_PART.sub(rewritten, pattern)

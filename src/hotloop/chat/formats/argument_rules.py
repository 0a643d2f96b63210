"""Writes a tool's schema as rules for arguments that are not spelled as JSON, which llguidance cannot do itself."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from hotloop.chat.answer import GrammarBuilder
from hotloop.chat.formats.base import as_json
from hotloop.chat.tools import Tool
from hotloop.core.errors import InputError, brief
from hotloop.structured_output.lark import ANY, quoted
from hotloop.structured_output.overlap import Overlap, Rule
from hotloop.structured_output.schema import CALENDAR_FORMATS, NUMBERS, REGEX_PART, TYPES, Schema, shared_types, target

T = TypeVar("T")
Writer: TypeAlias = Callable[[Schema], str]

_MAX_CHARACTERS = 1 << 22  # of schemas and rules, for one tool: references and alternatives multiply
OWN_KEYWORDS = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": NUMBERS,
}
_UNENFORCED = {"not", "if", "contains", "uniqueItems", "additionalItems", "unevaluatedItems", "unevaluatedProperties"}
_UNENFORCED |= {"patternProperties", "propertyNames", "minProperties", "maxProperties", "$dynamicRef"}
_UNENFORCED |= {"dependencies", "dependentRequired", "dependentSchemas"}
_KEYWORDS = _UNENFORCED.union(["type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"], *OWN_KEYWORDS.values())
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = CALENDAR_FORMATS | {
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z\d]+([.-][a-zA-Z\d]+)*",
}
# Negating any *characters* would leave invalid UTF-8, and llguidance runs out of fuel proving that none of it fits.
_ANY_BYTES = r"~/[^\s\S]/"


class ArgumentRules(ABC):
    """Turns one tool's schema into grammar rules. A subclass writes the rule for each kind of value.

    Each schema gets one rule, which is written later, so references may form cycles and chains of any length.
    """

    def __init__(self, tool: Tool, format: str, builder: GrammarBuilder) -> None:
        self._tool, self._format, self._builder = tool, format, builder
        self._root: Schema = json.loads(as_json(tool.grammar_schema).encode(errors="replace"))
        self._names: dict[tuple[Writer, str], str] = {}
        self._pending: list[tuple[str, Writer, Schema]] = []
        self._characters, self._overlap = 0, Overlap()

    def write(self) -> str:
        """Adds to the rules, and returns the name of the one for all the arguments."""
        start = self._rule(self._arguments, self._root)
        while self._pending:
            name, writer, schema = self._pending.pop()
            self._builder.rules[name] = self._counted(writer(schema))
        return start

    @abstractmethod
    def _arguments(self, schema: Schema) -> str: ...

    def _rule(self, writer: Writer, given: object) -> str:
        schema = self._keywords(given)
        if (key := (writer, self._counted(json.dumps(schema)))) not in self._names:
            self._names[key] = self._add("")
            self._pending.append((self._names[key], writer, schema))
        return self._names[key]

    def _add(self, body: str, prefix: str = "part", options: str = "") -> str:
        name = f"{prefix}{len(self._builder.rules)}"
        self._builder.rules[name + options] = self._counted(body)
        return name

    def _enclosed(self, before: str, terminal: str, after: str, prefix: str) -> str:
        """Returns the rule for a terminal between two fixed texts. They are one lexeme, unless a text holds a token."""
        opening, closing = self._builder.literal(before), self._builder.literal(after)
        if any(token in before + after for token in self._builder.tokens):
            return f"{opening} {self._add(terminal, prefix)} {closing}"
        return self._add(f"{opening} ({terminal}) {closing}", prefix)

    def _counted(self, text: str) -> str:
        self._characters += len(text) + 64
        if self._characters > _MAX_CHARACTERS:
            raise InputError(f"the schema of the tool {brief(self._tool.name)} is too large or too deep", "tools")
        return text

    def _cannot(self, what: str) -> None:
        """Refuses a strict tool for what cannot be enforced. For any other tool it does nothing."""
        if self._tool.strict:
            problem = f"{what} cannot be enforced in {self._format} tool calls"
            raise InputError(f"{problem}; remove it from {brief(self._tool.name)}, or do not make that strict", "tools")

    def _keywords(self, given: object) -> Schema:
        """Returns a schema without its annotations, such as descriptions."""
        if isinstance(given, dict):
            return {keyword: value for keyword, value in given.items() if keyword in _KEYWORDS}
        if given is not True:
            self._cannot(f"the schema {brief(given)}")
        return {}

    def _get(self, schema: Schema, keyword: str, default: T) -> T:
        value: T = schema.get(keyword, default)
        if type(value) is type(default) and not (isinstance(value, int) and value < 0):
            return value
        self._cannot(f"{keyword} of {brief(value)}")
        return default

    def _merged(self, schema: Schema, given: object) -> Schema:
        other = self._keywords(given)
        merged, other = _with_members_of(schema, other), _with_members_of(other, schema)
        for keyword, value in other.items():
            own = merged.setdefault(keyword, value)
            if own == value:
                continue
            if keyword in ("required", "allOf") and isinstance(own, list) and isinstance(value, list):
                merged[keyword] = own + value
            elif keyword == "$ref":
                merged["allOf"] = [*self._get(merged, "allOf", list[Any]()), {keyword: value}]
            elif keyword == "properties" and isinstance(own, dict) and isinstance(value, dict):
                merged[keyword] = own | {k: _both(own.get(k, True), v) for k, v in value.items()}
            elif keyword == "type" and (shared := _shared_types(own, value)):
                merged[keyword] = shared
            else:
                self._cannot(f"more than one {keyword} for a value")
        return merged

    def _composed(self, writer: Writer, schema: Schema) -> str:
        """Returns the rule for a schema that refers to others or combines them, and an empty one for any other."""
        if not (keyword := next((k for k in ("$ref", "allOf", "anyOf", "oneOf") if k in schema), None)):
            # The parser drops an array's repeats, which is enough unless the array needs them.
            may_drop_repeats = schema.get("minItems", 0) in (0, 1) and "prefixItems" not in schema
            for unenforced in sorted(schema.keys() & _UNENFORCED):
                if unenforced != "uniqueItems" or (schema[unenforced] is not False and not may_drop_repeats):
                    self._cannot(unenforced)
            return ""
        rest = {name: value for name, value in schema.items() if name != keyword}
        if keyword == "$ref":
            if (found := target(self._root, schema[keyword])) is None:
                self._cannot(f"the $ref {brief(schema[keyword])}")
            return self._rule(writer, self._merged(rest, found or {}))
        parts = self._get(schema, keyword, list[Any]()) or [{}]
        if keyword == "allOf":
            return self._rule(writer, self._merged(rest | ({keyword: parts[1:]} if parts[1:] else {}), parts[0]))
        possible = [part for part in parts if part is not False] or parts
        return " | ".join(self._rule(writer, self._merged(rest, part)) for part in possible)

    def _types(self, schema: Schema) -> list[str]:
        """Returns the types that a schema states, or else those that its keywords are about."""
        if "type" not in schema:
            return [name for name, keywords in OWN_KEYWORDS.items() if schema.keys() & keywords] or list(TYPES)
        if not (types := _shared_types(schema["type"], list(TYPES))):
            self._cannot(f"the type {brief(schema['type'])}")
        return types or list(TYPES)

    def _constants(self, schema: Schema) -> list[Any]:
        values = [schema["const"]] if "const" in schema else self._get(schema, "enum", list[Any]())
        rules = [Rule(self._root, {k: v for k, v in schema.items() if k != "enum" or "const" in schema})]
        if regex := _FORMATS.get(str(schema.get("format"))):
            rules.append(Rule(self._root, {"pattern": f"^{regex}$"}))
        fitting = [value for value in values if self._overlap.fits(value, rules)]
        if self._overlap.exhausted:
            self._cannot("an enum of this size")
        if schema.keys() & {"const", "enum"} and not fitting:
            self._cannot("an enum or const with no value that fits its other keywords")
        return fitting

    def _members(self, schema: Schema) -> tuple[dict[str, Any], set[str], object]:
        """Returns an object's properties, the required ones, and the schema of any others as `close_objects` has it."""
        required = [name for name in self._get(schema, "required", list[Any]()) if isinstance(name, str)]
        listed, others = self._get(schema, "properties", dict[str, Any]()), schema.get("additionalProperties")
        needed = set(required)
        members = {name: inner for name, inner in listed.items() if inner is not False or name in needed}
        members |= {name: True if others is None else others for name in required if name not in listed}
        return members, needed, "properties" not in schema if others is None else others

    def _separated(self, parts: list[str], needed: set[int], comma: str) -> str:
        """Returns the rule for parts in their order, with commas between. Only those at `needed` places must come."""
        if not needed:
            some = ""  # a rule for one or more of the parts so far
            for part in parts:
                some = self._add(f"{some} ({comma} {part})? | {part}" if some else part)
            return some and some + "?"
        first = min(needed)  # Commas follow the parts before it, and lead those after it.
        rest = [f"({comma} {part}){'' if n in needed else '?'}" for n, part in enumerate(parts) if n > first]
        return " ".join([*(f"({part} {comma})?" for part in parts[:first]), parts[first], *rest])

    def _other_key(self, schema: Schema) -> str:
        listed = [*self._get(schema, "properties", dict[str, Any]()), *self._members(schema)[0]]
        key = r"/[\p{L}\p{N}_.$@-]+( [\p{L}\p{N}_.$@-]+)*/"
        return f"{key} & ~({' | '.join(map(quoted, listed))})" if listed else key

    def _text(self, schema: Schema, end: str) -> str:
        """Returns a terminal for a string, which cannot hold its own `end`, since nothing is escaped."""
        from llguidance import regex_to_lark  # It is slow to import, and most requests have no grammar.

        max_chars = self._get(schema, "maxLength", 1 << 30)
        regexes = [f"{ANY}{{{self._get(schema, 'minLength', 0)},{max_chars if max_chars < 1 << 30 else ''}}}"]
        if pattern := self._get(schema, "pattern", ""):
            regexes.append(_whole_match(pattern))
            if not regexes[-1]:
                self._cannot(f"the pattern {brief(pattern)}")
        if format := self._get(schema, "format", ""):
            regexes.append(_FORMATS.get(format, ""))
            if not regexes[-1]:
                self._cannot(f"the format {brief(format)}")
        terms = [f"/{regex_to_lark(regex, 'dw')}/" for regex in regexes if regex]
        return " & ".join([*terms, f"~({_ANY_BYTES} {quoted(end)} {_ANY_BYTES})"])


def _both(first: object, second: object) -> object:
    if first is False or second is False:
        return False
    return second if first is True else first if second is True else {"allOf": [first, second]}


def _with_members_of(schema: Schema, other: Schema) -> Schema:
    """Returns a copy that names what it asks of the properties and first items that only the other schema lists."""
    schema = dict(schema)
    own, theirs = schema.get("properties", {}), other.get("properties")
    if "additionalProperties" in schema and isinstance(own, dict) and isinstance(theirs, dict):
        schema["properties"] = own | {name: schema["additionalProperties"] for name in theirs if name not in own}
    if "items" in schema and "prefixItems" not in schema and isinstance(other.get("prefixItems"), list):
        schema["prefixItems"] = [schema["items"]] * len(other["prefixItems"])
    return schema


def _shared_types(first: object, second: object) -> list[str]:
    shared = shared_types(first, second)
    return [name for name in shared if name != "integer" or "number" not in shared]


def _whole_match(pattern: str) -> str:
    """Returns a regex for the whole strings in which a pattern matches, or "" if it has an anchor inside a branch."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in REGEX_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    wholes, gap = [], f"{ANY}*"
    for parts in branches:
        starts, ends = parts[:1] == ["^"], parts[-1:] == ["$"]
        if {"^", "$"} & set(inner := parts[starts : len(parts) - ends]):
            return ""
        wholes.append(f"{'' if starts else gap}(?:{''.join(inner)}){'' if ends else gap}")
    return "|".join(wholes)

"""Writes a tool's schema as rules for arguments that are not spelled as JSON, which llguidance cannot do itself."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

from llguidance import regex_to_lark

from hotloop.chat.formats.notations import (
    END_PARAMETER,
    PARAMETER,
    QUOTE,
    TAG_KEY,
    as_json,
    as_key,
    as_literal,
    as_tag_value,
    spell,
)
from hotloop.chat.formats.translation import typed
from hotloop.chat.tools import Tool
from hotloop.core.errors import InputError, brief
from hotloop.structured_output.json_schema import (
    CALENDAR_FORMATS,
    NUMBERS,
    REGEX_PART,
    TYPES,
    Expected,
    Schema,
    shared_types,
    standalone,
    target,
)
from hotloop.structured_output.lark import ANY, json_of, literal, quoted
from hotloop.structured_output.overlap import Overlap, Rule

T = TypeVar("T")
Writer: TypeAlias = Callable[[Schema], str]

_MAX_CHARACTERS = 1 << 22  # of schemas and rules, for one tool: references and alternatives multiply
_MAX_ITEMS = 4096  # that an array's bounds may count
_OWN_KEYWORDS = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": NUMBERS,
}
_UNENFORCED = {"not", "if", "contains", "uniqueItems", "additionalItems", "unevaluatedItems", "unevaluatedProperties"}
_UNENFORCED |= {"patternProperties", "propertyNames", "minProperties", "maxProperties", "$dynamicRef"}
_UNENFORCED |= {"dependencies", "dependentRequired", "dependentSchemas"}
_KEYWORDS = _UNENFORCED.union(["type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"], *_OWN_KEYWORDS.values())
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = CALENDAR_FORMATS | {
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z\d]+([.-][a-zA-Z\d]+)*",
}
# Negating any *characters* would leave invalid UTF-8, and llguidance runs out of fuel proving that none of it fits.
_ANY_BYTES = r"~/[^\s\S]/"
# Unquoted text that looks like this may be read back as a value of that type, and not as a string.
_LOOKALIKES = {
    "object": rf"\{{{ANY}*",
    "array": rf"\[{ANY}*",
    "number": r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "[Tt]rue|[Ff]alse",
    "null": "null|None",
}
_LOOKALIKES["integer"] = _LOOKALIKES["number"]


class ArgumentRules(ABC):
    """Each schema gets one rule, which is written later, so references may form cycles and chains of any length."""

    def __init__(self, tool: Tool, format: str, tokens: Mapping[str, int], rules: dict[str, str]) -> None:
        self._tool, self._format, self._tokens, self._rules = tool, format, tokens, rules
        self._root: Schema = json.loads(as_json(tool.grammar_schema).encode(errors="replace"))
        self._names: dict[tuple[Writer, str], str] = {}
        self._pending: list[tuple[str, Writer, Schema]] = []
        self._characters, self._overlap = 0, Overlap()

    def write(self) -> str:
        """Adds to the rules, and returns the name of the one for all the arguments."""
        start = self._rule(self._arguments, self._root)
        while self._pending:
            name, writer, schema = self._pending.pop()
            self._rules[name] = self._counted(writer(schema))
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
        name = f"{prefix}{len(self._rules)}"
        self._rules[name + options] = self._counted(body)
        return name

    def _counted(self, text: str) -> str:
        self._characters += len(text) + 64
        if self._characters > _MAX_CHARACTERS:
            raise InputError(f"the schema of the tool {brief(self._tool.name)} is too large or too deep", "tools")
        return text

    def _cannot(self, what: str) -> None:
        """Passes over it, unless the tool is strict."""
        if self._tool.strict:
            fault = f"{what} cannot be enforced in {self._format} tool calls"
            raise InputError(f"{fault}; remove it from {brief(self._tool.name)}, or do not make that strict", "tools")

    def _keywords(self, given: object) -> Schema:
        """Without descriptions and their like."""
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
        """The rule for a schema that draws on others. Empty for one that does not."""
        if not (keyword := next((k for k in ("$ref", "allOf", "anyOf", "oneOf") if k in schema), None)):
            for unenforced in sorted(schema.keys() & _UNENFORCED):
                if (unenforced, schema[unenforced]) != ("uniqueItems", False):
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
        """Where none is stated, those that its keywords are about."""
        if "type" not in schema:
            return [name for name, keywords in _OWN_KEYWORDS.items() if schema.keys() & keywords] or list(TYPES)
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
        """An object's properties, those that it needs, and the schema of any others, as `close_objects` has it."""
        required = [name for name in self._get(schema, "required", list[Any]()) if isinstance(name, str)]
        listed, others = self._get(schema, "properties", dict[str, Any]()), schema.get("additionalProperties")
        needed = set(required)
        members = {name: inner for name, inner in listed.items() if inner is not False or name in needed}
        members |= {name: True if others is None else others for name in required if name not in listed}
        return members, needed, "properties" not in schema if others is None else others

    def _other_key(self, schema: Schema) -> str:
        listed = [*self._get(schema, "properties", dict[str, Any]()), *self._members(schema)[0]]
        return r"/[\p{L}\p{N}_.$@-]+( [\p{L}\p{N}_.$@-]+)*/" + (
            f" & ~({' | '.join(map(quoted, listed))})" if listed else ""
        )

    def _text(self, schema: Schema, end: str) -> str:
        """A terminal for a string, which cannot hold its own `end`, since nothing is escaped."""
        most = self._get(schema, "maxLength", 1 << 30)
        regexes = [f"{ANY}{{{self._get(schema, 'minLength', 0)},{most if most < 1 << 30 else ''}}}"]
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


class TagRules(ArgumentRules):
    """Each parameter has its tag. A string is written as it is, and any other value as JSON."""

    def _arguments(self, schema: Schema) -> str:
        if composed := self._composed(self._arguments, schema):
            return composed
        if constants := self._constants(schema):
            return " | ".join(quoted(spell("tags", value)) for value in constants)
        members, required, others = self._members(schema)
        parts = []
        for name, inner in members.items():
            if not (name and TAG_KEY.fullmatch(name)):
                self._cannot(f"the property {brief(name)}")
                continue
            opening = quoted(f"{PARAMETER}{name}>\n")
            parts.append(rf'({opening} {self._parameter(name, inner)} "\n")' + "?" * (name not in required))
        if others is not False:
            opening = self._add(rf'{quoted(PARAMETER)} ({self._other_key(schema)}) ">\n"', "KEY")
            parts.append(rf'({opening} {self._parameter("", others)} "\n")*')
        return " ".join(parts) or '""'

    @cached_property
    def _writers(self) -> dict[frozenset[str], Writer]:
        return {}

    @cached_property
    def _alternatives(self) -> Expected:
        return Expected.of(self._root)

    def _parameter(self, name: str, schema: object) -> str:
        """The parser picks a value's type from all that the tool says about that name, in any of its alternatives."""
        expected = self._alternatives.inside(name)
        if len(self._alternatives.schemas) > 1 and _has_ambiguous_string(expected):
            self._cannot(f"a string in the enum of {brief(name)} that reads as another of its types")
        return self._rule(self._writer(expected.types), schema)

    def _writer(self, readings: frozenset[str]) -> Writer:
        return self._writers.setdefault(readings, partial(self._value, readings))

    def _value(self, readings: frozenset[str], schema: Schema) -> str:
        """With its closing tag, which alone shows where a string ends. `readings` are the parser's types for it."""
        writer = self._writer(readings)
        end, types = quoted("\n" + END_PARAMETER), Expected.of(self._root, schema).types
        if types == {"boolean"} and len(schema) == 1 and "type" in schema:
            return f"/[Tt]rue|[Ff]alse/ {end}"  # templates write them as Python does
        if types and "string" not in types:
            return f"{json_of(standalone(self._root, schema), not self._tool.strict)} {end}"
        if composed := self._composed(writer, schema):
            return composed
        if constants := self._constants(schema):
            return " | ".join(quoted(f"{as_tag_value(value)}\n{END_PARAMETER}") for value in constants)
        if schema and (own := self._types(schema)) != ["string"]:
            return " | ".join(self._rule(writer, schema | {"type": name}) for name in own)
        rivals = {_LOOKALIKES[name] for name in readings - {"string"}} if self._tool.strict and schema else set()
        if schema and not readings:  # the parser would then take the quotes off a JSON string
            rivals.add(f'"{ANY}*')
        if rivals or schema.keys() & _OWN_KEYWORDS["string"]:
            others = "".join(rf" & ~/[\s\x1c-\x1f]*({rival})[\s\x1c-\x1f]*/" for rival in sorted(rivals))
            return self._add(f"({self._text(schema, END_PARAMETER)}{others}) {end}", "TEXT")
        return self._add(f"/{ANY}*/ {quoted(END_PARAMETER)}", options="[lazy]")


class LiteralRules(ArgumentRules):
    """Like JSON, but keys are bare and in alphabetical order, and a token quotes strings."""

    def _arguments(self, schema: Schema) -> str:
        if composed := self._composed(self._arguments, schema):
            return composed
        if constants := self._constants(schema):
            return " | ".join(literal(as_literal(value), self._tokens) for value in constants)
        return " | ".join(self._of_type(name, schema) for name in self._types(schema))

    def _of_type(self, name: str, schema: Schema) -> str:
        if name == "object":
            return f'"{{" {self._object(schema)} "}}"'
        if name == "array":
            return f'"[" {self._array(schema)} "]"'
        if name == "string":
            text, quote = self._text(schema, QUOTE), literal(QUOTE, self._tokens)
            if QUOTE in self._tokens:
                return f"{quote} {self._add(text, 'TEXT')} {quote}"
            return self._add(f"{quote} ({text}) {quote}", "TEXT")
        if name in ("number", "integer"):
            return json_of({"type": name} | {k: schema[k] for k in NUMBERS if k in schema}, not self._tool.strict)
        return '"null"' if name == "null" else '"true" | "false"'

    def _object(self, schema: Schema) -> str:
        members, required, others = self._members(schema)
        names = sorted(members, key=str.lower)
        keys = {name: literal(as_key(name) + ":", self._tokens) for name in names}
        parts = [f"{keys[name]} {self._rule(self._arguments, members[name])}" for name in names]
        if others is not False:
            key = self._add(f'({self._other_key(schema)}) ":"', "KEY")
            other = f"{key} {self._rule(self._arguments, others)}"
            parts.append(f'{other} ("," {other})*')
        needed = [name in required for name in names] + [False] * (others is not False)
        if not required:
            some = ""  # a rule for one or more of the parts so far
            for part in parts:
                some = self._add(f'{some} ("," {part})? | {part}' if some else part)
            return some and some + "?"
        first = needed.index(True)
        return " ".join(
            (f'({part} ",")' if n < first else f'("," {part})' if n > first else part) + "?" * (not needed[n])
            for n, part in enumerate(parts)
        )

    def _array(self, schema: Schema) -> str:
        least, most = self._get(schema, "minItems", 0), self._get(schema, "maxItems", _MAX_ITEMS)
        first = self._get(schema, "prefixItems", list[Any]())
        most = min(most, _MAX_ITEMS, len(first) if schema.get("items") is False else most)
        if least > most:
            self._cannot(f"minItems of {least}")
            least = most
        items = [self._rule(self._arguments, item) for item in (first or [schema.get("items", True)])[:most]]
        rest = ""
        if most > len(items):
            bound = most - len(items) if "maxItems" in schema else ""
            item = self._rule(self._arguments, schema.get("items", True))
            rest = f'("," {item}){{{max(least - len(items), 0)},{bound}}}'
        for index in reversed(range(len(items))):
            rest = self._add('"," ' * bool(index) + f"{items[index]} {rest}") + "?" * (index >= least)
        return rest


def _has_ambiguous_string(expected: Expected) -> bool:
    """Whether a listed string, such as "1", is spelled like a value of another type that is expected too."""
    others = Expected(expected.root, [{"type": sorted(expected.types)}])
    values = (value for value in expected.values if isinstance(value, str))
    return len(expected.types) > 1 and any(typed(text, others) != as_json(text) for text in values)


def _both(first: object, second: object) -> object:
    if first is False or second is False:
        return False
    return second if first is True else first if second is True else {"allOf": [first, second]}


def _with_members_of(schema: Schema, other: Schema) -> Schema:
    """A copy that says by name what it asks of the properties and first items that only the other schema lists."""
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
    """A schema's pattern may match anywhere, and a grammar's has no anchors. Empty if an anchor is not at an end."""
    branches: list[list[str]] = [[]]
    depth = 0
    for part in REGEX_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    wholes = []
    for parts in branches:
        starts, ends = parts[:1] == ["^"], parts[-1:] == ["$"]
        if {"^", "$"} & set(inner := parts[starts : len(parts) - ends]):
            return ""
        wholes.append(f"{ANY}*" * (not starts) + f"(?:{''.join(inner)})" + f"{ANY}*" * (not ends))
    return "|".join(wholes)

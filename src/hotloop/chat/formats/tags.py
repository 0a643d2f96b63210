"""Supports formats that write each argument between tags. A string is bare, and any other value is JSON."""

import re
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

from hotloop.chat.answer import AnswerReader, GrammarBuilder
from hotloop.chat.formats.argument_rules import OWN_KEYWORDS, ArgumentRules, Writer
from hotloop.chat.formats.base import as_json
from hotloop.chat.formats.translation import TranslatedFormat, as_object, emit_escaped, give_up, typed
from hotloop.chat.reader import Reading, Sink
from hotloop.chat.tools import Tool
from hotloop.core.errors import brief
from hotloop.structured_output.lark import ANY, json_of, quoted
from hotloop.structured_output.schema import Expected, Schema, standalone

# Unquoted text that looks like this may be read back as a value of that type, and not as a string.
_LOOKALIKES = {
    "object": rf"\{{{ANY}*",
    "array": rf"\[{ANY}*",
    "number": r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "[Tt]rue|[Ff]alse",
    "null": "null|None",
}
_LOOKALIKES["integer"] = _LOOKALIKES["number"]


class TagFormat(TranslatedFormat):
    """Writes an argument as `before_key`, its key, `after_key`, its padded value, `after_value` and `separator`.

    When it reads one, white space between the tags is free.
    """

    before_key: str
    after_key: tuple[str, ...]  # tags, with `separator` between them
    after_value: str
    padding = ""  # on both sides of a value, and no part of it
    separator = ""
    key = re.compile(r"[^<>\n]*")
    after_name = ""  # what ends a tool's name
    after_arguments = ""  # a tag that comes before the end of the call, if there is one
    end_of_call: str

    @property
    def before_value(self) -> str:
        return self.separator.join(self.after_key) + self.padding

    @property
    def _followers(self) -> tuple[str, ...]:
        """The tags that may come after a tool's name, and after each argument."""
        return tuple(filter(None, [self.before_key, self.after_arguments, self.end_of_call]))

    def write_arguments(self, arguments: Any) -> str:
        return "".join(
            self.before_key + key + self.before_value + self.write_value(value) + self.separator
            for key, value in as_object(arguments).items()
        )

    def write_value(self, value: object) -> str:
        """Returns a value with its closing tag."""
        return (value if isinstance(value, str) else as_json(value)) + self.padding + self.after_value

    def arguments_rule(self, tool: Tool, builder: GrammarBuilder) -> str:
        return TagRules(tool, self, builder).write()

    def opens_arguments(self, reader: AnswerReader) -> Reading[bool]:
        is_named = (yield from reader.take(self.after_name)) == self.after_name
        return is_named and (yield from reader.is_next(*self._followers))

    def read_arguments(self, reader: AnswerReader, expected: Expected) -> Reading[None]:
        comma = ""
        reader.emit_arguments("{")
        while not (yield from reader.is_next(*self._followers[1:])):
            start = reader.at
            if not (key := (yield from self._read_key(reader))):
                return give_up(reader, start, "}")
            reader.emit_arguments(f"{comma}{as_json(key)}: ")
            comma, inner = ", ", expected.inside(key)
            if self.padding and (yield from reader.peek()) == self.padding:
                reader.at += 1
            if (types := inner.types) == {"string"}:
                reader.emit_arguments('"')
                closed = yield from self._read_value(reader, partial(emit_escaped, reader))
                reader.emit_arguments('"' if closed else "")
            else:
                is_json = reader.spec.guided and types and "string" not in types  # whose own strings may hold any tag
                pieces = [(yield from reader.json_value())] if is_json else []
                closed = yield from self._read_value(reader, pieces.append)
                reader.emit_arguments(typed("".join(pieces), inner) if closed else "".join(pieces))
            if not closed:
                return None
        yield from reader.take(self.after_arguments)
        reader.emit_arguments("}")
        return None

    def _read_key(self, reader: AnswerReader) -> Reading[str]:
        key = (yield from reader.take(self.before_key)) and (yield from reader.run_of(self.key))
        for tag in self.after_key:
            key = key and (yield from reader.take(tag)) and key
        return key

    def _read_value(self, reader: AnswerReader, sink: Sink) -> Reading[bool]:
        """Reads a value, and returns whether it was closed.

        Nothing in a value is escaped, so a closing tag counts only if the right thing follows it.
        """
        may_slip = self.after_arguments and not reader.spec.guided  # A model may forget to close its last value.
        ends = (self.after_value, self.after_arguments) if may_slip else (self.after_value,)
        while found := (yield from reader.until((*ends, *(self.padding + end for end in ends)), sink)):
            if found.endswith(self.after_value):
                if (yield from reader.is_next(*self._followers)) or reader.starved:
                    return True
            elif (yield from reader.is_next(self.end_of_call)):
                return True
            sink(found)
        return False


class TagRules(ArgumentRules):
    """Writes the rules for the arguments of a `TagFormat`, any of whose tags may be a single token."""

    def __init__(self, tool: Tool, format: TagFormat, builder: GrammarBuilder) -> None:
        super().__init__(tool, format.name, builder)
        self._tags = format

    def _arguments(self, schema: Schema) -> str:
        tags, literal = self._tags, self._builder.literal
        if composed := self._composed(self._arguments, schema):
            return composed
        if constants := self._constants(schema):
            return " | ".join(literal(tags.write_arguments(value)) or '""' for value in constants)
        members, required, others = self._members(schema)
        parts, separator = [], literal(tags.separator)
        for name, inner in members.items():
            if not (name and tags.key.fullmatch(name)):
                self._cannot(f"the property {brief(name)}")
                continue
            opening = literal(tags.before_key + name + tags.before_value)
            parts.append(f"({opening} {self._parameter(name, inner)} {separator})" + ("" if name in required else "?"))
        if others is not False:
            opening = self._enclosed(tags.before_key, self._other_key(schema), tags.before_value, "KEY")
            parts.append(f"({opening} {self._parameter('', others)} {separator})*")
        return " ".join(parts) or '""'

    @cached_property
    def _writer(self) -> Callable[[frozenset[str]], Writer]:
        """Gives the same writer for the same `readings`, since rules are remembered by their writer."""
        return cache(lambda readings: partial(self._value, readings))

    @cached_property
    def _alternatives(self) -> Expected:
        return Expected.of(self._root)

    def _parameter(self, name: str, schema: object) -> str:
        """Returns the rule for a parameter's value.

        The parser picks its type from all that the tool says about that name, in any of its alternatives.
        """
        expected = self._alternatives.inside(name)
        if len(self._alternatives.schemas) > 1 and _has_ambiguous_string(expected):
            self._cannot(f"a string in the enum of {brief(name)} that reads as another of its types")
        return self._rule(self._writer(expected.types), schema)

    def _value(self, readings: frozenset[str], schema: Schema) -> str:
        """Returns the rule for a value and its closing tag. `readings` are the types that the parser may give it."""
        writer, tag, literal = self._writer(readings), self._tags.after_value, self._builder.literal
        end, types = literal(self._tags.padding + tag), Expected.of(self._root, schema).types
        if types == {"boolean"} and len(schema) == 1 and "type" in schema:
            return f"/[Tt]rue|[Ff]alse/ {end}"  # templates write them as Python does
        if types and "string" not in types:
            return f"{json_of(standalone(self._root, schema), not self._tool.strict)} {end}"
        if composed := self._composed(writer, schema):
            return composed
        if constants := self._constants(schema):
            return " | ".join(literal(self._tags.write_value(value)) for value in constants)
        if schema and (own := self._types(schema)) != ["string"]:
            return " | ".join(self._rule(writer, schema | {"type": name}) for name in own)
        rivals = {_LOOKALIKES[name] for name in readings - {"string"}} if self._tool.strict and schema else set()
        if schema and not readings:  # the parser would then take the quotes off a JSON string
            rivals.add(f'"{ANY}*')
        if rivals or schema.keys() & OWN_KEYWORDS["string"] or tag in self._builder.tokens:
            others = "".join(rf" & ~/[\s\x1c-\x1f]*({rival})[\s\x1c-\x1f]*/" for rival in sorted(rivals))
            return self._enclosed("", self._text(schema, tag) + others, self._tags.padding + tag, "TEXT")
        return self._add(f"/{ANY}*/ {quoted(tag)}", options="[lazy]")


def _has_ambiguous_string(expected: Expected) -> bool:
    """Returns whether a listed string, such as "1", is spelled like a value of another type that is expected too."""
    others = Expected(expected.root, [{"type": sorted(expected.types)}])
    values = (value for value in expected.values if isinstance(value, str))
    return len(expected.types) > 1 and any(typed(text, others) != as_json(text) for text in values)

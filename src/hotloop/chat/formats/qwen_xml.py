"""The XML tool format of Qwen3.5 and Qwen3-Coder."""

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

PARAMETER, END_PARAMETER, END_FUNCTION, END_CALL = "<parameter=", "</parameter>", "</function>", "</tool_call>"
TAG_KEY = re.compile(r"[^<>\n]*")
# Unquoted text that looks like this may be read back as a value of that type, and not as a string.
_LOOKALIKES = {
    "object": rf"\{{{ANY}*",
    "array": rf"\[{ANY}*",
    "number": r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "[Tt]rue|[Ff]alse",
    "null": "null|None",
}
_LOOKALIKES["integer"] = _LOOKALIKES["number"]


class QwenXml(TranslatedFormat):
    """Calls are `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`."""

    name = "Qwen XML"
    signature = "tools", "<tool_call>", "<function=", PARAMETER
    markers, aliases = ("<tool_call>", END_CALL), ("<function=",)
    head, tail = "<tool_call>\n<function=", f"\n{END_CALL}"
    between = f"{tail}\n{head}"
    call = "{}>\n", END_FUNCTION

    def write_arguments(self, arguments: Any) -> str:
        return _as_tags(as_object(arguments))

    def arguments_rule(self, tool: Tool, builder: GrammarBuilder) -> str:
        return TagRules(tool, self.name, builder).write()

    def opens_arguments(self, reader: AnswerReader) -> Reading[bool]:
        return bool((yield from reader.take(">"))) and (yield from reader.is_next(PARAMETER, END_FUNCTION, END_CALL))

    def read_arguments(self, reader: AnswerReader, expected: Expected) -> Reading[None]:
        separator = ""
        reader.emit_arguments("{")
        while not ((yield from reader.take(END_FUNCTION)) or (yield from reader.is_next(END_CALL))):
            start = reader.at
            key = (yield from reader.take(PARAMETER)) and (yield from reader.run_of(TAG_KEY))
            if not (key and (yield from reader.take(">"))):
                return give_up(reader, start, "}")
            reader.emit_arguments(f"{separator}{as_json(key)}: ")
            separator, inner = ", ", expected.inside(key)
            if (yield from reader.peek()) == "\n":
                reader.at += 1
            if (types := inner.types) == {"string"}:
                reader.emit_arguments('"')
                closed = yield from _tag_value(reader, partial(emit_escaped, reader))
                reader.emit_arguments('"' if closed else "")
            else:
                is_json = reader.spec.guided and types and "string" not in types  # whose own strings may hold any tag
                pieces = [(yield from reader.json_value())] if is_json else []
                closed = yield from _tag_value(reader, pieces.append)
                reader.emit_arguments(typed("".join(pieces), inner) if closed else "".join(pieces))
            if not closed:
                return None
        reader.emit_arguments("}")
        return None


def _tag_value(reader: AnswerReader, sink: Sink) -> Reading[bool]:
    """Reads a parameter's value, and returns whether it was closed.

    Nothing in a value is escaped, so a closing tag counts only if the right thing follows it.
    """
    ends = (END_PARAMETER,) if reader.spec.guided else (END_PARAMETER, END_FUNCTION)
    while found := (yield from reader.until((*ends, *("\n" + end for end in ends)), sink)):
        if found.endswith(END_PARAMETER):
            if (yield from reader.is_next(PARAMETER, END_FUNCTION, END_CALL)) or reader.starved:
                return True
        elif (yield from reader.is_next(END_CALL)):
            return True
        sink(found)
    return False


def _as_tag_value(value: object) -> str:
    return value if isinstance(value, str) else as_json(value)


def _as_tags(arguments: dict[str, Any]) -> str:
    return "".join(f"{PARAMETER}{key}>\n{_as_tag_value(value)}\n{END_PARAMETER}\n" for key, value in arguments.items())


class TagRules(ArgumentRules):
    """Writes the rules for arguments with a tag for each parameter. A string is bare, and any other value is JSON."""

    def _arguments(self, schema: Schema) -> str:
        if composed := self._composed(self._arguments, schema):
            return composed
        if constants := self._constants(schema):
            return " | ".join(quoted(_as_tags(value)) for value in constants)
        members, required, others = self._members(schema)
        parts = []
        for name, inner in members.items():
            if not (name and TAG_KEY.fullmatch(name)):
                self._cannot(f"the property {brief(name)}")
                continue
            opening = quoted(f"{PARAMETER}{name}>\n")
            parts.append(rf'({opening} {self._parameter(name, inner)} "\n")' + ("" if name in required else "?"))
        if others is not False:
            opening = self._add(rf'{quoted(PARAMETER)} ({self._other_key(schema)}) ">\n"', "KEY")
            parts.append(rf'({opening} {self._parameter("", others)} "\n")*')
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
        writer = self._writer(readings)
        end, types = quoted("\n" + END_PARAMETER), Expected.of(self._root, schema).types
        if types == {"boolean"} and len(schema) == 1 and "type" in schema:
            return f"/[Tt]rue|[Ff]alse/ {end}"  # templates write them as Python does
        if types and "string" not in types:
            return f"{json_of(standalone(self._root, schema), not self._tool.strict)} {end}"
        if composed := self._composed(writer, schema):
            return composed
        if constants := self._constants(schema):
            return " | ".join(quoted(f"{_as_tag_value(value)}\n{END_PARAMETER}") for value in constants)
        if schema and (own := self._types(schema)) != ["string"]:
            return " | ".join(self._rule(writer, schema | {"type": name}) for name in own)
        rivals = {_LOOKALIKES[name] for name in readings - {"string"}} if self._tool.strict and schema else set()
        if schema and not readings:  # the parser would then take the quotes off a JSON string
            rivals.add(f'"{ANY}*')
        if rivals or schema.keys() & OWN_KEYWORDS["string"]:
            others = "".join(rf" & ~/[\s\x1c-\x1f]*({rival})[\s\x1c-\x1f]*/" for rival in sorted(rivals))
            return self._add(f"({self._text(schema, END_PARAMETER)}{others}) {end}", "TEXT")
        return self._add(f"/{ANY}*/ {quoted(END_PARAMETER)}", options="[lazy]")


def _has_ambiguous_string(expected: Expected) -> bool:
    """Returns whether a listed string, such as "1", is spelled like a value of another type that is expected too."""
    others = Expected(expected.root, [{"type": sorted(expected.types)}])
    values = (value for value in expected.values if isinstance(value, str))
    return len(expected.types) > 1 and any(typed(text, others) != as_json(text) for text in values)

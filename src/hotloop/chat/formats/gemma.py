"""The tool format of Gemma 4."""

import re
from functools import partial
from typing import Any

from hotloop.chat.answer import AnswerReader, GrammarBuilder
from hotloop.chat.formats.argument_rules import ArgumentRules
from hotloop.chat.formats.base import as_json
from hotloop.chat.formats.tool_schemas import in_notation, kept
from hotloop.chat.formats.translation import TranslatedFormat, as_object, emit_escaped, give_up, read_members, typed
from hotloop.chat.histories import Content, Messages, Preambles, with_results
from hotloop.chat.reader import SPACE, Reading
from hotloop.chat.reasoning import THOUGHT_CHANNEL
from hotloop.chat.tools import Tool
from hotloop.config import RequestLimits
from hotloop.structured_output.lark import json_of
from hotloop.structured_output.schema import NUMBERS, Expected, Schema

QUOTE = '<|"|>'
BARE_KEY, _BARE_VALUE = re.compile(r'[^<"\n:,{}\[\]]*'), re.compile(r"[^<,{}\[\]]*")
_MAX_ITEMS = 4096  # that an array's bounds may count
_RESERVED = "description", "type", "properties", "required", "nullable"  # Templates skip properties of these names.


class Gemma(TranslatedFormat):
    """Calls are `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`."""

    name = "Gemma 4"
    signature = preamble = ("<|tool_call>",)
    markers = "<|tool_call>", "<tool_call|>", QUOTE
    head, between, tail = "<|tool_call>call:", "<tool_call|><|tool_call>call:", "<tool_call|>"
    call = "{}", ""
    system_markers = ("<|think|>",)  # The model card turns thinking on with it.
    reasoning_format = THOUGHT_CHANNEL

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        """Joins calls, their results and the answer that follows, since they are all one turn of the model."""
        if "tool_responses" in template:  # The first templates know no other way to get results.
            messages = [_with_responses(message, results) for message, results in with_results(messages)]
        fitted: Messages = []
        for message in super().fit_history(messages, template, preambles):
            is_answer = message["role"] == "assistant" and "tool_calls" not in message
            if is_answer and fitted and "tool_responses" in fitted[-1] and not fitted[-1]["content"]:
                fitted[-1]["content"] = message["content"]
            else:
                fitted.append(message)
        return fitted

    def fit_tools(self, content: Content, template: str) -> Content:
        return content._replace(tools=[in_notation(tool, _as_declaration) for tool in content.tools])

    def write_arguments(self, arguments: Any) -> str:
        return as_literal(as_object(arguments))

    def arguments_rule(self, tool: Tool, builder: GrammarBuilder) -> str:
        return LiteralRules(tool, self.name, builder).write()

    def opens_arguments(self, reader: AnswerReader) -> Reading[bool]:
        return reader.is_next("{")

    def read_arguments(self, reader: AnswerReader, expected: Expected) -> Reading[None]:
        yield from _literal(reader, expected, "", reader.at, "")


def _as_declaration(schema: Schema, depth: int) -> Schema:
    """Returns what the template shows of a schema, when it declares a function."""
    shown, type = kept(schema, type=(str, list)), schema.get("type")
    if depth:
        shown |= kept(schema, description=str, nullable=bool)
    if type == "object" or not depth:
        properties = kept(schema, properties=dict).get("properties", {})
        shown |= {"properties": {name: inner for name, inner in properties.items() if name not in _RESERVED}}
        shown |= kept(schema, required=list)
    elif type in ("string", "array"):
        shown |= kept(schema, enum=list) if type == "string" else kept(schema, items=dict)
    return shown


def _with_responses(message: dict[str, Any], results: list[Messages]) -> dict[str, Any]:
    pairs = zip(message.get("tool_calls", ()), results, strict=True)
    given = [{"name": call["function"]["name"], "response": r["content"]} for call, own in pairs for r in own]
    return message | {"tool_responses": given} if given else message


def as_key(key: str) -> str:
    return key if key and key == key.strip() and BARE_KEY.fullmatch(key) else as_literal(key)


def as_literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{as_key(key)}:{as_literal(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_literal, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else as_json(value)


def _literal(reader: AnswerReader, expected: Expected, before: str, start: int, closing: str) -> Reading[bool]:
    """Reads one value, and returns whether it was whole.

    `before` is the JSON for the text from `start` on, which is held back until a value is sure to follow.
    """
    opening = yield from reader.take(QUOTE, "{", "[")
    if opening == QUOTE:
        reader.emit_arguments(before)
        return (yield from _quoted(reader, expected))
    if opening and len(closing) < RequestLimits.max_json_depth:
        reader.emit_arguments(before + opening)
        end = "}" if opening == "{" else "]"
        return (yield from read_members(reader, expected, end + closing, end, _key, _literal))
    if opening:
        text = ""
    elif (yield from reader.is_next('"')):
        text = typed((yield from reader.json_value()), Expected.of({}))
    elif text := (yield from reader.run_of(_BARE_VALUE)).strip():
        text = "null" if text in ("null", "None") else typed(text, expected)
    if not text or reader.starved:
        give_up(reader, start, closing)
        return False
    reader.emit_arguments(before + text)
    return True


def _quoted(reader: AnswerReader, expected: Expected) -> Reading[bool]:
    if "string" in (types := expected.types) or not types:
        reader.emit_arguments('"')
        closed = yield from reader.until((QUOTE,), partial(emit_escaped, reader))
        reader.emit_arguments('"' if closed else "")
    else:
        pieces: list[str] = []
        closed = yield from reader.until((QUOTE,), pieces.append)
        reader.emit_arguments(typed("".join(pieces), expected) if closed else "".join(pieces))
    return bool(closed)


def _key(reader: AnswerReader) -> Reading[str | None]:
    pieces = list[str]()
    if quote := (yield from reader.take(QUOTE, '"')):
        yield from reader.until((quote,), pieces.append)
    else:
        yield from reader.run_of(SPACE)
        pieces.append((yield from reader.run_of(BARE_KEY)).rstrip())
    return "".join(pieces) if (quote or pieces[0]) and (yield from reader.take(":")) else None


class LiteralRules(ArgumentRules):
    """Writes the rules for arguments that are like JSON, but with bare, sorted keys and a token that quotes strings."""

    def _arguments(self, schema: Schema) -> str:
        if composed := self._composed(self._arguments, schema):
            return composed
        if constants := self._constants(schema):
            return " | ".join(self._builder.literal(as_literal(value)) for value in constants)
        return " | ".join(self._of_type(name, schema) for name in self._types(schema))

    def _of_type(self, name: str, schema: Schema) -> str:
        if name == "object":
            return f'"{{" {self._object(schema)} "}}"'
        if name == "array":
            return f'"[" {self._array(schema)} "]"'
        if name == "string":
            return self._enclosed(QUOTE, self._text(schema, QUOTE), QUOTE, "TEXT")
        if name in ("number", "integer"):
            return json_of({"type": name} | {k: schema[k] for k in NUMBERS if k in schema}, not self._tool.strict)
        return '"null"' if name == "null" else '"true" | "false"'

    def _object(self, schema: Schema) -> str:
        members, required, others = self._members(schema)
        names = sorted(members, key=str.lower)
        keys = {name: self._builder.literal(as_key(name) + ":") for name in names}
        parts = [f"{keys[name]} {self._rule(self._arguments, members[name])}" for name in names]
        if others is not False:
            key = self._add(f'({self._other_key(schema)}) ":"', "KEY")
            other = f"{key} {self._rule(self._arguments, others)}"
            parts.append(f'{other} ("," {other})*')
        return self._separated(parts, {n for n, name in enumerate(names) if name in required}, '","')

    def _array(self, schema: Schema) -> str:
        min_items, max_items = self._get(schema, "minItems", 0), self._get(schema, "maxItems", _MAX_ITEMS)
        first = self._get(schema, "prefixItems", list[Any]())
        max_items = min(max_items, _MAX_ITEMS, len(first) if schema.get("items") is False else max_items)
        if min_items > max_items:
            self._cannot(f"minItems of {min_items}")
            min_items = max_items
        items = [self._rule(self._arguments, item) for item in (first or [schema.get("items", True)])[:max_items]]
        rest = ""
        if max_items > len(items):
            bound = max_items - len(items) if "maxItems" in schema else ""
            item = self._rule(self._arguments, schema.get("items", True))
            rest = f'("," {item}){{{max(min_items - len(items), 0)},{bound}}}'
        for index in reversed(range(len(items))):
            comma = '"," ' if index else ""
            rest = self._add(f"{comma}{items[index]} {rest}") + ("?" if index >= min_items else "")
        return rest

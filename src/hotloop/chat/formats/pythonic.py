"""The pythonic tool format of Llama 3.2 and Llama 4, and the notation that LFM2's shares: a list of Python calls."""

import re
import string
import sys
from functools import partial
from typing import Any

from hotloop.chat.answer import NAME, AnswerReader, GrammarBuilder
from hotloop.chat.formats.argument_rules import ArgumentRules
from hotloop.chat.formats.base import ToolFormat, as_json, more_calls
from hotloop.chat.formats.translation import ValueReader, as_object, emit_escaped, give_up, read_members, typed
from hotloop.chat.reader import SPACE, Reading, Sink
from hotloop.chat.tools import Tool
from hotloop.config import RequestLimits
from hotloop.core.errors import brief
from hotloop.structured_output.lark import ANY, json_of, quoted
from hotloop.structured_output.schema import Expected, Schema, shared_types, standalone

_START, _END = "<|python_start|>", "<|python_end|>"
_KEY, _BARE_VALUE = re.compile(r"""[^\s=,()\[\]{}"']*"""), re.compile(r"[^,()\[\]{}]*")
_QUOTES = '"""', "'''", '"', "'"
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_AS_JSON = str.maketrans("()", "[]")
_ESCAPES = dict(zip("\\'\"abfnrtv0", "\\'\"\a\b\f\n\r\t\v\0", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_COMMA = '", "'


class KeywordFormat(ToolFormat):
    """A format whose calls are a list of Python calls with keyword arguments."""

    between, call = ", ", ("{}(", ")")

    def writes_history(self, template: str) -> bool:
        return True  # The templates write strings without their quotes, or without escapes.

    def write_arguments(self, arguments: Any) -> str:
        return _as_keywords(as_object(arguments))

    def arguments_rule(self, tool: Tool, builder: GrammarBuilder) -> str:
        name = f"keywords{builder.tools.index(tool)}"
        if name not in builder.rules:
            builder.rules[name] = KeywordRules(tool, self.name, builder).write()
        return name


class Pythonic(KeywordFormat):
    """Calls are `[name(key="text", other=[1, True]), ...]`, at the start of a line. They must name offered tools."""

    name = "pythonic"
    signature = "tools", "[func_name1("
    markers, aliases = ("<|python_tag|>", _START, _END), (_START, "\n[")
    head, tail = "[", "]"

    @property
    def may_be_unannounced(self) -> bool:
        return True

    def has_call(self, text: str) -> bool:
        return bool(re.search(rf"(^|\|>)[ \t]*\[{NAME.pattern}\(", text, re.MULTILINE))

    def read_calls(self, reader: AnswerReader, marker: str, offered_only: bool = False) -> Reading[bool]:
        if marker in self.markers and reader.spec.guided:  # The grammar takes this for text, so it has checked nothing.
            return False
        if found := (yield from read_list(reader, opened=marker == "[")):
            while (yield from read_list(reader, opened=False)):
                pass
            yield from reader.take(_END)
            yield from reader.run_of(SPACE)
        return found

    def text_or_calls(self, builder: GrammarBuilder) -> list[str]:
        more = more_calls(f"{_COMMA} call", builder)
        answers = [f"/{ANY}+/?"]
        for number, tool in enumerate(builder.tools):
            builder.rules[f"lead{number}[lazy]"] = rf"/[\s\x1c-\x1f]*|{ANY}*\n/ {quoted(f'[{tool.name}(')}"
            answers.append(f'lead{number} {self.arguments_rule(tool, builder)} ")" {more} "]"')
        return answers


def _as_keywords(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{key}={_as_literal(value)}" for key, value in arguments.items())


def _as_literal(value: object) -> str:
    """Writes a parameter's value. Inside lists and objects it keeps to JSON, which is what a grammar can enforce."""
    return repr(value) if value is None or isinstance(value, bool) else as_json(value)


def read_list(
    reader: AnswerReader, opened: bool, offered_only: bool = True, read_value: ValueReader | None = None
) -> Reading[bool]:
    """Reads and emits a list of calls. If none comes next, it reads nothing.

    `opened` says that `[` has been read. `read_value` replaces the usual reader of a keyword's value.
    """
    start, before = reader.at, reader.calls
    more = opened or bool((yield from reader.take("[")))
    while more:
        if reader.calls > before or not reader.spec.guided:
            yield from reader.run_of(SPACE)
        name = yield from reader.run_of(NAME)
        if not (name and (name in reader.spec.schemas or not offered_only) and (yield from reader.peek()) == "("):
            break
        reader.at += 1
        if not (yield from _opens_keywords(reader)):
            break
        reader.emit("call", name)
        reader.starved = False
        reader.emit_arguments("{")
        expected = Expected.of({} if reader.spec.guided else reader.spec.schemas.get(name, {}))
        whole = yield from read_members(reader, expected, "}", ")", _keyword, read_value or _literal)
        more, start = whole and bool((yield from reader.take(","))), reader.at
    reader.at = start
    if reader.calls > before:
        yield from reader.take("]")
        yield from reader.run_of(SPACE)
    return reader.calls > before


def _opens_keywords(reader: AnswerReader) -> Reading[bool]:
    start = reader.at
    found = (yield from reader.take(")")) or (yield from _keyword(reader))
    reader.at = start
    return bool(found)


def _keyword(reader: AnswerReader) -> Reading[str | None]:
    yield from reader.run_of(SPACE)
    key = yield from reader.run_of(_KEY)
    return key if key and (yield from reader.take("=")) else None


def unescaped_value(reader: AnswerReader, expected: Expected, before: str, start: int, closing: str) -> Reading[bool]:
    """Reads a keyword's value. A quote ends a string only if the next keyword or the end of the call follows it."""
    if not (quote := (yield from reader.take(*_QUOTES))):
        return (yield from _literal(reader, expected, before, start, closing))
    reader.emit_arguments(before + '"')
    sink = partial(emit_escaped, reader)
    while (closed := (yield from _string(reader, quote, sink))) and not (yield from _ends_value(reader)):
        sink(quote)
    reader.emit_arguments('"' if closed else "")
    return closed


def _ends_value(reader: AnswerReader) -> Reading[bool]:
    start = reader.at
    comma = yield from reader.take(",")
    if (yield from reader.take(")")):
        ends = yield from reader.is_next(",", "]", "<|")  # A marker may follow if the list was left open.
    else:
        ends = bool(comma and (yield from _keyword(reader)))
    reader.at = start
    return ends or reader.starved


def _dict_key(reader: AnswerReader) -> Reading[str | None]:
    pieces = list[str]()
    closed = (quote := (yield from reader.take(*_QUOTES[2:]))) and (yield from _string(reader, quote, pieces.append))
    return "".join(pieces) if closed and (yield from reader.take(":")) else None


def _literal(reader: AnswerReader, expected: Expected, before: str, start: int, closing: str) -> Reading[bool]:
    """Reads one value, and returns whether it was whole. `before` is the JSON for the text from `start` on."""
    opening = yield from reader.take(*_QUOTES, *_BRACKETS)
    if opening in _QUOTES:
        reader.emit_arguments(before + '"')
        closed = yield from _string(reader, opening, partial(emit_escaped, reader))
        reader.emit_arguments('"' if closed else "")
        return closed
    if opening and len(closing) < RequestLimits.max_json_depth:
        reader.emit_arguments(before + opening.translate(_AS_JSON))
        end = _BRACKETS[opening]
        return (yield from read_members(reader, expected, end.translate(_AS_JSON) + closing, end, _dict_key, _literal))
    text = "" if opening else (yield from reader.run_of(_BARE_VALUE)).strip()
    if not text or reader.starved:
        give_up(reader, start, closing)
        return False
    reader.emit_arguments(before + ("null" if text in ("None", "null") else typed(text, expected)))
    return True


def _string(reader: AnswerReader, quote: str, sink: Sink) -> Reading[bool]:
    """Reads the rest of a string, and returns whether it was closed."""
    high = ""  # the first half of a surrogate pair, which models write as JSON does
    while (found := (yield from reader.until((quote, "\\"), sink))) == "\\":
        text = high + (yield from _escape(reader))
        is_half = not high and "\ud800" <= text <= "\udbff"
        high = text if is_half and (yield from reader.peek()) == "\\" else ""
        sink("" if high else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    return bool(found)


def _escape(reader: AnswerReader) -> Reading[str]:
    """Reads what follows a backslash. As in Python, the backslash stays if it begins no known escape."""
    start, letter = reader.at, (yield from reader.peek())
    reader.at += len(letter)
    if letter in _ESCAPES:
        return _ESCAPES[letter]
    digits, wanted = "", _HEX_DIGITS.get(letter, 0)
    while len(digits) < wanted and (digit := (yield from reader.peek())) and digit in string.hexdigits:
        digits, reader.at = digits + digit, reader.at + 1
    if wanted and len(digits) == wanted and int(digits, 16) <= sys.maxunicode:
        return chr(int(digits, 16))
    reader.at = start
    return "\\"


class KeywordRules(ArgumentRules):
    """Writes the rules for keyword arguments. Their values are JSON, which the parser reads as it does Python."""

    def _arguments(self, schema: Schema) -> str:
        if composed := self._composed(self._arguments, schema):
            return composed
        if constants := self._constants(schema):
            return " | ".join(quoted(_as_keywords(value)) for value in constants)
        members, required, others = self._members(schema)
        for name in [name for name in members if not (name and _KEY.fullmatch(name))]:
            self._cannot(f"the property {brief(name)}")
            del members[name]
        parts = [f"{quoted(name + '=')} {self._rule(self._value, inner)}" for name, inner in members.items()]
        if others is not False:
            key = self._add(f"({self._other_key(schema)}) & /[^ ]+/", "KEY")
            other = self._add(f'{key} "=" {self._rule(self._value, others)}')
            parts.append(f"{other} ({_COMMA} {other})*")
        return self._separated(parts, {n for n, name in enumerate(members) if name in required}, _COMMA) or '""'

    def _value(self, schema: Schema) -> str:
        rule = json_of(standalone(self._root, schema), not self._tool.strict)
        return " | ".join([rule, *(quoted(repr(value)) for value in (True, False, None) if _allows(schema, value))])


def _allows(schema: object, value: bool | None) -> bool:
    """Returns whether a schema that does no more than list types is sure to allow the value."""
    if not isinstance(schema, dict):
        return False
    if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
        return any(_allows(branch, value) for branch in schema["anyOf"])
    name = "null" if value is None else "boolean"
    return schema.keys() <= {"type"} and name in shared_types(schema.get("type", name))

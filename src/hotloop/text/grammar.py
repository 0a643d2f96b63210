"""Writes what an answer must look like as a grammar, in llguidance's dialect of Lark."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from hotloop.core.errors import InputError
from hotloop.text.parser import Style
from hotloop.text.schemas import close_objects, loosen
from hotloop.text.tools import END_THINK, THINK, Tool, ToolFormat

MOST_CALLS = 16  # in an answer that is forced to call, which might otherwise never end
PARSER_LIMITS = LLParserLimits(verbose_errors=False)
# With free white space, a model can go on for ever inside the smallest schema.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY = "(?s:.)"


@dataclass(frozen=True)
class Shape:
    """Of an answer's text."""

    kind: Literal["json", "regex", "choice"]
    value: Any
    param: str  # the field that asked for it


@dataclass(frozen=True)
class Constraint:
    style: Style
    shape: Shape | None
    tools: Sequence[Tool]
    must_call: bool
    thought: int | None  # the most characters of reasoning

    def size(self) -> int:
        return len(json.dumps([self.shape and self.shape.value, *(tool.parameters for tool in self.tools)]))

    def grammar(self, tokens: Mapping[str, int]) -> str:
        """`tokens` has the markers that are single tokens."""
        rules, format = dict[str, str](), self.style.format
        if format:
            rules |= self._calls(format, tokens)
        if self.must_call:
            answer = "calls"
        elif self.shape:
            rules["shape"] = _shape(self.shape)
            answer = "shape | calls" if format else "shape"
        else:
            assert format
            answer = self._text_or_calls(format, tokens, rules)
        opening = ""
        if self.style.thinking != "never":
            thought = f"/{_ANY}{{1,{self.thought or ''}}}/?"
            rules["thought" if END_THINK in tokens else "thought[lazy]"] = f"{thought} {_literal(END_THINK, tokens)}"
            opening = r"thought /\n{1,2}/?"
            opening = f"({_literal(THINK, tokens)} {opening})?" if self.style.thinking == "maybe" else opening
        return "\n".join(f"{name}: {rule}" for name, rule in {"start": f"{opening} ({answer})", **rules}.items())

    def _calls(self, format: ToolFormat, tokens: Mapping[str, int]) -> dict[str, str]:
        before, after = format.call
        calls = [
            f"{_literal(before.format(tool.name), tokens)} {_arguments(tool)} {_literal(after, tokens)}"
            for tool in self.tools
        ]
        more = f"({_literal(format.between, tokens)} call){{0,{MOST_CALLS - 1}}}" if self.style.parallel else ""
        return {
            "calls": f"{_literal(format.head, tokens)} listed",
            "listed": f"call {more} {_literal(format.tail, tokens)}",
            "call": " | ".join(calls),
        }

    def _text_or_calls(self, format: ToolFormat, tokens: Mapping[str, int], rules: dict[str, str]) -> str:
        marker = format.markers[0]
        if format.bare:
            return rf"/\s*[^{{\s]{_ANY}*/? | calls"
        text = f"/{_ANY}+/?" + " calls?" * (marker in tokens)
        if not (spelled := [marker] * (marker not in tokens) + list(format.aliases)):
            return text
        rules["lead[lazy]"] = f"/{_ANY}*/ ({' | '.join(map(_quoted, spelled))})"
        return f"{text} | lead {_literal(format.head.removeprefix(marker), tokens)} listed"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _literal(text: str, tokens: Mapping[str, int]) -> str:
    pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
    return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else _quoted(piece) for piece in pieces if piece)


def _shape(shape: Shape) -> str:
    if shape.kind == "json":
        return _json(shape.value, lenient=False)
    if shape.kind == "regex":
        return f"/{regex_to_lark(shape.value, 'dw')}/"
    return "CHOICE\nCHOICE: " + " | ".join(map(_quoted, shape.value))


def _arguments(tool: Tool) -> str:
    """Agents' tools use keywords that no grammar can hold. Unless a tool is strict, those are passed over."""
    return _json(tool.described()["function"]["parameters"] | {"type": "object"}, lenient=not tool.strict)


def _json(schema: dict[str, Any], lenient: bool) -> str:
    schema = json.loads(json.dumps(schema))
    close_objects(schema)
    if lenient:
        loosen(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": lenient}})


def try_out(grammar: str) -> None:
    """For a helper process. llguidance recurses without a limit, so what fits this small stack is safe in an engine."""

    def fault() -> str:
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=PARSER_LIMITS)
        matcher.compute_bitmask()
        return matcher.get_error()

    threading.stack_size(4 << 20)
    with ThreadPoolExecutor(1) as pool:
        if error := pool.submit(fault).result():
            raise InputError(f"this output format cannot be enforced: {summary(error)}")


def summary(error: str) -> str:
    """llguidance quotes the grammar, which the user never saw."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d+ )?\|", line)]
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines))[:300]

"""Writes what an answer must look like as a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark

from hotloop.chat.answer import GrammarBuilder
from hotloop.chat.parser import ParserConfig
from hotloop.chat.tools import Tool
from hotloop.structured_output.lark import json_of, quoted

# A string, or white space next to punctuation. Other white space parts two values, which the grammar must refuse.
_JSON_SPACE = re.compile(
    r'("(?:[^"\\]|\\.?)*+"?)|(?:^|(?<=[\[\]{},:"]))[ \t\r\n]++|(?<![ \t\r\n])[ \t\r\n]++(?=[\]},])', re.DOTALL
)


@dataclass(frozen=True)
class OutputFormat:
    """What the text of an answer must fit: a JSON schema, a regex, a list of choices or a grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str  # the field that asked for it

    def rule(self) -> str:
        if self.kind == "json":
            return json_of(self.value, lenient=False)
        if self.kind == "regex":
            return f"/{regex_to_lark(self.value, 'dw')}/"
        if self.kind == "choice":
            return "CHOICE\nCHOICE: " + " | ".join(map(quoted, self.value))
        from hotloop.structured_output.grammars import grammar_rule

        return grammar_rule(self.value, self.param)


@dataclass(frozen=True)
class Constraint:
    """All that a grammar holds an answer to: its reasoning, its output format and its tool calls."""

    config: ParserConfig
    output_format: OutputFormat | None
    tools: Sequence[Tool]  # those that may be called
    must_call: bool
    max_reasoning_chars: int | None

    def size(self) -> int:
        """Returns the number of characters in its schemas."""
        output = self.output_format and self.output_format.value
        return len(json.dumps([output, *(tool.parameters for tool in self.tools)]))

    def grammar(self, tokens: Mapping[str, int]) -> str:
        """Returns the grammar. `tokens` has the id of each marker that is a single token."""
        builder = GrammarBuilder(self.config, self.tools, self.must_call, self.max_reasoning_chars, tokens)
        if self.output_format and not self.must_call:
            builder.rules["output"] = self.output_format.rule()
        start = self.config.format.grammar(builder)
        return "\n".join(f"{name}: {rule}" for name, rule in {"start": start, **builder.rules}.items())


def shaped_start(continued: str, config: ParserConfig, output_format: OutputFormat) -> str:
    """Returns the part of a continued message that the output format applies to, as the grammar reads it."""
    if config.thinking == "begun":
        return ""
    before, close, after = continued.partition(config.reasoning_format.close)
    text = after.lstrip("\n") if close and before.lstrip().startswith(config.reasoning_format.open) else continued
    # The grammar has JSON on one line. White space between its tokens means nothing, so the client's may stay.
    return _JSON_SPACE.sub(lambda found: found[1] or "", text) if output_format.kind == "json" else text

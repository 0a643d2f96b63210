"""What an answer may hold besides text, given the template and the place where the prompt stops."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from hotloop.chat.reasoning import Reasoning
from hotloop.chat.tools import MESSAGE, NO_ANALYSIS, START, THINK_TAGS, ReasoningFormat, ToolFormat, recognise
from hotloop.structured_output.json_schema import Schema
from hotloop.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class ParserConfig:
    thinking: Literal["never", "maybe", "begun"] = "never"
    format: ToolFormat | None = None  # if there are tools
    names: frozenset[str] = frozenset()
    parallel: bool = True
    shaped: bool = False  # whether a grammar decides its text, which must then be left exactly as it is
    guided: bool = False  # whether it follows any grammar, and so makes no slips to allow for
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of each tool's arguments
    framing: ReasoningFormat = THINK_TAGS
    in_header: bool = False  # whether it starts in a message's header

    def markers(self, tokenizer: Tokenizer) -> dict[str, int]:
        """Those that are single tokens."""
        framed = self.thinking != "never" or self.framing.recurs
        texts = [*(self.format.markers if self.format else ()), *self.framing.markers * framed]
        return {text: token for text in texts if (token := tokenizer.token_id(text)) is not None}

    def reasoning(self, budget: int | None = None) -> Reasoning | None:
        """Returns what the engine needs to tell reasoning from the answer, or None if there will be no such thing."""
        if self.thinking == "never" and not self.framing.recurs:
            return None
        calls_end_it = self.format and self.format.notation != "json" and not self.guided
        marker = self.format.markers[0] if self.format and calls_end_it else ""
        return Reasoning(self.framing, self.thinking == "begun", self.in_header, marker, budget)

    def hidden_markers(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Those that decoding would skip, as special tokens."""
        return frozenset(token for token in self.markers(tokenizer).values() if not tokenizer.decode([token]))


def parser_config_after(prompt: str, template: str, tokenizer: Tokenizer, continued: str | None = None) -> ParserConfig:
    """Without tools. `continued` is the text of a last message that the answer goes on with."""
    framing, ending = recognise(template).framing, prompt.rstrip()
    if framing.headed:
        in_header = prompt.rfind(START) > prompt.rfind(MESSAGE)
        thinks = in_header and not prompt.endswith(NO_ANALYSIS)
        return ParserConfig("maybe" if thinks else "never", framing=framing, in_header=in_header)
    if framing.close not in template and tokenizer.token_id(framing.close) is None:
        return ParserConfig(framing=framing)
    begun = ending[-len(framing.open) :] if continued is None else continued
    if begun.rfind(framing.open) > begun.rfind(framing.close):
        return ParserConfig("begun", framing=framing)
    return ParserConfig(
        "maybe" if continued is None and not ending.endswith(framing.close) else "never", framing=framing
    )

"""Defines what every tool format does, with the behaviour that most of them share."""

import json
from functools import partial
from typing import Any

from hotloop.chat.answer import AnswerReader, AnswerSpec, GrammarBuilder, Thinking
from hotloop.chat.histories import Content, Messages, Preambles
from hotloop.chat.reader import NEWLINES, SPACE, Reading
from hotloop.chat.reasoning import THINK_TAGS, ReasoningFormat
from hotloop.chat.tools import Tool
from hotloop.structured_output.lark import ANY, json_of, quoted

MAX_CALLS = 16  # in an answer that is forced to call, which might otherwise never end


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def more_calls(rule: str, builder: GrammarBuilder) -> str:
    """Returns the rule for the calls that may follow an answer's first, given the rule for one of them."""
    return f"({rule}){{0,{MAX_CALLS - 1}}}" if builder.spec.parallel else ""


class ToolFormat:
    """How one family of models writes tool calls. It detects its templates, fits histories, parses and writes grammars.

    Calls are written as `head`, then each call with `between` them, then `tail`. A format keeps no state.
    """

    name: str
    signature: tuple[str, ...]  # texts that all of its templates hold
    markers: tuple[str, ...]  # those that may be single tokens; the first announces calls
    head = between = tail = ""
    call = '{{"name": "{}", "arguments": ', "}"  # what stands before and after the arguments
    aliases: tuple[str, ...] = ()  # what models also announce calls with
    system_markers: tuple[str, ...] = ()  # control tokens that a client may put in a system message
    preamble: tuple[str, ...] = ()  # the arguments of `Preambles`, if templates drop or move the text before calls
    turn_end: str | None = None  # If an earlier answer is only its text and then this, a filler can be taken out again.
    needs_token = False  # whether only models that have the first marker as a token write it, whatever their template
    calls_end_reasoning = False  # whether its models call a tool without closing their reasoning first
    sets_effort = False  # whether `variables` sets the effort, so that the template's own switches are not looked for
    before_reasoning = ""  # white space that its models write before they open their reasoning
    reasoning_format = THINK_TAGS  # Unless a format has its own, the template's markers replace these.

    @property
    def may_be_unannounced(self) -> bool:
        """Whether an answer may open with a call that no marker announces."""
        return not self.head

    def detect(self, template: str) -> bool:
        """Returns whether a chat template's source asks for this format."""
        return all(text in template for text in self.signature)

    # Prompts

    def variables(self, given: dict[str, Any], effort: str | None) -> dict[str, Any]:
        """Returns the template's variables for a request with this reasoning effort."""
        return given

    def writes_history(self, template: str) -> bool:
        """Returns whether hotloop writes the earlier calls, because the template leaves them out or gets them wrong."""
        return "tool_calls" not in template

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        """Returns the messages with their calls and results as the template expects them. It may change the dicts."""
        preambles.take_from(messages)
        return messages

    def fit_tools(self, content: Content, template: str) -> Content:
        """Returns the content with its tools in the form and the place that the template expects."""
        return content

    def finish_prompt(self, prompt: str, variables: dict[str, Any]) -> str:
        """Returns the template's output with whatever the template itself cannot add."""
        return prompt

    def write(self, calls: list[tuple[str, object]]) -> str:
        """Returns these calls, each a name and its arguments, as the model would write them."""
        before, after = self.call
        written = (before.format(name) + self.write_arguments(arguments) + after for name, arguments in calls)
        return self.head + self.between.join(written) + self.tail

    def write_arguments(self, arguments: Any) -> str:
        return as_json(arguments)

    # Parsing

    def state_after(self, prompt: str, continued: str | None, format: ReasoningFormat) -> tuple[Thinking, bool]:
        """Returns whether the answer to a prompt reasons, and whether it starts in a message's header."""
        ending = prompt.rstrip()
        begun = ending[-len(format.open) :] if continued is None else continued
        if begun.rfind(format.open) > begun.rfind(format.close):
            return "begun", False
        return "maybe" if continued is None and not ending.endswith(format.close) else "never", False

    def has_call(self, text: str) -> bool:
        """Returns whether a call begins somewhere in the text of an answer."""
        is_unannounced = not self.head and text.lstrip().startswith("{")
        return is_unannounced or any(marker in text for marker in self.markers[:1] + self.aliases)

    def markers_in_reasoning(self, spec: AnswerSpec) -> tuple[str, ...]:
        """Returns the markers of a call that also end reasoning, for models that call without closing theirs."""
        markers = self.markers[0], *(alias for alias in self.aliases if alias in self.markers)
        return markers if self.calls_end_reasoning and spec.schemas and not spec.guided else ()

    def parse(self, reader: AnswerReader) -> Reading[None]:
        """Reads a whole answer. It is written like a parser of finished texts, and yields where the text runs out."""
        spec, format = reader.spec, reader.spec.reasoning_format
        strays = format.markers if format.recurs and not spec.structured else ()
        may_think = spec.thinking == "maybe" or strays
        if spec.thinking == "begun" or (may_think and (yield from reader.take(format.open))):
            yield from self._read_reasoning(reader)
            if reader.calls:  # A call has ended the reasoning, so its closing marker may yet come.
                strays = strays or (format.close,)
        is_wrapped = format.response and spec.thinking != "never" and not spec.structured
        if is_wrapped and (yield from reader.take(format.response[0])):
            yield from reader.run_of(SPACE)
            strays = format.response[1:]
        if spec.schemas and self.may_be_unannounced:
            yield from self.read_calls(reader, "")
        markers = self.markers[:1] + (() if spec.structured else self.aliases) if spec.schemas else ()
        if spec.structured and markers and not (yield from reader.is_next(markers[0])):
            markers = ()
        while found := (yield from reader.until(markers + strays, partial(reader.emit, "text"), trim=True)):
            if (marker := found.lstrip()) in format.response:
                yield from reader.run_of(SPACE)
                reader.gap = "\n\n"
            elif marker in strays:
                reader.emit("text", found.removesuffix(marker))
                if marker != format.close and (yield from reader.take(format.open.removeprefix(marker))):
                    yield from self._read_reasoning(reader)
            elif not (yield from self.read_calls(reader, marker)):
                reader.emit("text", found)

    def _read_reasoning(self, reader: AnswerReader) -> Reading[None]:
        close = reader.spec.reasoning_format.close
        ends = close, *self.markers_in_reasoning(reader.spec)
        yield from reader.run_of(SPACE)
        while found := (yield from reader.until(ends, partial(reader.emit, "reasoning"), trim=True)):
            if (marker := found.lstrip()) == close or (yield from self.read_calls(reader, marker, offered_only=True)):
                break
            reader.emit("reasoning", found)
        yield from reader.run_of(NEWLINES if reader.spec.structured else SPACE)

    def read_calls(self, reader: AnswerReader, marker: str, offered_only: bool = False) -> Reading[bool]:
        """Reads and emits the calls that follow `marker`. If there are none, it reads nothing and returns False."""
        raise NotImplementedError

    # Grammars

    def grammar(self, builder: GrammarBuilder) -> str:
        """Adds the rules of a whole answer, and returns the one that it starts with."""
        answers = ["output"] if "output" in builder.rules else []
        if builder.tools:
            self.add_calls(builder)
            answers += ["calls"] if answers or builder.must_call else self.text_or_calls(builder)
        return builder.reasoning(r"/\n{1,2}/?", self.before_reasoning) + f" ({' | '.join(answers)})"

    def add_calls(self, builder: GrammarBuilder) -> None:
        """Adds the rules for one `call`, for all `calls`, and for those that are `listed` after the head."""
        builder.rules["call"] = " | ".join(
            f"{self.name_rule(tool, builder)} {self.arguments_rule(tool, builder)} {builder.literal(self.call[1])}"
            for tool in builder.tools
        )
        builder.rules["listed"] = self.listed_rule(builder)
        builder.rules["calls"] = f"{builder.literal(self.head)} listed"

    def listed_rule(self, builder: GrammarBuilder) -> str:
        """Returns the rule for all that follows the head."""
        return f"call {more_calls(f'{builder.literal(self.between)} call', builder)} {builder.literal(self.tail)}"

    def name_rule(self, tool: Tool, builder: GrammarBuilder) -> str:
        """Returns the rule for what stands before a tool's arguments."""
        return builder.literal(self.call[0].format(tool.name))

    def arguments_rule(self, tool: Tool, builder: GrammarBuilder) -> str:
        """Returns the rule for a tool's arguments, which ignores unenforceable keywords unless the tool is strict."""
        return json_of(tool.grammar_schema, lenient=not tool.strict)

    def text_or_calls(self, builder: GrammarBuilder) -> list[str]:
        """Returns the alternatives for free text, in which any call that the model begins is enforced."""
        if self.markers[0] in builder.tokens:
            answers, spelled_out = [f"/{ANY}+/? calls?"], self.aliases
        else:
            answers, spelled_out = [f"/{ANY}+/?"], (self.markers[0], *self.aliases)
        for number, marker in enumerate(spelled_out):
            builder.rules[f"lead{number}[lazy]"] = f"/{ANY}*/ {quoted(marker)}"
            rest = self.head.partition(marker if marker in self.head else self.markers[0])[2]
            answers.append(f"lead{number} {builder.literal(rest)} listed")
        return answers

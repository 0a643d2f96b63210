"""The harmony format of gpt-oss, in which reasoning, text and calls are all messages with headers."""

from typing import Any

from hotloop.chat.answer import NAME, AnswerReader, GrammarBuilder, Kind
from hotloop.chat.formats.headed import NEXT_MESSAGE, HeadedFormat
from hotloop.chat.formats.tool_schemas import in_notation, kept
from hotloop.chat.headers import CHANNEL, CONSTRAIN, END, MESSAGE, START, MessageHeader
from hotloop.chat.histories import Content, Messages, Preambles, with_results, with_thinking
from hotloop.chat.reader import SPACE, Reading
from hotloop.chat.reasoning import CHANNELS
from hotloop.core.errors import InputError, brief
from hotloop.structured_output.lark import ANY, quoted
from hotloop.structured_output.schema import Schema

_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}
_EFFORTS |= dict.fromkeys(["high", "xhigh", "max"], "high")


class Harmony(HeadedFormat):
    """A call is `<|channel|>commentary to=functions.name<|message|>{...}`, or has its `to=` before the channel."""

    name = "harmony"
    signature = CHANNEL, MESSAGE
    markers = CHANNELS.markers
    head, between = " to=functions.", f"{END}{NEXT_MESSAGE} to=functions."
    call = f"{{}}{CHANNEL}commentary json{MESSAGE}", ""
    preamble = START, f"{NEXT_MESSAGE}{CHANNEL}commentary{MESSAGE}{{}}{END}"
    reasoning_format, sets_effort = CHANNELS, True

    def variables(self, given: dict[str, Any], effort: str | None) -> dict[str, Any]:
        """Maps the effort to one of the three that the model knows."""
        effort = given.get("reasoning_effort") or effort or "medium"
        if not isinstance(effort, str) or effort not in _EFFORTS:
            problem = f"the reasoning effort must be one of {', '.join(_EFFORTS)}, not {brief(effort)}"
            raise InputError(problem, "reasoning_effort")
        return given | {"reasoning_effort": _EFFORTS["none" if given.get("enable_thinking") is False else effort]}

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        """Puts each call just before its result, since the template pairs them by position."""
        fitted = []
        for message, results in with_results(with_thinking(messages)):
            if not results:
                fitted.append(message)
            for index, (call, own) in enumerate(zip(message.get("tool_calls", ()), results, strict=True)):
                fitted += [({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}, *own]
        return super().fit_history(fitted, template, preambles)

    def fit_tools(self, content: Content, template: str) -> Content:
        return content._replace(tools=[in_notation(tool, _as_typescript) for tool in content.tools])

    def open_message(self, reader: AnswerReader, header: MessageHeader) -> Reading[Kind]:
        name, schemas = header.recipient.removeprefix("functions."), reader.spec.schemas
        is_tool = schemas and name and (name != header.recipient or name in schemas)
        if is_tool and NAME.fullmatch(name) and (yield from reader.is_next("{")):
            reader.emit("call", name)
            yield from reader.json_value(reader.emit_arguments)
            yield from reader.run_of(SPACE)
            return "text"
        kind: Kind = "reasoning" if header.channel == "analysis" else "text"
        reader.gap = "\n\n" if header.whole else reader.gap
        reader.emit(kind, header.recipient and f"to={header.recipient} ")
        return kind

    def grammar(self, builder: GrammarBuilder) -> str:
        """Allows one call at most, since the token that ends a call also ends the answer."""
        channel, message, next_message = map(builder.literal, (CHANNEL, MESSAGE, NEXT_MESSAGE))
        builder.rules["body"] = f'(" json" | " "? {builder.literal(CONSTRAIN)} "json")? {message}'
        builder.rules["channel"] = f'{channel} ("commentary" | "analysis")'
        ended, calls = builder.text_until("ended", END), []
        for tool in builder.tools:
            recipient = quoted(f" to=functions.{tool.name}")
            calls.append(f"({recipient} channel | channel {recipient}) body {self.arguments_rule(tool, builder)}")
        is_free = not (builder.must_call or "output" in builder.rules)
        answers = [] if builder.must_call else [f"/{ANY}+/?" if is_free else "output"]
        if builder.spec.in_header:
            answers = [f'{channel} "final" body {answer}' for answer in answers]
            preamble = f'({channel} "commentary" {message} {ended} {next_message})?' if is_free else ""
            return f"{builder.reasoning(next_message)} {preamble} ({' | '.join(answers + calls)})"
        ending = ended if is_free else builder.literal(END)
        return " | ".join(answers + [f"{ending} {next_message} {call}" for call in calls])


def _as_typescript(schema: Schema, depth: int) -> Schema:
    """Returns what the template shows of a schema, when it writes that as a TypeScript type."""
    shown, type = kept(schema, type=(str, list)), schema.get("type")
    if type == "object" or not depth:
        shown |= kept(schema, properties=dict, required=list)
    elif type == "string" and all(isinstance(value, str) for value in kept(schema, enum=list).get("enum", ())):
        shown |= kept(schema, enum=list)
    elif type == "array" and isinstance(items := schema.get("items"), dict):
        is_plain = items.get("type") in ("string", "number", "integer", "boolean") and "enum" not in items
        shown |= {"items": items} if is_plain else {}
    if depth == 1:  # The template fails on an enum's default unless that is a string.
        shown |= kept(schema, description=str, default=str if "enum" in shown else object)
    return shown

"""The format of Muse Glimmer, whose messages are addressed to the model itself, to the user or to a tool."""

import re
from functools import partial

from hotloop.chat.answer import NAME, AnswerReader, GrammarBuilder, Kind
from hotloop.chat.formats.headed import NEXT_MESSAGE, HeadedFormat
from hotloop.chat.formats.tags import TagFormat
from hotloop.chat.headers import MESSAGE, START, MessageHeader
from hotloop.chat.histories import Messages, Preambles, with_results
from hotloop.chat.reader import SPACE, Reading
from hotloop.chat.reasoning import TO_SELF
from hotloop.structured_output.lark import ANY

_CALLS, _END_CALLS, _INVOKE = "<atem:function_calls>", "</atem:function_calls>", '<atem:invoke name="'
_TO = "to="


class MuseGlimmer(HeadedFormat, TagFormat):
    """A call is ` to=name<|message|>` and a block of tags, such as `<atem:parameter name="key">value</atem:parameter>`.

    The same tags in a message to the user, or in reasoning, are only text.
    """

    name = "Muse Glimmer"
    signature = _CALLS, TO_SELF.close
    markers, reasoning_format, calls_end_reasoning = TO_SELF.markers, TO_SELF, False
    before_key, after_key, after_value, separator = '<atem:parameter name="', ('">',), "</atem:parameter>", "\n"
    key = re.compile(r'[^"<>\n]*')
    after_name, after_arguments, end_of_call = '">', "</atem:invoke>", _END_CALLS
    between = TO_SELF.close + NEXT_MESSAGE
    call = f' {_TO}{{0}}{MESSAGE}{_CALLS}\n{_INVOKE}{{0}}">\n', f"{after_arguments}\n{_END_CALLS}"
    preamble = START, f"{NEXT_MESSAGE} {_TO}user{MESSAGE}{{}}{TO_SELF.close}"

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        """Names the tool in each result, which the template could otherwise find only by an id that is unique."""
        for message, results in with_results(messages):
            for call, own in zip(message.get("tool_calls", ()), results, strict=True):
                for result in own:
                    result.setdefault("name", call["function"]["name"])
        return super().fit_history(messages, template, preambles)

    def has_call(self, text: str) -> bool:
        return False  # A message that is continued is addressed to the user.

    def open_message(self, reader: AnswerReader, header: MessageHeader) -> Reading[Kind]:
        schemas, is_usual = reader.spec.schemas, header.recipient in ("", "user", TO_SELF.recipient)
        if schemas and (header.recipient in schemas or not is_usual) and (yield from self.read_calls(reader, "")):
            return "text"
        kind: Kind = "reasoning" if TO_SELF.is_reasoning(header) else "text"
        reader.gap = "\n\n" if header.whole else reader.gap
        reader.emit(kind, "" if is_usual else f"{_TO}{header.recipient} ")
        return kind

    def read_body(self, reader: AnswerReader, kind: Kind, markers: tuple[str, ...]) -> Reading[str]:
        """Also ends reasoning at `to=name<|message|>`, since the model may write that without ending its message."""
        slips = (_TO,) if kind == "reasoning" and not reader.spec.guided else ()
        while (found := (yield from reader.until(markers + slips, partial(reader.emit, kind)))) == _TO:
            found += yield from reader.run_of(NAME)
            if (yield from reader.peek()) == MESSAGE[0] and (yield from reader.is_next(MESSAGE)):
                break
            reader.emit(kind, found)
        return found

    def read_calls(self, reader: AnswerReader, marker: str, offered_only: bool = False) -> Reading[bool]:
        start, before = reader.at, reader.calls
        while (yield from reader.take(_CALLS)) and (yield from self.read_call(reader, _INVOKE, offered_only)):
            while (yield from self.read_call(reader, _INVOKE, offered_only)):
                pass
            yield from reader.take(_END_CALLS)
            yield from reader.run_of(SPACE)
            start = reader.at
        reader.at = start
        return reader.calls > before

    def read_name(self, reader: AnswerReader) -> Reading[str]:
        """Also reads `name.name`, since the template shows a tool without a namespace as the recipient `name.*`."""
        name, schemas = (yield from reader.run_of(NAME)), reader.spec.schemas
        namespace, _, rest = name.partition(".")
        return rest if name not in schemas and namespace == rest and rest in schemas else name

    def grammar(self, builder: GrammarBuilder) -> str:
        """Allows reasoning, and then calls, or a message to the user. Calls may follow that too if its text is free."""
        literal, answers = builder.literal, list[str]()
        to_user = f'" {_TO}user"? {literal(MESSAGE)}' if builder.spec.in_header else ""
        is_free = not (builder.must_call or "output" in builder.rules)
        if not builder.must_call:
            answers.append(f"{to_user} {f'/{ANY}+/?' if is_free else 'output'}")
        if builder.tools:
            self.add_calls(builder)
            if is_free:
                answers.append(f"{to_user} {builder.text_until('ended', TO_SELF.close)} {literal(NEXT_MESSAGE)} calls")
            answers.append("calls" if builder.spec.in_header else f"{literal(self.between)} calls")
        return f"{builder.reasoning(literal(NEXT_MESSAGE))} ({' | '.join(answers)})"

"""The tool format of Kimi K2."""

import re
from itertools import count

from hotloop.chat.answer import NAME, AnswerReader, GrammarBuilder
from hotloop.chat.formats.sections import SectionFormat
from hotloop.chat.histories import Messages, Preambles, with_results
from hotloop.chat.reader import Reading
from hotloop.chat.tools import Tool

_BEGIN_SECTION, _END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_BEGIN_CALL, _ARGUMENTS, _END_CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_PREFIX = "functions."


class KimiK2(SectionFormat):
    """A call is `<|tool_call_begin|>functions.name:0<|tool_call_argument_begin|>{...}<|tool_call_end|>`."""

    name = "Kimi K2"
    signature = _BEGIN_SECTION, _BEGIN_CALL
    markers, aliases = (_BEGIN_SECTION, _BEGIN_CALL, _ARGUMENTS, _END_CALL, _END_SECTION), (_BEGIN_CALL,)
    calls_end_reasoning = True
    head, between, tail = _BEGIN_SECTION + _BEGIN_CALL, _BEGIN_CALL, _END_SECTION
    call = f"{_PREFIX}{{}}{_ARGUMENTS}", _END_CALL

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        """Gives calls and results the ids that the model writes, since an id is the only place for a tool's name."""
        numbers, restarts = count(), "loop.index0" in template  # The first template counts each message's calls anew.
        for message, results in with_results(messages):
            calls, numbers = [], count() if restarts else numbers
            for call, own in zip(message.get("tool_calls", ()), results, strict=True):
                calls.append(call | {"id": f"{_PREFIX}{call['function']['name']}:{next(numbers)}"})
                for result in own:
                    result["tool_call_id"] = calls[-1]["id"]
            message |= {"tool_calls": calls} if calls else {}
        return super().fit_history(messages, template, preambles)

    def write(self, calls: list[tuple[str, object]]) -> str:
        return super().write([(f"{name}:{number}", arguments) for number, (name, arguments) in enumerate(calls)])

    def read_name(self, reader: AnswerReader) -> Reading[str]:
        id = yield from reader.run_of(NAME)
        return re.sub(r":\d+$", "", id.removeprefix(_PREFIX)) if (yield from reader.take(_ARGUMENTS)) else ""

    def name_rule(self, tool: Tool, builder: GrammarBuilder) -> str:
        return f"{builder.literal(f'{_PREFIX}{tool.name}:')} /[0-9]{{1,5}}/ {builder.literal(_ARGUMENTS)}"

"""The two tool formats of Mistral's models."""

import hashlib

from hotloop.chat.answer import NAME, AnswerReader
from hotloop.chat.formats.json_calls import JsonFormat
from hotloop.chat.histories import Messages, Preambles
from hotloop.chat.reader import SPACE, Reading
from hotloop.chat.reasoning import THINK_BRACKETS


class Mistral(JsonFormat):
    """Calls are `[TOOL_CALLS][{"name": ..., "arguments": ...}]`."""

    name = "Mistral"
    signature: tuple[str, ...] = "tools", "[TOOL_CALLS]"
    markers: tuple[str, ...] = ("[TOOL_CALLS]",)
    preamble = ("[TOOL_CALLS]",)
    system_markers = THINK_BRACKETS.markers  # The reasoning models' own system prompts show them.
    turn_end = "</s>"
    head, between, tail = "[TOOL_CALLS][", ", ", "]"

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        """Shortens the ids of calls, since the templates insist on nine letters or digits.

        It also puts reasoning before the text, for the templates that have a place for it only in there.
        """
        writes_reasoning = THINK_BRACKETS.open in template and "reasoning_content" not in template
        for message in messages:
            if writes_reasoning and message["role"] == "assistant" and (thought := message.get("reasoning_content")):
                message["content"] = THINK_BRACKETS.open + thought + THINK_BRACKETS.close + message["content"]
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [call | {"id": _short_id(call.get("id", ""))} for call in calls]
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
        return super().fit_history(messages, template, preambles)


class MistralArgs(Mistral):
    """Calls are `[TOOL_CALLS]name[ARGS]{...}`, as the later models write them."""

    signature = "tools", "[TOOL_CALLS]", "[ARGS]"
    markers = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
    head, between, tail = "[TOOL_CALLS]", "[TOOL_CALLS]", ""
    call = "{}[ARGS]", ""
    calls_end_reasoning = True

    def read_call(self, reader: AnswerReader, announced: bool) -> Reading[bool]:
        if (yield from super().read_call(reader, announced)):
            return True
        yield from reader.run_of(SPACE)
        name = yield from reader.run_of(NAME)
        if name and (yield from reader.take("[CALL_ID]")):
            yield from reader.run_of(NAME)
        is_allowed = name and (announced or name in reader.spec.schemas)
        if not (is_allowed and (yield from reader.take("[ARGS]")) and (yield from reader.is_next("{"))):
            return False
        reader.emit("call", name)
        yield from reader.json_value(reader.emit_arguments)
        return True


def _short_id(given: str) -> str:
    fits = len(given) == 9 and given.isalnum()
    return given if fits else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

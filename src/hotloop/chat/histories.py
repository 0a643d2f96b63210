"""Puts earlier calls and their results into the form that each family's template expects."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from hotloop.chat.tools import GEMMA, HARMONY, LLAMA, MISTRAL, MISTRAL_ARGS, ToolFormat

Messages: TypeAlias = list[dict[str, Any]]


def fit_history(messages: Messages, format: ToolFormat, template: str) -> tuple[Messages, "Preambles"]:
    """The preambles are to be restored in the prompt."""
    if format is LLAMA:
        messages = list(_with_one_call_each(messages))
    elif format in (MISTRAL, MISTRAL_ARGS):
        messages = [_with_short_ids(message) for message in messages]
    elif format is HARMONY:
        messages = list(_as_harmony(messages))
    elif format is GEMMA and "tool_responses" in template:
        messages = list(_with_results_inside(messages))
    preambles = Preambles(format.preamble, messages)
    return _with_answers_inside(messages) if format is GEMMA else messages, preambles


def _with_one_call_each(messages: Messages) -> Iterator[dict[str, Any]]:
    for message in messages:
        calls = message.get("tool_calls", ())
        yield message | {"tool_calls": calls[:1]} if calls else message
        yield from (message | {"content": "", "tool_calls": [call]} for call in calls[1:])


def with_named_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Only JSON can spell arguments that are no object, such as those of a call that was cut short."""
    calls = [
        call
        if isinstance(given := call["function"]["arguments"], dict)
        else _with_function(call, arguments={"arguments": given})
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_function(call: dict[str, Any], **changes: object) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}


def _exchanges(messages: Messages) -> Iterator[tuple[dict[str, Any], list[Messages]]]:
    """Each message, with the results of each of its calls. They are matched by id, or else by their order."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        places = {id: place for place, id in enumerate(ids)} if len(set(ids)) == len(ids) else {}
        results, first = [list[dict[str, Any]]() for _ in ids], index
        while ids and index < len(messages) and messages[index]["role"] == "tool":
            place = places.get(messages[index].get("tool_call_id"), min(index - first, len(ids) - 1))
            results[place].append(messages[index])
            index += 1
        yield message, results


def _as_harmony(messages: Messages) -> Iterator[dict[str, Any]]:
    """Its template writes one call of a message, and takes a result to be from the call just before it."""
    for message, results in _exchanges(messages):
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        if not results:
            yield message
        for index, (call, own) in enumerate(zip(message.get("tool_calls", ()), results, strict=True)):
            yield ({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}
            yield from own


def _with_results_inside(messages: Messages) -> Iterator[dict[str, Any]]:
    """Gemma's turn goes on after its calls. Its first templates know no other way to get their results."""
    for message, results in _exchanges(messages):
        pairs = zip(message.get("tool_calls", ()), results, strict=True)
        given = [{"name": call["function"]["name"], "response": r["content"]} for call, own in pairs for r in own]
        yield message | {"tool_responses": given} if given else message


def _with_answers_inside(messages: Messages) -> Messages:
    """What Gemma says once it has its results is part of the same turn."""
    fitted: Messages = []
    for message in messages:
        is_answer = message["role"] == "assistant" and "tool_calls" not in message
        if is_answer and fitted and "tool_responses" in fitted[-1] and not fitted[-1]["content"]:
            fitted[-1]["content"] = message["content"]
        else:
            fitted.append(message)
    return fitted


class Preambles:
    """Keeps the text before calls from a template that would misplace it, and puts it back where the model had it."""

    def __init__(self, form: tuple[str, str] | None = None, messages: Iterable[dict[str, Any]] = ()) -> None:
        self._form, self._mark, self._texts = form, secrets.token_hex(16), list[str]()
        for message in messages:
            if self._form and message["content"] and (calls := message.get("tool_calls")):
                name = f"{self._mark}{len(self._texts)}_{calls[0]['function']['name']}"
                self._texts.append(message["content"])
                message.update(content="", tool_calls=[_with_function(calls[0], name=name), *calls[1:]])

    def restored(self, prompt: str) -> str:
        if not (self._form and self._texts):
            return prompt
        (marker, form), pieces = self._form, re.split(rf"{self._mark}(\d+)_", prompt)
        for index in range(1, len(pieces), 2):
            number, pieces[index] = int(pieces[index]), ""
            if text := self._texts[number]:  # The name's first mention is the call, and any other is its result.
                before, found, after = pieces[index - 1].rpartition(marker)
                pieces[index - 1], self._texts[number] = before + form.format(text) + found + after, ""
        return "".join(pieces)


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Mistral's templates insist on nine letters or digits."""

    def short(given: str) -> str:
        fits = len(given) == 9 and given.isalnum()
        return given if fits else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    if "tool_calls" in message:
        message["tool_calls"] = [call | {"id": short(call.get("id", ""))} for call in message["tool_calls"]]
    if message["role"] == "tool":
        message["tool_call_id"] = short(message.get("tool_call_id", ""))
    return message

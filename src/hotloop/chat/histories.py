"""Helps a tool format to put earlier calls and their results into the form that its templates expect."""

import re
import secrets
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

Messages: TypeAlias = list[dict[str, Any]]


class Content(NamedTuple):
    """The messages, tools and variables that a client gives to a template."""

    messages: Messages
    tools: Messages
    variables: dict[str, Any]


def with_function(call: dict[str, Any], **changes: object) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}


def with_results(messages: Messages) -> Iterator[tuple[dict[str, Any], list[Messages]]]:
    """Yields each message with the results of each of its calls, matched by id or else by their order."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        places = {id: place for place, id in enumerate(ids)} if len(set(ids)) == len(ids) else {}
        results, first = [list[dict[str, Any]]() for _ in ids], index
        while ids and index < len(messages) and messages[index]["role"] == "tool":
            place = places.get(str(messages[index].get("tool_call_id")), min(index - first, len(ids) - 1))
            results[place].append(messages[index])
            index += 1
        yield message, results


def with_thinking(messages: Messages) -> Messages:
    """Also gives each message's reasoning the name `thinking`, which is where some templates look for it."""
    return [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]


def in_call_order(messages: Messages) -> Messages:
    """Returns the messages with results in the order of their calls, since few templates write the ids."""
    return [own for message, results in with_results(messages) for own in chain([message], *results)]


class Preambles:
    """Keeps the text before calls from a template that would misplace it, and puts it back where the model had it."""

    def __init__(self, marker: str = "", form: str = "{}") -> None:
        """The text belongs in front of `marker`, written in `form`. Without a marker, it is left to the template."""
        self._marker, self._form = marker, form
        self._nonce, self._texts = secrets.token_hex(16), list[str]()
        self._turn_end: str | None = None

    def filler(self, turn_end: str) -> dict[str, Any]:
        """Returns an answer that only satisfies a template. It is taken out of the prompt again, with `turn_end`."""
        self._turn_end = turn_end
        return {"role": "assistant", "content": f"{self._nonce}_"}

    def take_from(self, messages: Messages) -> None:
        """Takes the text out of each message with calls, and tags the name of its first call."""
        for message in messages:
            if self._marker and message["content"] and (calls := message.get("tool_calls")):
                name = f"{self._nonce}{len(self._texts)}_{calls[0]['function']['name']}"
                self._texts.append(message["content"])
                message.update(content="", tool_calls=[with_function(calls[0], name=name), *calls[1:]])

    def restored(self, prompt: str) -> str:
        """Returns the prompt with the texts in their places, and without the tags and the fillers."""
        if self._turn_end is not None:
            prompt = re.sub(f"{self._nonce}_(?: ?{re.escape(self._turn_end)})?", "", prompt)
        pieces = re.split(rf"{self._nonce}(\d+)_", prompt) if self._texts else [prompt]
        for index in range(1, len(pieces), 2):
            number, pieces[index] = int(pieces[index]), ""
            if text := self._texts[number]:  # The name's first mention is the call, and any other is its result.
                before, found, after = pieces[index - 1].rpartition(self._marker)
                pieces[index - 1], self._texts[number] = before + self._form.format(text) + found + after, ""
        return "".join(pieces)

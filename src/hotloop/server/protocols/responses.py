"""OpenAI's Responses API, at `/v1/responses`. Nothing is stored, so each request holds the whole conversation."""

from collections.abc import Sequence
from itertools import count
from typing import Any, Literal

import msgspec
from msgspec import Struct

from hotloop.chat.tools import Tool
from hotloop.core import checks
from hotloop.core.errors import HotloopError, InputError, brief
from hotloop.frontend.output_parser import Part, PartDelta
from hotloop.frontend.request import GenerateRequest, ToolChoice
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.body import MAX_TOOLS
from hotloop.server.protocols.conversations import (
    ConversationBody,
    allowed_among,
    past_call,
    readable_arguments,
    require_text,
)
from hotloop.server.protocols.errors import Json, error_body
from hotloop.server.protocols.toolbox import OfferedTool, Toolbox


class ItemPart(Struct):
    """One part of an item's content."""

    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"] = "input_text"
    text: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        require_text(self.text, self.refusal)


class Item(Struct):
    """One entry of `input`: a message, reasoning, a tool call or a tool's output."""

    type: str | None = None
    role: str | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None  # A call of a custom tool has this in place of arguments.
    output: str | list[ItemPart] | None = None
    tools: list[OfferedTool] | None = None  # A search found these, or the client adds them at this point.


class ChosenTool(Struct, omit_defaults=True):
    """A `tool_choice` that names a tool, a namespace or a subset."""

    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ChosenTool] | None" = None  # Only the type `allowed_tools` has these.

    def names(self, toolbox: Toolbox) -> list[str]:
        """Returns the names by which the model knows the chosen tools."""
        if self.type == "namespace" and self.name:
            return toolbox.names_in(self.name)
        if self.type in ("function", "custom") and self.name:
            return [toolbox.chosen(self.name, self.namespace)]
        raise InputError(f"tool_choice must name a function or a custom tool, not {brief(self.type)}", "tool_choice")


class ResponsesBody(ConversationBody, kw_only=True):
    """The body of `/v1/responses`."""

    input: str | list[Item]
    max_output_tokens: int | None = None
    tools: list[OfferedTool] = []
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    metadata: dict[str, Any] = {}
    include: list[str] = []

    @classmethod
    def refused(cls) -> dict[str, tuple[object, ...]]:
        return super().refused() | {"prompt": ()}  # Here it names a template that OpenAI stores.

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def toolbox(self) -> Toolbox:
        return Toolbox([*self.tools, *(tool for item in self.items for tool in item.tools or ())])


def _text(content: str | list[ItemPart] | None) -> str:
    return "\n".join(p.text or p.refusal or "" for p in content) if isinstance(content, list) else content or ""


def _messages(items: list[Item], toolbox: Toolbox) -> list[Json]:
    """Returns the items of `input` as messages in OpenAI's chat form."""
    messages: list[Json] = []

    def assistant(fresh: bool = False) -> Json:
        """Returns the assistant's open message. Reasoning, text and calls are separate items, but one message."""
        if fresh or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    def add_call(id: str | None, name: str, arguments: object) -> None:
        assistant().setdefault("tool_calls", []).append(past_call(id, name, arguments))

    for item in items:
        match item.type or "message":
            case "message" if item.role == "assistant":
                assistant(fresh=bool(messages) and "content" in messages[-1])["content"] = _text(item.content)
            case "message" if item.role and item.content is not None:
                messages.append({"role": item.role, "content": _text(item.content)})
            case "reasoning":
                if text := _text(item.content or item.summary):
                    assistant(fresh=True)["reasoning"] = text
            case "function_call" if item.name:
                add_call(item.call_id, toolbox.name_of(item.name, item.namespace), item.arguments)
            case "custom_tool_call" if item.name:
                add_call(item.call_id, toolbox.name_of(item.name, item.namespace), {"input": item.input or ""})
            case "tool_search_call":
                add_call(item.call_id, "tool_search", item.arguments)
            case "function_call_output" | "custom_tool_call_output":
                if item.output is None:
                    raise InputError(f"in input, a {item.type} needs an output", "input")
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            case "tool_search_output":
                found = ", ".join(toolbox.names_of(item.tools or ())) or "none"
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": f"Tools found: {found}"})
            case "additional_tools":  # The toolbox has them already.
                pass
            case "message" | "function_call" | "custom_tool_call":
                raise InputError("in input, each message needs a role and content, and each call a name", "input")
            case other:
                raise InputError(f"input items of type {brief(other)} are not supported", "input")
    return messages


def _chosen(body: ResponsesBody, toolbox: Toolbox) -> tuple[list[Tool], ToolChoice]:
    """Returns the tools that the model sees, and what it must do with them."""
    chosen, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(chosen, str):
        return toolbox.functions, ToolChoice(chosen, parallel=parallel)
    if chosen.type in ("function", "custom"):
        return toolbox.functions, ToolChoice("required", chosen.names(toolbox)[0])
    allowed = (chosen.tools or []) if chosen.type == "allowed_tools" else [chosen]
    checks.length("tool_choice", allowed, MAX_TOOLS)
    names = {name for tool in allowed for name in tool.names(toolbox)}
    mode = (chosen.mode or "auto") if chosen.type == "allowed_tools" else "required"
    return allowed_among(toolbox.functions, names), ToolChoice(mode, parallel=parallel)


class ResponsesProtocol(Protocol[ResponsesBody]):
    """One request for a response. Each part of the answer becomes an output item."""

    body_type, id_prefix, num_opening_events = ResponsesBody, "resp_", 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._toolbox, self._sequence_numbers = self.body.toolbox(), count()

    @classmethod
    def read(cls, body: ResponsesBody) -> GenerateRequest:
        if "message.output_text.logprobs" in body.include:
            raise InputError("logprobs are not supported here; use /v1/chat/completions", "include")
        toolbox = body.toolbox()
        return body.request(_messages(body.items, toolbox), *_chosen(body, toolbox))

    def _kind(self, part: Part) -> str:
        """Returns the kind of the part or, for a call, the type of its tool."""
        return self._toolbox.called(part.name)[0] if part.kind == "call" else part.kind

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": "response." + kind, "sequence_number": next(self._sequence_numbers), **fields}

    def opening(self) -> list[Json]:
        return [self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")]

    def events(self, position: int, index: int, deltas: list[PartDelta]) -> list[Json]:
        events: list[Json] = []
        for part, text, opens in deltas if self.body.stream else ():
            if opens:
                events += self._close(self.choices[0].parts[part.index - 1]) if part.index else []
                events.append(self._event("output_item.added", output_index=part.index, item=self._item(part, True)))
                if part.kind != "call":
                    events.append(self._event("content_part.added", **_place(part), part=_content(part, "")))
            if text and (stream := _STREAMS.get(self._kind(part))):
                events.append(self._event(f"{stream}.delta", **_place(part), delta=text))
        return events

    def _close(self, part: Part) -> list[Json]:
        """Returns the events that end an item. Only now can the input of a custom tool or of a search be read."""
        kind, item, place = self._kind(part), self._item(part), _place(part)
        events = []
        if kind == "function":
            events.append(self._event("function_call_arguments.done", **place, arguments=part.text, name=item["name"]))
        elif kind == "custom":
            events.append(self._event("custom_tool_call_input.delta", **place, delta=item["input"]))
            events.append(self._event("custom_tool_call_input.done", **place, input=item["input"]))
        elif kind != "tool_search":
            events.append(self._event(f"{_STREAMS[kind]}.done", **place, text=part.text))
            events.append(self._event("content_part.done", **place, part=_content(part, part.text)))
        return [*events, self._event("output_item.done", output_index=part.index, item=item)]

    def closing(self) -> list[Json]:
        events = [event for part in self.choices[0].parts[-1:] for event in self._close(part)]
        response = self.response()
        return [*events, self._event(response["status"], response=response)]

    @classmethod
    def failure(cls, error: HotloopError, opening: Sequence[Json], num_events: int) -> list[Json]:
        """Returns two events, since some clients heed only `response.failed`, and others only `error`."""
        response, body = opening[0]["response"] if opening else {}, error_body(error)
        response = response | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        failed = {"type": "response.failed", "sequence_number": num_events, "response": response}
        return [failed, {**body["error"], **body, "type": "error", "sequence_number": num_events + 1}]

    def _item(self, part: Part, empty: bool = False) -> Json:
        choice = self.choices[0]
        status = "incomplete" if part is choice.parts[-1] and choice.last.finish_reason == "length" else "completed"
        item = {"id": _item_id(part), "status": "in_progress" if empty else status}
        if part.kind == "call":
            return item | self._call(part, "" if empty else part.text)
        kind = {"type": "message", "role": "assistant"} if part.kind == "text" else {"type": "reasoning", "summary": ()}
        return {**kind, **item, "content": [] if empty else [_content(part, part.text)]}

    def _call(self, part: Part, arguments: str) -> Json:
        kind, (name, namespace) = self._toolbox.called(part.name)
        call: Json = {"call_id": "call_" + part.id}
        if kind == "tool_search":
            query = readable_arguments(arguments)
            return call | {"type": "tool_search_call", "execution": "client", "arguments": query}
        call |= {"name": name, "namespace": namespace} if namespace else {"name": name}
        if kind == "function":
            return call | {"type": "function_call", "arguments": arguments}
        text = readable_arguments(arguments).get("input")
        return call | {"type": "custom_tool_call", "input": text if isinstance(text, str) else arguments}

    def _response(self, status: str) -> Json:
        body, params = self.body, self.requests[0].params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.model.name,
            "output": [],
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": None,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [tool.echoed() for tool in body.tools if not tool.is_hosted],
            "tool_choice": msgspec.to_builtins(body.tool_choice),
            **{name: getattr(body, name) for name in _ECHOED},
        }

    def response(self) -> Json:
        choice = self.choices[0]
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.generation.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.generated_tokens,
        }
        status = "incomplete" if choice.last.finish_reason == "length" else "completed"
        return self._response(status) | {"output": [self._item(part) for part in choice.parts], "usage": usage}


_ECHOED = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls"
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "function": "function_call_arguments"}


def _item_id(part: Part) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[part.kind] + part.id


def _place(part: Part) -> Json:
    """Returns the fields by which an event says which item it is about."""
    inside: Json = {"text": {"content_index": 0, "logprobs": []}, "reasoning": {"content_index": 0}, "call": {}}
    return {"item_id": _item_id(part), "output_index": part.index, **inside[part.kind]}


def _content(part: Part, text: str) -> Json:
    return {"type": _STREAMS[part.kind], "text": text, **({"annotations": []} if part.kind == "text" else {})}

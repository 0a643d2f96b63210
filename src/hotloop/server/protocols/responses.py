"""OpenAI's Responses, without storage: each request holds the whole conversation."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any, Literal

import msgspec
from msgspec import Struct

from hotloop.core.errors import HotloopError, InputError, brief
from hotloop.engine.request import Request
from hotloop.server.call import Call, Delta, Part
from hotloop.server.errors import Json, error_body
from hotloop.server.job import Body, Job, ToolChoice, thinking_budget, thinking_variables
from hotloop.server.protocols.chat import past_call
from hotloop.server.protocols.openai import ResponseFormat
from hotloop.text.conversation import Conversation
from hotloop.text.tools import Tool


class ItemPart(Struct):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"] = "input_text"
    text: str | None = None
    refusal: str | None = None


class Item(Struct):
    type: str | None = None
    role: str | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ItemPart] | None = None


class OfferedTool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedTool(Struct):
    type: Literal["function"]
    name: str


class TextOptions(Struct):
    format: ResponseFormat | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class ResponsesBody(Body, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[OfferedTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, Any] = {}
    include: list[str] = []
    stop: str | list[str] | None = None

    @property
    def functions(self) -> list[OfferedTool]:
        """Agents also offer tools that OpenAI's servers would run. They do without those."""
        return [tool for tool in self.tools if tool.type == "function"]


def _text(content: str | list[ItemPart] | None) -> str:
    return "\n".join(p.text or p.refusal or "" for p in content) if isinstance(content, list) else content or ""


def _messages(items: list[Item]) -> list[Json]:
    messages: list[Json] = []

    def assistant(fresh: bool = False) -> Json:
        """Reasoning, text and calls are items of their own, but one message."""
        if fresh or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.type or "message":
            case "message" if item.role == "assistant":
                assistant(fresh=bool(messages) and "content" in messages[-1])["content"] = _text(item.content)
            case "message" if item.role:
                role = "system" if item.role == "developer" else item.role
                messages.append({"role": role, "content": _text(item.content)})
            case "reasoning":
                if text := _text(item.content or item.summary):
                    assistant(fresh=True).update(reasoning=text, reasoning_content=text)
            case "function_call" if item.name:
                assistant().setdefault("tool_calls", []).append(past_call(item.call_id, item.name, item.arguments))
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            case "message" | "function_call":
                raise InputError("in input, each message needs a role, and each function_call a name", "input")
            case other:
                raise InputError(f"input items of type {brief(other)} are not supported", "input")
    return messages


class ResponsesCall(Call[ResponsesBody]):
    body_type, id_prefix, names_events = ResponsesBody, "resp_", True
    unsupported = {
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        **dict.fromkeys(["previous_response_id", "conversation", "prompt"], ()),
    }

    @classmethod
    def read(cls, body: ResponsesBody) -> Job:
        if "message.output_text.logprobs" in body.include:
            raise InputError("logprobs are not supported here; use /v1/chat/completions", "include")
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        conversation = Conversation(
            system + _messages(items),
            [Tool(f.name or "", f.description, f.parameters, bool(f.strict)) for f in body.functions],
            thinking_variables(body, body.reasoning.effort if body.reasoning else None),
        )
        if isinstance(body.tool_choice, str):
            choice = ToolChoice(body.tool_choice, parallel=body.parallel_tool_calls)
        else:
            choice = ToolChoice("required", body.tool_choice.name)
        shape = body.text.format.shape("text") if body.text and body.text.format else None
        return Job(
            conversation,
            body.max_output_tokens,
            stop=body.stop,
            shape=shape,
            tool_choice=choice,
            thinking_budget=thinking_budget(body),
        )

    @cached_property
    def _numbers(self) -> Iterator[int]:
        return count()

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": "response." + kind, "sequence_number": next(self._numbers), **fields}

    def opening(self) -> list[Json]:
        return [self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")]

    def events(self, request: Request, index: int, deltas: list[Delta]) -> list[Json]:
        events: list[Json] = []
        for part, text, opens in deltas if self.body.stream else ():
            if opens:
                events += self._close(self.choices[0].parts[part.index - 1]) if part.index else []
                events.append(self._event("output_item.added", output_index=part.index, item=self._item(part, True)))
                if part.kind != "call":
                    events.append(self._event("content_part.added", **_place(part), part=_content(part, "")))
            if text:
                events.append(self._event(f"{_STREAMS[part.kind]}.delta", **_place(part), delta=text))
        return events

    def _close(self, part: Part) -> list[Json]:
        whole = {"arguments": part.text, "name": part.name} if part.kind == "call" else {"text": part.text}
        events = [self._event(f"{_STREAMS[part.kind]}.done", **_place(part), **whole)]
        if part.kind != "call":
            events.append(self._event("content_part.done", **_place(part), part=_content(part, part.text)))
        return [*events, self._event("output_item.done", output_index=part.index, item=self._item(part))]

    def closing(self) -> list[Json]:
        events, response = (
            [event for part in self.choices[0].parts[-1:] for event in self._close(part)],
            self.response(),
        )
        return [*events, self._event(response["status"], response=response)]

    def failure(self, error: HotloopError) -> list[Json]:
        return failure_events(self._response("failed"), self._numbers, error)

    def _item(self, part: Part, empty: bool = False) -> Json:
        choice = self.choices[0]
        cut = part is choice.parts[-1] and choice.last.finish_reason == "length"
        item = {"id": _item_id(part), "status": "in_progress" if empty else "incomplete" if cut else "completed"}
        if part.kind == "call":
            call = {"call_id": "call_" + part.id, "name": part.name, "arguments": "" if empty else part.text}
            return {"type": "function_call", **item, **call}
        kind = {"type": "message", "role": "assistant"} if part.kind == "text" else {"type": "reasoning", "summary": ()}
        return {**kind, **item, "content": [] if empty else [_content(part, part.text)]}

    def _response(self, status: str) -> Json:
        body, params = self.body, self.requests[0].params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.name,
            "output": [],
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": None,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [msgspec.structs.asdict(tool) for tool in body.functions],
            "tool_choice": msgspec.to_builtins(body.tool_choice),
            **{name: getattr(body, name) for name in _ECHOED},
        }

    def response(self) -> Json:
        choice = self.choices[0]
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.generated_tokens,
        }
        status = "incomplete" if choice.last.finish_reason == "length" else "completed"
        return self._response(status) | {"output": [self._item(part) for part in choice.parts], "usage": usage}


_ECHOED = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls"
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


def failure_events(response: Json, numbers: Iterator[int], error: HotloopError) -> list[Json]:
    """Some clients heed the first event, and others the second."""
    response = response | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
    failed, body = (
        {"type": "response.failed", "sequence_number": next(numbers), "response": response},
        error_body(error),
    )
    return [failed, {**body["error"], **body, "type": "error", "sequence_number": next(numbers)}]


def _item_id(part: Part) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[part.kind] + part.id


def _place(part: Part) -> Json:
    inside: Json = {"text": {"content_index": 0, "logprobs": []}, "reasoning": {"content_index": 0}, "call": {}}
    return {"item_id": _item_id(part), "output_index": part.index, **inside[part.kind]}


def _content(part: Part, text: str) -> Json:
    return {"type": _STREAMS[part.kind], "text": text, **({"annotations": []} if part.kind == "text" else {})}

"""Anthropic's Messages."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
import pydantic_core
from msgspec import Struct

from hotloop.core.errors import HotloopError, InputError, brief
from hotloop.engine.request import Request
from hotloop.server.call import Call, Delta, Part
from hotloop.server.errors import Json, error_body
from hotloop.server.job import Body, Job, ToolChoice, thinking_budget
from hotloop.server.protocols.chat import past_call
from hotloop.server.protocols.openai import ResponseFormat
from hotloop.text.conversation import Conversation
from hotloop.text.tools import Tool

# Claude Code opens its system prompt with this line, and changes it each time. No prefix would ever be reused.
_BILLING = re.compile(r"\A\s*x-anthropic-billing-header.*\n*")
_SIGNATURE = "unsigned"  # some clients drop a thinking block that has none


class ResultBlock(Struct):
    type: Literal["text", "tool_reference"]
    text: str | None = None
    tool_name: str | None = None


class Block(Struct):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: str | list[ResultBlock] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class ClientTool(Struct):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolUse(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str
    budget_tokens: int | None = None


class OutputConfig(Struct):
    format: ResponseFormat | None = None
    effort: Any = None


class MessagesBody(Body, kw_only=True):
    messages: list[Turn]
    system: str | list[Block] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] = []
    tools: list[ClientTool] = []
    tool_choice: ToolUse | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None


def _messages(role: str, content: str | list[Block]) -> Iterator[Json]:
    blocks = [Block("text", content)] if isinstance(content, str) else content
    results = [block for block in blocks if block.type == "tool_result"]
    for block in results:
        given = block.content or ""
        text = given if isinstance(given, str) else "\n".join(b.text or b.tool_name or "" for b in given)
        yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": "Error: " * bool(block.is_error) + text}
    texts = [block.text or "" for block in blocks if block.type == "text"]
    if role == "system":
        texts = [kept for text in texts if (kept := _BILLING.sub("", text))]
    reasoning = "\n".join(block.thinking for block in blocks if block.thinking) or None
    calls = [past_call(block.id, block.name or "", block.input) for block in blocks if block.type == "tool_use"]
    if texts or role == "assistant" or (role == "user" and not results):
        extras = {"tool_calls": calls or None, "reasoning": reasoning, "reasoning_content": reasoning}
        yield {"role": role, "content": texts, **extras}


class MessagesCall(Call[MessagesBody]):
    body_type, id_prefix, names_events = MessagesBody, "msg_", True
    unsupported = {"mcp_servers": [list[Json]()], "container": []}

    @classmethod
    def read(cls, body: MessagesBody) -> Job:
        for tool in body.tools:
            if tool.input_schema is None:
                raise InputError(f"the tool {brief(tool.name)} has no input_schema; none is built in here", "tools")
        if not body.messages:
            raise InputError("messages must hold at least one message", "messages")
        turns = [Turn("system", body.system), *body.messages]
        messages = [message for turn in turns for message in _messages(turn.role, turn.content)]
        thinking = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
        conversation = Conversation(
            messages,
            [Tool(tool.name, tool.description, tool.input_schema, bool(tool.strict)) for tool in body.tools],
            thinking | body.chat_template_kwargs,
            continue_last=turns[-1].role == "assistant" and not messages[-1]["tool_calls"],
            effort=body.output_config.effort if body.output_config else None,
        )
        use = body.tool_choice or ToolUse()
        choice = ToolChoice(
            use.type if use.type == "auto" or use.type == "none" else "required",
            (use.name or "") if use.type == "tool" else None,
            not use.disable_parallel_tool_use,
        )
        format = body.output_format or (body.output_config and body.output_config.format)
        shape = format.shape("output_config") if format else None
        return Job(
            conversation,
            body.max_tokens,
            stop=body.stop_sequences,
            shape=shape,
            tool_choice=choice,
            thinking_budget=thinking_budget(body, body.thinking.budget_tokens if body.thinking else None),
        )

    def events(self, request: Request, index: int, deltas: list[Delta]) -> list[Json]:
        if not self.body.stream:
            return []
        choice, events = self.choices[0], list[Json]()
        if choice.pieces == 1:  # only now are the cached tokens known
            events.append({"type": "message_start", "message": self._message()})
        for part, text, opens in deltas:
            if opens:
                events += _close(choice.parts[part.index - 1]) if part.index else []
                events.append({"type": "content_block_start", "index": part.index, "content_block": _block(part, "")})
            if part.kind != "call":
                name = "text" if part.kind == "text" else "thinking"
                events.append(_block_delta(part, {"type": f"{name}_delta", name: text}))
        return events

    def closing(self) -> list[Json]:
        events = [event for part in self.choices[0].parts[-1:] for event in _close(part)]
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._message()["usage"]}
        return [*events, ending, {"type": "message_stop"}]

    def failure(self, error: HotloopError) -> list[Json]:
        return [error_body(error, anthropic=True)]

    def response(self) -> Json:
        return self._message() | self._ending() | {"content": [_block(p, p.text) for p in self.choices[0].parts]}

    def _message(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated_tokens,
        }
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _ending(self) -> Json:
        last = self.choices[0].last
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        reason = "max_tokens" if last.finish_reason == "length" else "tool_use" if self.choices[0].calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _block(part: Part, text: str) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": "toolu_" + part.id, "name": part.name, "input": _input(text)}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}


def _input(arguments: str) -> Json:
    """This protocol has no place for arguments that are cut short or malformed, so it gets what can be read of them."""
    with suppress(ValueError):
        if isinstance(value := pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False), dict):
            return value
    return {}


def _block_delta(part: Part, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}


def _close(part: Part) -> list[Json]:
    last = {
        "call": [{"type": "input_json_delta", "partial_json": msgspec.json.encode(_input(part.text)).decode()}],
        "reasoning": [{"type": "signature_delta", "signature": _SIGNATURE}],
        "text": [],
    }[part.kind]
    return [*(_block_delta(part, delta) for delta in last), {"type": "content_block_stop", "index": part.index}]

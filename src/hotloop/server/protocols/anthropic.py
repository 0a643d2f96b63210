"""Anthropic's Messages API, at `/v1/messages`."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from hotloop.chat.tools import Tool
from hotloop.core.errors import ContextError, HotloopError, InputError, brief
from hotloop.frontend.output_parser import Part, PartDelta
from hotloop.frontend.request import GenerateRequest, ToolChoice
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.conversations import (
    ConversationBody,
    past_call,
    readable_arguments,
    require_text,
    without_billing,
)
from hotloop.server.protocols.errors import Json, error_body
from hotloop.server.protocols.generation import OutputConfig

_SIGNATURE = "unsigned"  # Some clients drop a thinking block that has no signature.


class ResultBlock(Struct):
    """One block of a tool's result."""

    type: Literal["text", "tool_reference"]
    text: str | None = None
    tool_name: str | None = None

    def __post_init__(self) -> None:
        require_text(self.text, self.tool_name)


class ContentBlock(Struct):
    """One block of a turn's content."""

    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: str | list[ResultBlock] | None = None
    is_error: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "text":
            require_text(self.text)


class Turn(Struct):
    """One message of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class ClientTool(Struct):
    """A tool that the model may call, and that the client runs."""

    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None
    allowed_callers: list[str] | None = None

    def plain(self) -> Tool:
        if self.input_schema is None:
            raise InputError(f"the tool {brief(self.name)} has no input_schema; none is built in here", "tools")
        if self.allowed_callers and "direct" not in self.allowed_callers:
            raise InputError(f"the allowed_callers of {brief(self.name)} lack direct, and no code runs here", "tools")
        examples = [f"Example input: {msgspec.json.encode(example).decode()}" for example in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(self.name, description, self.input_schema, bool(self.strict))


class ToolUse(Struct):
    """The `tool_choice` field."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class MessagesBody(ConversationBody, kw_only=True):
    """The body of `/v1/messages`."""

    messages: list[Turn]
    stop_sequences: list[str] = []
    tools: list[ClientTool] = []
    tool_choice: ToolUse | None = None

    def settle(self) -> None:
        """Takes the effort from the last message that sets one."""
        super().settle()
        for turn in self.messages:
            if turn.output_config and turn.output_config.effort:
                self.output_config = self.output_config or OutputConfig()
                self.output_config.effort = turn.output_config.effort


def _current(turns: list[Turn]) -> list[Turn]:
    """Returns the turns without those that ask to be cleared once a user message follows them."""
    last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    return [turn for index, turn in enumerate(turns) if index >= last or turn.clear_at != "next_user_message"]


def _messages(role: str, content: str | list[ContentBlock]) -> Iterator[Json]:
    """Yields one turn as messages in OpenAI's form, where each tool result is a message of its own."""
    blocks = [ContentBlock("text", content)] if isinstance(content, str) else content
    results = [block for block in blocks if block.type == "tool_result"]
    for block in results:
        given = block.content or ""
        text = given if isinstance(given, str) else "\n".join(b.text or b.tool_name or "" for b in given)
        text = f"Error: {text}" if block.is_error else text
        yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
    texts = [block.text or "" for block in blocks if block.type == "text"]
    if role == "system":
        texts = without_billing(texts)
    reasoning = "\n".join(block.thinking for block in blocks if block.thinking) or None
    calls = [past_call(block.id, block.name or "", block.input) for block in blocks if block.type == "tool_use"]
    if calls and role != "assistant":
        raise InputError(f"in messages, a tool_use block belongs to the assistant, not to the {role}", "messages")
    if texts or role == "assistant" or (role == "user" and not results):
        yield {"role": role, "content": texts, "tool_calls": calls or None, "reasoning": reasoning}


class MessagesProtocol(Protocol[MessagesBody]):
    """One request for a message. Each part of the answer becomes a content block."""

    body_type, id_prefix = MessagesBody, "msg_"

    @classmethod
    def read(cls, body: MessagesBody) -> GenerateRequest:
        tools = [tool.plain() for tool in body.tools]
        if not body.messages:
            raise InputError("messages must hold at least one message", "messages")
        messages = [message for turn in _current(body.messages) for message in _messages(turn.role, turn.content)]
        use = body.tool_choice or ToolUse()
        choice = ToolChoice(
            use.type if use.type == "auto" or use.type == "none" else "required",
            (use.name or "") if use.type == "tool" else None,
            body.parallel_tool_calls and not use.disable_parallel_tool_use,
        )
        continues = body.messages[-1].role == "assistant" and not messages[-1]["tool_calls"]
        return body.request(messages, tools, choice, continues)

    def events(self, position: int, index: int, deltas: list[PartDelta]) -> list[Json]:
        if not self.body.stream:
            return []
        choice, events = self.choices[0], list[Json]()
        if choice.num_deltas == 1:  # Only now is the number of cached tokens known.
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

    @classmethod
    def encode_error(cls, error: HotloopError) -> Json:
        details = error_body(error)["error"]
        if details["type"] == "server_error":
            details["type"] = "api_error"
        if isinstance(error, ContextError):  # Agents match these words, and then shorten the conversation.
            counts = "{} tokens > {} maximum; ".format(*error.counts) if error.counts else ""
            details["message"] = f"prompt is too long: {counts}{details['message']}"
        return {"type": "error", "error": details}

    def response(self) -> Json:
        content = [_block(part, part.text) for part in self.choices[0].parts]
        return self._message() | self._ending() | {"content": content}

    def _message(self) -> Json:
        """Returns the message as a stream first announces it, with no content."""
        cached = self.generation.num_cached_tokens
        usage = {
            "input_tokens": self.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated_tokens,
        }
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _ending(self) -> Json:
        choice = self.choices[0]
        if isinstance(choice.last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.last.stop_reason}
        reason = "tool_use" if choice.calls else "end_turn"
        return {"stop_reason": "max_tokens" if choice.last.finish_reason == "length" else reason, "stop_sequence": None}


def _block(part: Part, text: str) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": "toolu_" + part.id, "name": part.name, "input": readable_arguments(text)}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}


def _block_delta(part: Part, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}


def _close(part: Part) -> list[Json]:
    """Returns the events that end a content block. A call's arguments are sent only now, as a valid object."""
    stop = {"type": "content_block_stop", "index": part.index}
    if part.kind == "call":
        arguments = msgspec.json.encode(readable_arguments(part.text)).decode()
        return [_block_delta(part, {"type": "input_json_delta", "partial_json": arguments}), stop]
    if part.kind == "reasoning":
        return [_block_delta(part, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
    return [stop]

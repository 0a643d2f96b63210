"""OpenAI's chat completions."""

from collections import defaultdict
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct

from hotloop.chat.tools import Tool
from hotloop.core import checks
from hotloop.core.errors import InputError
from hotloop.frontend.output_parser import OutputParser, Part, PartDelta
from hotloop.frontend.request import GenerateRequest, ToolChoice
from hotloop.server.protocols.conversations import ConversationBody, allowed_among, past_call
from hotloop.server.protocols.errors import Json
from hotloop.server.protocols.fields import refused_on
from hotloop.server.protocols.logprobs import Scored, likeliest
from hotloop.server.protocols.openai import OpenAIProtocol, StreamOptions, choices_of

_ROLES = {"developer": "system", "function": "tool"}  # few templates know these names


class TextPart(Struct):
    type: Literal["text", "refusal"] | None = None
    text: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        if self.type is self.text is self.refusal is None:  # vLLM takes an image without a type
            raise ValueError("only text is supported")


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(Struct):
    function: Function
    type: Literal["function"] | None = None


class ChatMessage(Struct):
    role: str
    content: str | list[TextPart | str] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: CalledFunction | None = None  # with the role `function`, OpenAI's older form of a call
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tools: list[FunctionTool] | None = None  # offered in addition to the request's
    prefix: bool | None = None  # on the last message, it asks for that to be continued
    audio: None = None

    def plain(self) -> Json:
        content = [_text(part) for part in self.content] if isinstance(self.content, list) else self.content
        if self.refusal:
            content = [*([content] if isinstance(content, str) and content else content or ()), self.refusal]
        calls = [*(self.tool_calls or ()), *([ToolCall(self.function_call)] if self.function_call else ())]
        reasoning = self.reasoning or self.reasoning_content
        return {
            "role": _ROLES.get(self.role, self.role),
            "content": content,
            "name": self.name,
            "tool_calls": [past_call(c.id, c.function.name, c.function.arguments) for c in calls] or None,
            "tool_call_id": self.tool_call_id,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }


def _text(part: TextPart | str) -> str:
    return part if isinstance(part, str) else part.text or part.refusal or ""


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


class ChosenTools(Struct):
    type: Literal["function", "allowed_tools"] | None = None
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ChatBody(ConversationBody, kw_only=True):
    messages: list[ChatMessage]
    tools: list[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | ChosenTools = "auto"
    n: int = 1
    best_of: int | None = None
    logprobs: bool | None = None
    top_logprobs: int = 0
    stream_options: StreamOptions | None = None


class ChatProtocol(OpenAIProtocol[ChatBody]):
    body_type, id_prefix, kinds = ChatBody, "chatcmpl-", ("chat.completion", "chat.completion.chunk")
    unsupported = refused_on(ChatBody)

    @classmethod
    def read(cls, body: ChatBody) -> GenerateRequest:
        if checks.integer("top_logprobs", body.top_logprobs, 0) and body.logprobs is False:
            raise InputError("top_logprobs needs logprobs to be true", "top_logprobs")
        offered = [*body.tools, *(tool for message in body.messages for tool in message.tools or ())]
        tools = [Tool(f.name, f.description, f.parameters, bool(f.strict)) for f in (t.function for t in offered)]
        if isinstance(chosen := body.tool_choice, str):
            choice = ToolChoice(chosen, parallel=body.parallel_tool_calls)
        elif chosen.function:
            choice = ToolChoice("required", chosen.function.name)
        elif allowed := chosen.allowed_tools:
            choice = ToolChoice(allowed.mode, parallel=body.parallel_tool_calls)
            tools = allowed_among(tools, {tool.function.name for tool in allowed.tools})
        else:
            raise InputError("tool_choice needs a function or allowed_tools", "tool_choice")
        continues = any(message.prefix for message in body.messages[-1:])
        return body.request([message.plain() for message in body.messages], tools, choice, continues)

    def sampling_fields(self) -> Json:
        body = self.body
        logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
        return {"n": choices_of(body.n, body.best_of), "logprobs": logprobs}

    @property
    def stream_options(self) -> StreamOptions | None:
        return self.body.stream_options

    @cached_property
    def _logprobs(self) -> dict[int, list[Json]]:
        return defaultdict(list)

    def events(self, position: int, index: int, deltas: list[PartDelta]) -> list[Json]:
        choice = self.choices[index]
        piece, logprobs = choice.last, [] if self.params.logprobs is None else self._settled(position, index, deltas)
        if not self.body.stream:
            self._logprobs[index] += logprobs
            return []

        chunks = []
        if choice.num_deltas == len(self.choices) == 1:
            # Any choice can be the first to have a token, but OpenAI's SDK needs them to open in order.
            role = {"role": "assistant", "content": None if self.generation.parser_config.schemas else ""}
            chunks += [
                {"index": n, "delta": role, "logprobs": None, "finish_reason": None} for n in range(self.params.n)
            ]
        if self.params.logprobs is None:
            delta = _delta(choice, deltas)
        else:  # text waits for its logprobs
            delta = _delta(choice, [delta for delta in deltas if delta.part.kind != "text"])
            delta |= {"content": text} if (text := "".join(entry["token"] for entry in logprobs)) else {}
        if piece.finish_reason and self.generation.parser_config.schemas and not choice.calls:
            delta.setdefault("content", "")
        if delta or logprobs or piece.finish_reason:
            chunks.append({"index": index, "delta": delta, **_ending(choice, logprobs)})
        return [self.chunk(chunk) for chunk in chunks]

    def _settled(self, position: int, index: int, deltas: list[PartDelta]) -> list[Json]:
        """The logprobs of the tokens whose share of `content` is now known."""
        scored = self.add_scores(position, index)
        for part, text, _ in deltas:
            if part.kind == "text":
                scored.alignment.keep(text)
            elif part.kind == "reasoning":
                scored.alignment.skip(text)
            else:
                scored.alignment.end_kept_text()
        return [self._logprob(token) for token in scored.take(last=self.choices[index].last.finish_reason is not None)]

    def _logprob(self, scored: Scored) -> Json:
        share, entry = scored
        assert entry
        own = {"id": share.token, "token": share.text, "logprob": entry[share.token].logprob, "bytes": [*share.data]}
        top = []
        for token, value in likeliest(entry)[: self.params.logprobs]:
            data = self.model.tokenizer.token_bytes(token)
            other = {"id": token, "token": value.decoded_token, "logprob": value.logprob, "bytes": [*data]}
            top.append(own if token == share.token else other)
        return own | {"top_logprobs": top}

    def response(self) -> Json:
        choices = []
        for index, choice in sorted(self.choices.items()):
            calls, text = [_call(part, part.text) for part in choice.calls], choice.text("text")
            message: Json = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
            if reasoning := choice.text("reasoning"):
                message |= {"reasoning": reasoning, "reasoning_content": reasoning}
            message |= {"tool_calls": calls} if calls else {}
            choices.append({"index": index, "message": message, **_ending(choice, self._logprobs[index])})
        return self.with_usage(choices)


def _delta(choice: OutputParser, deltas: list[PartDelta]) -> Json:
    delta: Json = {}
    for part, text, opens in deltas:
        if part.kind == "call":
            call = _call(part, text) if opens else {"function": {"arguments": text}}
            delta.setdefault("tool_calls", []).append({"index": choice.calls.index(part), **call})
        else:
            for name in ["content"] if part.kind == "text" else ["reasoning", "reasoning_content"]:
                delta[name] = delta.get(name, "") + text
    return delta


def _call(part: Part, arguments: str) -> Json:
    return {"id": "call_" + part.id, "type": "function", "function": {"name": part.name, "arguments": arguments}}


def _ending(choice: OutputParser, logprobs: list[Json]) -> Json:
    reason = choice.last.finish_reason
    return {
        "logprobs": {"content": logprobs, "refusal": None} if logprobs else None,
        "finish_reason": "tool_calls" if reason == "stop" and choice.calls and not choice.last.stop_reason else reason,
        **({"stop_reason": choice.last.stop_reason} if reason else {}),
    }

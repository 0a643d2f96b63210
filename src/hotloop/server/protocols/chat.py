"""OpenAI's chat completions."""

from collections import defaultdict
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct

from hotloop.core import checks
from hotloop.core.errors import InputError
from hotloop.core.outputs import Logprob
from hotloop.engine.request import Request
from hotloop.server.call import Choice, Delta, Part
from hotloop.server.errors import Json
from hotloop.server.job import Job, ToolChoice, thinking_budget, thinking_variables
from hotloop.server.protocols.openai import CompletionsBody, CompletionsCall, likeliest
from hotloop.text.conversation import Conversation
from hotloop.text.tools import Tool


class TextPart(Struct):
    type: Literal["text", "refusal"] = "text"
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct):
    role: str
    content: str | list[TextPart | str] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def plain(self) -> Json:
        """Few templates know OpenAI's newer name for the system."""
        message = msgspec.structs.asdict(self) | {"role": "system" if self.role == "developer" else self.role}
        if isinstance(self.content, list):
            message["content"] = [p if isinstance(p, str) else p.text or p.refusal or "" for p in self.content]
        calls = [past_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()]
        reasoning = self.reasoning or self.reasoning_content
        return message | {"tool_calls": calls or None, "reasoning": reasoning, "reasoning_content": reasoning}


def past_call(id: str | None, name: str, arguments: object) -> Json:
    return {"id": id or "", "type": "function", "function": {"name": name, "arguments": arguments or {}}}


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(Struct):
    function: Function
    type: Literal["function"] | None = None


class ChatBody(CompletionsBody, kw_only=True):
    messages: list[ChatMessage]
    tools: list[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool | None = None
    top_logprobs: int = 0
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatCall(CompletionsCall[ChatBody]):
    body_type, id_prefix, kinds = ChatBody, "chatcmpl-", ("chat.completion", "chat.completion.chunk")
    unsupported = {**CompletionsCall.unsupported, "echo": [False], "add_special_tokens": [False]}

    @classmethod
    def read(cls, body: ChatBody) -> Job:
        if checks.integer("top_logprobs", body.top_logprobs, 0) and body.logprobs is False:
            raise InputError("top_logprobs needs logprobs to be true", "top_logprobs")
        functions = [tool.function for tool in body.tools]
        conversation = Conversation(
            [message.plain() for message in body.messages],
            [Tool(f.name, f.description, f.parameters, bool(f.strict)) for f in functions],
            {"documents": body.documents} | thinking_variables(body, body.reasoning_effort),
            body.add_generation_prompt,
            body.continue_final_message,
        )
        if isinstance(body.tool_choice, str):
            choice = ToolChoice(body.tool_choice, parallel=body.parallel_tool_calls)
        else:
            choice = ToolChoice("required", body.tool_choice.function.name)
        logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
        return Job(
            conversation,
            body.max_tokens,
            body.n,
            body.stop,
            logprobs,
            shape=body.shape(),
            tool_choice=choice,
            thinking_budget=thinking_budget(body),
        )

    @cached_property
    def _logprobs(self) -> dict[int, list[Json]]:
        return defaultdict(list)

    def events(self, request: Request, index: int, deltas: list[Delta]) -> list[Json]:
        choice = self.choices[index]
        piece, logprobs = choice.last, []
        for token, entry in zip(piece.token_ids, piece.logprobs or (), strict=False):
            top = [_logprob(value) for value in likeliest(entry)[: self.job.logprobs]]
            logprobs.append(_logprob(entry[token]) | {"top_logprobs": top})
        if not self.body.stream:
            self._logprobs[index] += logprobs
            return []

        chunks = []
        if choice.pieces == len(self.choices) == 1:
            # Any choice can be the first to have a token, but OpenAI's SDK needs them to open in order.
            role = {"role": "assistant", "content": None if self.style.format else ""}
            chunks += [{"index": n, "delta": role, "logprobs": None, "finish_reason": None} for n in range(self.job.n)]
        delta = _delta(choice, deltas)
        if piece.finish_reason and self.style.format and not choice.calls:
            delta.setdefault("content", "")
        if delta or logprobs or piece.finish_reason:
            chunks.append({"index": index, "delta": delta, **_ending(choice, logprobs)})
        return [self.chunk(chunk) for chunk in chunks]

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


def _delta(choice: Choice, deltas: list[Delta]) -> Json:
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


def _ending(choice: Choice, logprobs: list[Json]) -> Json:
    reason = choice.last.finish_reason
    return {
        "logprobs": {"content": logprobs, "refusal": None} if logprobs else None,
        "finish_reason": "tool_calls" if reason == "stop" and choice.calls and not choice.last.stop_reason else reason,
        **({"stop_reason": choice.last.stop_reason} if reason else {}),
    }


def _logprob(value: Logprob) -> Json:
    text = value.decoded_token
    return {"token": text, "logprob": value.logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

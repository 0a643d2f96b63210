"""OpenAI's chat completions and completions. Nulls and unknown fields are accepted; what cannot be honoured is not."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import fields
from itertools import accumulate
from typing import Any, TypeAlias

from hotloop.core import checks
from hotloop.core.errors import HotloopError, InputError, brief
from hotloop.core.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from hotloop.core.sampling import SamplingParams
from hotloop.engine.engine import Engine
from hotloop.engine.request import Request

Json: TypeAlias = dict[str, Any]

MOST_PROMPTS = 2048
_SAMPLING = {field.name for field in fields(SamplingParams)} - {"logprobs", "prompt_logprobs"}
_HARMLESS: dict[str, list[object]] = {  # options that are not supported, each with the values that ask for nothing
    "stream": [False],
    "suffix": [""],
    "response_format": [{"type": "text"}],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "use_beam_search": [False],
    "continue_final_message": [False],
    "bad_words": [[]],
    **{name: [] for name in ("audio", "web_search_options", "structured_outputs", "prompt_logprobs", "chat_template")},
    **{name: [] for name in ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "allowed_token_ids")},
    "truncate_prompt_tokens": [],
}


def error_body(error: HotloopError) -> tuple[int, Json]:
    """An HTTP status, and the body that goes with it."""
    mistake = isinstance(error, InputError)
    kind = "invalid_request_error" if mistake else "server_error"
    details = {"param": getattr(error, "param", None), "code": getattr(error, "code", None)}
    return 400 if mistake else 500, {"error": {"message": str(error), "type": kind, **details}}


class Call(ABC):
    """One request body, checked. Once its `requests` have finished, it can give the response's body."""

    kind: str
    id_prefix: str

    def __init__(self, engine: Engine, body: object) -> None:
        if not isinstance(body, Mapping):
            raise InputError(f"the body must be a JSON object, not {brief(body)}", "body")
        self.engine, self.body = engine, {name: value for name, value in body.items() if value is not None}
        if self.body.get("tool_choice") == "none":
            self.body.pop("tools", None)
        for name, harmless in (_HARMLESS | {"best_of": [self.body.get("n", 1)]}).items():
            if name in self.body and self.body[name] not in harmless:
                raise InputError(f"{name} of {brief(self.body[name])} is not supported; leave it out", name)
        self.requests = self._requests(self.body.get("priority", 0), self.body.get("cache_salt"))

    @abstractmethod
    def _requests(self, priority: int, cache_salt: str | None) -> list[Request]: ...

    @abstractmethod
    def _choice(self, result: RequestOutput, output: CompletionOutput) -> Json: ...

    def _params(self, **overrides: Any) -> SamplingParams:
        given = {name: value for name, value in self.body.items() if name in _SAMPLING}
        if isinstance(biases := given.get("logit_bias"), Mapping):  # JSON's keys are strings
            given["logit_bias"] = {int(k) if re.fullmatch(r"-?[0-9]{1,18}", k) else k: v for k, v in biases.items()}
        if given.get("stop") == "":
            del given["stop"]
        return SamplingParams(**given | overrides)

    def _results(self) -> list[RequestOutput]:
        results = [request.result() for request in self.requests]
        for output in (output for result in results for output in result.outputs if output.finish_reason == "error"):
            raise HotloopError(str(output.stop_reason))
        return results

    def response(self, unique: str) -> Json:
        results = self._results()
        choices = [self._choice(result, output) for result in results for output in result.outputs]
        prompt = sum(len(result.prompt_token_ids) for result in results)
        generated = sum(len(output.token_ids) for result in results for output in result.outputs)
        return {
            "id": self.id_prefix + unique,
            "object": self.kind,
            "created": int(time.time()),
            "model": self.engine.checkpoint.name,
            "system_fingerprint": self.engine.checkpoint.fingerprint,
            "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": generated,
                "total_tokens": prompt + generated,
                "prompt_tokens_details": {"cached_tokens": sum(result.num_cached_tokens for result in results)},
            },
        }


class ChatCall(Call):
    kind, id_prefix = "chat.completion", "chatcmpl-"

    def _requests(self, priority: int, cache_salt: str | None) -> list[Request]:
        body, most = self.body, self.engine.runner.capacity.logprobs
        self._top = checks.integer("top_logprobs", body.get("top_logprobs", 0), 0, most)
        logprobs = checks.flag("logprobs", body.get("logprobs", self._top > 0))
        if self._top and not logprobs:
            raise InputError("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = body.get("max_tokens")
        if "max_completion_tokens" in body:
            limit = checks.integer("max_completion_tokens", body["max_completion_tokens"], 1, 2**63 - 1)
        params = self._params(max_tokens=limit, logprobs=self._top if logprobs else None)
        variables, messages = body.get("chat_template_kwargs", {}), body.get("messages")
        if not isinstance(variables, Mapping):
            raise InputError(f"chat_template_kwargs must be an object, not {brief(variables)}", "chat_template_kwargs")
        opening = checks.flag("add_generation_prompt", body.get("add_generation_prompt", True))
        plain: Any = [_without_developer(message) for message in messages] if isinstance(messages, list) else messages
        return [self.engine.chat_request(plain, params, opening, None, variables, priority, cache_salt)]

    def _choice(self, result: RequestOutput, output: CompletionOutput) -> Json:
        logprobs = None
        if output.logprobs is not None:
            content = [
                _chat_logprob(entry[token]) | {"top_logprobs": list(map(_chat_logprob, _likeliest(entry)[: self._top]))}
                for token, entry in zip(output.token_ids, output.logprobs, strict=True)
            ]
            logprobs = {"content": content, "refusal": None}
        message = {"role": "assistant", "content": output.text, "refusal": None}
        return {"message": message, "logprobs": logprobs, "finish_reason": output.finish_reason}


class CompletionCall(Call):
    kind, id_prefix = "text_completion", "cmpl-"

    def _requests(self, priority: int, cache_salt: str | None) -> list[Request]:
        body, given = self.body, self.body.get("prompt")
        self._echo = checks.flag("echo", body.get("echo", False))
        self._limit = checks.integer("max_tokens", body.get("max_tokens", 16), 0, 2**63 - 1)  # OpenAI's default
        logprobs = body.get("logprobs")
        params = self._params(
            max_tokens=max(self._limit, 1), logprobs=logprobs, prompt_logprobs=logprobs if self._echo else None
        )
        prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        if len(prompts) > MOST_PROMPTS:
            raise InputError(f"prompt holds {len(prompts)} prompts, and the limit is {MOST_PROMPTS}", "prompt")
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise InputError(f"prompt must be text, token ids, or a list of either, not {brief(given)}", "prompt")
        listed = [{"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt} for prompt in prompts]
        return [self.engine.intake.request(prompt, params, priority, cache_salt) for prompt in listed]

    def _results(self) -> list[RequestOutput]:
        results = super()._results()
        for result in results if not self._limit else ():  # the engine always draws a token
            result.outputs = [
                CompletionOutput(output.index, logprobs=output.logprobs and [], finish_reason="length")
                for output in result.outputs
            ]
        return results

    def _choice(self, result: RequestOutput, output: CompletionOutput) -> Json:
        tokenizer, text, tokens = self.engine.tokenizer, output.text, output.token_ids
        entries: list[Logprobs | None] = [*(result.prompt_logprobs or ()), *(output.logprobs or ())]
        if self._echo:
            text = (result.prompt or tokenizer.decode(result.prompt_token_ids, skip_special_tokens=False)) + text
            tokens = result.prompt_token_ids + tokens
        logprobs = None
        if output.logprobs is not None:
            pieces = [tokenizer.piece(token) for token in tokens]
            logprobs = {
                "tokens": pieces,
                "token_logprobs": [
                    entry and entry[token].logprob for token, entry in zip(tokens, entries, strict=True)
                ],
                # Where tokens read alike, the likeliest speaks for them.
                "top_logprobs": [entry and _by_text(entry) for entry in entries],
                "text_offset": list(accumulate(map(len, pieces), initial=0))[:-1],
            }
        return {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}


ROUTES: dict[str, type[Call]] = {"/v1/chat/completions": ChatCall, "/v1/completions": CompletionCall}


def _without_developer(message: object) -> object:
    """Few templates know OpenAI's newer name for the system."""
    return message | {"role": "system"} if isinstance(message, dict) and message.get("role") == "developer" else message


def _likeliest(entry: Logprobs) -> list[Logprob]:
    return sorted(entry.values(), key=lambda value: value.rank)


def _by_text(entry: Logprobs) -> dict[str, float]:
    found: dict[str, float] = {}
    for value in _likeliest(entry):
        found.setdefault(value.decoded_token, value.logprob)
    return found


def _chat_logprob(value: Logprob) -> Json:
    text = value.decoded_token
    return {"token": text, "logprob": value.logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

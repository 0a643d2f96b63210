"""A prompt and its sampling settings, checked against the model before any work is done."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np

from hotloop.abi.batch import Capacity
from hotloop.chat.generation_config import GenerationDefaults
from hotloop.chat.reasoning import Reasoning
from hotloop.core import checks
from hotloop.core.errors import ContextError, InputError, brief
from hotloop.core.json_config import Folder
from hotloop.outputs import CompletionOutput, Logprobs, RequestOutput
from hotloop.sampling_params import SamplingParams
from hotloop.tokenizer.token_rules import TokenRules
from hotloop.tokenizer.tokenizer import Tokenizer

Prompt: TypeAlias = str | Mapping[str, Any]


@dataclass(eq=False)
class Request:
    text: str | None
    tokens: list[int]
    params: SamplingParams
    max_tokens: int
    stop_tokens: frozenset[int]
    seed: int
    prompt_logprobs: list[Logprobs | None] | None
    unfinished: int  # choices
    priority: int = 0  # lower is sooner
    salt: bytes = b""  # only requests with equal salts share cached blocks
    grammar: str | None = None  # llguidance's, which every choice must follow
    thought_limit: tuple[int, int] | None = None  # after so many tokens, this one is drawn if the grammar allows it
    markers: frozenset[int] = frozenset()  # special tokens whose text is never skipped, since a parser reads it
    tenant: bytes = b""  # stands for the API key; tenants share no cached blocks, and get equal shares of the engine
    interactive: bool = True  # whether someone waits for its tokens, so that the steps beside it must be short
    reasoning: Reasoning | None = None  # in a chat whose answers may reason
    token_rules: TokenRules | None = None  # from the model's generation config
    grammar_prefix: str = ""  # the start of the answer, which is in the prompt, and which the grammar has to read first
    cached_tokens: int | None = None  # known once it has started
    pieces: list[CompletionOutput] = field(default_factory=list)  # all that its choices have produced, in order

    def result(self) -> RequestOutput:
        """Of a request that has finished."""
        choices: list[list[CompletionOutput]] = [[] for _ in range(self.params.n)]
        for piece in self.pieces:
            choices[piece.index].append(piece)
        outputs = []
        for index, pieces in enumerate(choices):
            last = pieces[-1]
            text, tokens = "".join(p.text for p in pieces), [token for p in pieces for token in p.token_ids]
            logprobs = None if last.logprobs is None else [entry for p in pieces for entry in p.logprobs or ()]
            outputs.append(CompletionOutput(index, text, tokens, logprobs, last.finish_reason, last.stop_reason))
        return RequestOutput(self.text, self.tokens, self.prompt_logprobs, outputs, self.cached_tokens or 0)


def _salt(given: object) -> bytes:
    if given is None:
        return b""
    if not isinstance(given, str) or not given:
        raise InputError(f"cache_salt must be a string that is not empty, not {brief(given)}", "cache_salt")
    return hashlib.sha256(given.encode(errors="surrogatepass")).digest()


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    defaults: GenerationDefaults
    capacity: Capacity

    @classmethod
    def read(cls, folder: Folder, capacity: Capacity, generation_config: str = "auto") -> Self:
        tokenizer = Tokenizer(folder)
        return cls(
            tokenizer, GenerationDefaults.read(folder, tokenizer, capacity.vocabulary, generation_config), capacity
        )

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        priority: int = 0,
        cache_salt: str | None = None,
        add_special_tokens: bool = True,
    ) -> Request:
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params must be SamplingParams, not {brief(params)}", "sampling_params")
        text, tokens = self._tokens(prompt, add_special_tokens)
        params, capacity = self.defaults.applied_to(params, len(tokens)), self.capacity
        checks.token_ids("logit_bias", params.logit_bias or (), capacity.vocabulary)
        stops = frozenset(checks.token_ids("stop_token_ids", params.stop_token_ids or (), capacity.vocabulary))
        for name in ("logprobs", "prompt_logprobs"):
            if (wanted := getattr(params, name) or 0) > capacity.logprobs:
                raise InputError(f"{name} is {wanted}, and the limit is {capacity.logprobs}; raise max_logprobs", name)
        if isinstance(prompt, Mapping) and prompt.get("cache_salt") is not None:
            cache_salt = prompt["cache_salt"]
        room = capacity.context - len(tokens)
        return Request(
            text,
            tokens,
            params,
            max_tokens=min(params.max_tokens or room, room),
            stop_tokens=stops if params.ignore_eos else stops | self.defaults.end_tokens,
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            prompt_logprobs=None if params.prompt_logprobs is None else [None],
            unfinished=params.n,
            priority=checks.integer("priority", priority, -(2**63), 2**63 - 1),
            salt=_salt(cache_salt),
            token_rules=self.defaults.token_rules,
        )

    def _tokens(self, prompt: Prompt, add_special_tokens: bool) -> tuple[str | None, list[int]]:
        given: Any = prompt.get("prompt_token_ids", prompt.get("prompt")) if isinstance(prompt, Mapping) else prompt
        text, context = None, self.capacity.context
        if isinstance(given, str) and not (isinstance(prompt, Mapping) and "prompt_token_ids" in prompt):
            # Tokenising megabytes only to refuse them would take seconds.
            if len(given) > 1 << 20 and (least := len(given) // self.tokenizer.longest_token) >= context:
                raise self.too_long(f"at least {least} tokens")
            text, given = str(given), self.tokenizer.encode(given, add_special_tokens) if given else []
        elif not isinstance(given, list | tuple | range) and not (isinstance(given, np.ndarray) and given.ndim == 1):
            raise InputError(f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {brief(prompt)}', "prompt")
        if len(given) == 0:
            raise InputError("the prompt is empty; give at least one token", "prompt")
        if len(given) >= context:
            raise self.too_long(f"{len(given)} tokens", len(given))
        return text, checks.token_ids("prompt", given, self.capacity.vocabulary)

    def too_long(self, size: str, tokens: int | None = None) -> InputError:
        return ContextError(
            f"the prompt has {size}, but the maximum context length is {self.capacity.context} tokens, "
            "the answer included; shorten the prompt",
            "prompt",
            None if tokens is None else (tokens, self.capacity.context),
        )

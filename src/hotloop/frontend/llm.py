"""The Python API."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from types import TracebackType
from typing import Any, Self

from hotloop.config import EngineOptions
from hotloop.core.errors import InputError, brief
from hotloop.core.logging import progress, warn
from hotloop.engine.core import Engine
from hotloop.engine.request import Prompt, Request
from hotloop.outputs import CompletionOutput, RequestOutput
from hotloop.sampling_params import SamplingParams

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None


class LLM:
    """A model, compiled in this process. `model` is a hub id, a folder, a GGUF file or `hub/repo:Q4_K_M`.

    Any number of threads may use one `LLM`; their requests share its steps.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        threads: int | None = None,
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        kv_cache_tokens: int | None = None,
        kv_swap_gb: float | None = None,
        enable_prefix_caching: bool = True,
        max_model_len: int | None = None,
        max_num_seqs: int = EngineOptions.max_num_seqs,
        max_num_batched_tokens: int = EngineOptions.max_num_batched_tokens,
        max_logprobs: int = EngineOptions.max_logprobs,
        speculative: str | os.PathLike[str] = EngineOptions.speculative,
        generation_config: str = "auto",
        target: str | None = None,
        fusion: bool = True,
        tensor_parallel_size: int = 1,
        context_parallel_size: int = 1,
        enable_expert_parallel: bool = False,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a hub id or a path, not {brief(model)}", "model")
        options = EngineOptions(
            device=device,
            threads=threads,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
            kv_cache_tokens=kv_cache_tokens,
            kv_swap_gb=kv_swap_gb,
            enable_prefix_caching=enable_prefix_caching,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            max_logprobs=max_logprobs,
            speculative=speculative,  # type: ignore[arg-type]
            generation_config=generation_config,
            target=target,
            fusion=fusion,
            tensor_parallel_size=tensor_parallel_size,
            context_parallel_size=context_parallel_size,
            enable_expert_parallel=enable_expert_parallel,
        )
        self._engine = Engine(os.fspath(model), options)
        self._finalizer = weakref.finalize(self, self._engine.close)

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._engine.model.capacity.context

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Priority = None,
    ) -> list[RequestOutput]:
        """Continues each prompt: a string, or `{"prompt_token_ids": [...]}`. Results are in the prompts' order."""
        single = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
        listed: list[Any] = [prompts] if single else list(prompts)
        return self._complete(
            _requests(listed, sampling_params, priority, self._engine.input_processor.request), use_tqdm
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: Priority = None,
        cache_salt: str | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""

        def request(conversation: Conversation, params: SamplingParams, urgency: int) -> Request:
            return self._engine.chat_request(
                conversation, params, add_generation_prompt, tools, chat_template_kwargs, urgency, cache_salt
            )

        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: list[Any] = list(messages) if several else [messages]
        return self._complete(_requests(conversations, sampling_params, priority, request), use_tqdm)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> Generator[CompletionOutput, None, None]:
        """Yields a piece for each new token of a prompt or a conversation. Closing the generator ends the work."""
        params = SamplingParams() if sampling_params is None else sampling_params
        if getattr(params, "prompt_logprobs", None) is not None:
            raise InputError("a stream has no place for prompt_logprobs; use generate or chat", "prompt_logprobs")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._stream(self._engine.chat_request(prompt, params, priority=priority, cache_salt=cache_salt))
        return self._stream(self._engine.input_processor.request(prompt, params, priority, cache_salt))  # type: ignore[arg-type]

    def _stream(self, request: Request) -> Generator[CompletionOutput, None, None]:
        """A method, so that a stream keeps its `LLM` alive."""
        yield from self._engine.stream(request)

    def _complete(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        shown = use_tqdm and len(requests) > 1
        with progress("generating", len(requests), announce=False) if shown else nullcontext(None) as advance:
            with closing(self._engine.complete(requests)) as finished:
                for _ in finished:
                    if advance:
                        advance(1)
        results = [request.result() for request in requests]
        for output in (output for result in results for output in result.outputs if output.finish_reason == "error"):
            warn(f"a request failed: {output.stop_reason}")
        return results

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached block of this model, on disk too. While requests hold blocks, returns False instead."""
        return self._engine.reset_cache()

    def close(self) -> None:
        """Saves the prefix cache, and frees the model's threads, code and memory."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()


def _one_each(name: str, given: object, count: int) -> Sequence[Any]:
    each = given if isinstance(given, list | tuple) else [given] * count
    if len(each) != count:
        raise InputError(f"there are {count} prompts, but {len(each)} {name}", name)
    return each


def _requests(
    prompts: list[Any], params: Params, priority: Priority, make: Callable[[Any, SamplingParams, int], Request]
) -> list[Request]:
    """Checks every prompt before any runs, so a bad one wastes no work."""
    settings = _one_each("sampling_params", params, len(prompts))
    priorities = _one_each("priority", 0 if priority is None else priority, len(prompts))
    requests = []
    for index, (prompt, own, urgency) in enumerate(zip(prompts, settings, priorities, strict=True)):
        try:
            requests.append(make(prompt, SamplingParams() if own is None else own, urgency))
        except InputError as error:
            raise InputError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error), error.param) from None
    return requests

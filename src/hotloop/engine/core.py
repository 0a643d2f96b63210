"""Owns the device, the runner and the scheduler. Whichever caller is waiting for tokens runs the next step."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from hotloop.config import EngineOptions
from hotloop.core.errors import HotloopError
from hotloop.engine.request import InputProcessor, Request
from hotloop.engine.scheduler import Scheduler
from hotloop.engine.startup import LoadedModel
from hotloop.loader.checkpoint import Checkpoint
from hotloop.outputs import CompletionOutput
from hotloop.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hotloop.chat.template import ChatTemplate
    from hotloop.structured_output.matcher import GrammarBackend, GrammarMatcher


class Engine:
    def __init__(self, model: str | Checkpoint, options: EngineOptions) -> None:
        self.model = loaded = LoadedModel(model, options)
        self.input_processor = InputProcessor(loaded.tokenizer, loaded.defaults, loaded.capacity)
        self.scheduler = Scheduler(
            loaded.capacity,
            loaded.tokenizer,
            loaded.execute,
            loaded.kv_cache,
            self._matcher,
            loaded.speculation,
            loaded.even_keys,
        )
        self._lock = threading.RLock()  # which, unlike a plain lock, knows its owner
        # Changes wait here for the next step. The garbage collector can end a stream in the middle of one, and a
        # caller should not queue for the lock only to hand in its request.
        self._arrived: deque[Request] = deque()
        self._abandoned: list[Request] = []
        self._closing = self._closed = False

    @cached_property
    def template(self) -> "ChatTemplate":
        from hotloop.chat.template import ChatTemplate  # Jinja is slow to import

        return ChatTemplate(self.model.checkpoint.folder, self.model.tokenizer)

    @cached_property
    def grammars(self) -> "GrammarBackend":
        from hotloop.structured_output.matcher import GrammarBackend

        known = max(self.model.tokenizer.vocabulary().values()) + 1
        return GrammarBackend(
            self.model.checkpoint.folder,
            self.model.checkpoint.vocabulary,
            known,
            self.input_processor.defaults.end_tokens,
        )

    def _matcher(self, request: Request) -> "GrammarMatcher":
        assert request.grammar
        return self.grammars.matcher(request.grammar, request.thought_limit, request.grammar_prefix, request.tenant)

    def chat_request(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> Request:
        from hotloop.chat.messages import prompt_as_given
        from hotloop.chat.parser_config import parser_config_after

        text = prompt_as_given(self.template, messages, add_generation_prompt, tools, variables)
        # The template writes its own BOS, if the model has one.
        request = self.input_processor.request(text, params, priority, cache_salt, add_special_tokens=False)
        request.reasoning = parser_config_after(
            text, self.template.source(bool(tools)), self.model.tokenizer
        ).reasoning()
        return request

    def stream(self, request: Request) -> Generator[CompletionOutput, None, None]:
        with self.submitted([request]):
            yield from self.pieces(request)

    def pieces(self, request: Request) -> Iterator[CompletionOutput]:
        """Of a request that has been submitted."""
        taken = 0
        while request.unfinished or taken < len(request.pieces):
            if taken < len(request.pieces):
                yield request.pieces[taken]
                taken += 1
            else:
                self._step_for(request, taken)

    def complete(self, requests: Sequence[Request]) -> Generator[Request, None, None]:
        """Runs the requests together, and yields them in order as they finish."""
        with self.submitted(requests):
            for request in requests:
                while request.unfinished:
                    self._step_for(request, len(request.pieces))
                yield request

    def as_finished(self, requests: Iterator[Request]) -> Generator[Request, None, None]:
        """Yields each as soon as it finishes. Takes no more from `requests` than it needs to keep the steps full."""
        window: list[Request] = []
        try:
            while True:
                for request in islice(requests, 2 * self.model.capacity.sequences - len(window)):
                    request.interactive = False
                    window.append(request)
                    self._arrived.append(request)
                if not window:
                    return
                self._step_for(window[0], len(window[0].pieces))
                for request in [request for request in window if not request.unfinished]:
                    window.remove(request)
                    yield request
        finally:
            self._abandoned.extend(window)

    @contextmanager
    def submitted(self, requests: Sequence[Request]) -> Iterator[None]:
        """Requests that are unfinished when the block ends are dropped. Nobody waits for single tokens of several."""
        for request in requests:
            request.interactive = len(requests) == 1
        try:
            self._arrived.extend(requests)
            yield
        finally:
            self._abandoned.extend([request for request in requests if request.unfinished])

    def progress(self) -> object:
        """Returns a value that keeps changing while the engine works, even within a long step. Any thread may ask."""
        return self.scheduler.steps, self.model.progress()

    def reset_cache(self, tenant: bytes | None = None) -> bool:
        with self._lock:
            self._take_changes()
            return self.scheduler.reset_cache(tenant)

    def _step_for(self, request: Request, pieces: int) -> None:
        """Runs a step, or waits until another thread's steps have brought the request something new."""
        try:
            while not self._lock.acquire(timeout=0.005):  # the lock is not fair, so look up now and then
                if len(request.pieces) != pieces or not request.unfinished:
                    return
            if self._arrived or self._abandoned or self._closing:
                self._take_changes()
            if request.unfinished:
                self.scheduler.step()
        finally:
            try:  # noqa: SIM105  (calling Python code here would let an interrupt skip the release)
                self._lock.release()
            except RuntimeError:  # this thread never got it
                pass
            if self._closing:
                self.close()

    def _take_changes(self) -> None:
        """Each leaves its queue only once it is applied, and applying it twice does no harm."""
        if self._closing:
            raise HotloopError("this LLM is closed")
        abandoned = self._abandoned.copy()  # first, so that each of these has already arrived
        while self._arrived:
            self.scheduler.add(self._arrived[0])
            self._arrived.popleft()
        if abandoned:
            self.scheduler.abort(abandoned)
            del self._abandoned[: len(abandoned)]

    def close(self) -> None:
        """Returns once the prefix cache is on disk."""
        self._closing = True
        self.model.abort()
        if self._lock._is_owned():  # type: ignore[attr-defined]
            return  # This is a signal handler in the midst of a step, which closes the engine as it ends.
        with self._lock:
            try:
                if not self._closed:
                    self._closed = True
                    self.scheduler.close()
            finally:
                self.model.close()

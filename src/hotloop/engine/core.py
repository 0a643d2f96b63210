"""Owns the device, the runner and the scheduler. Whichever caller is waiting for tokens runs the next step."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from hotloop.abi.batch import Batch, Sampled
from hotloop.chat.generation_config import GenerationDefaults
from hotloop.config import EngineOptions
from hotloop.core.errors import HotloopError
from hotloop.core.logging import warn
from hotloop.device.device import Device
from hotloop.device.select import open_device
from hotloop.engine.request import InputProcessor, Request
from hotloop.engine.scheduler import Scheduler
from hotloop.executor.kv_cache import open_kv_cache
from hotloop.executor.model_runner import ModelRunner
from hotloop.graph.cost import even_keys
from hotloop.loader.checkpoint import Checkpoint
from hotloop.outputs import CompletionOutput
from hotloop.sampling_params import SamplingParams
from hotloop.spec_decode.opening import open_speculation
from hotloop.tokenizer.tokenizer import Tokenizer
from hotloop.weights.packed_file import Watch

if TYPE_CHECKING:
    from hotloop.chat.template import ChatTemplate
    from hotloop.structured_output.matcher import GrammarBackend, GrammarMatcher


def _suits(gpu: Device, checkpoint: Checkpoint) -> bool:
    from hotloop.executor.gpu_check import is_trusted

    if checkpoint.options.ranks > 1:
        from hotloop.executor.multiproc import too_few_gpus

        obstacle = too_few_gpus(checkpoint.options)
    else:
        obstacle = checkpoint.obstacle(gpu)
    if obstacle:
        warn(f"using the CPU rather than {gpu.properties.name}, because {obstacle}")
    return not obstacle and is_trusted(gpu)


class Engine:
    def __init__(self, model: str, options: EngineOptions) -> None:
        with ExitStack() as resources:
            find = cache(partial(Checkpoint, model, options))  # a wrong device should not wait for a download
            # Ranks have threads of their own, and take the GPUs in order.
            threads, first = (options.threads, None) if options.ranks == 1 else (None, 0)
            device = open_device(options.device, threads, options.target, lambda gpu: _suits(gpu, find()), first)
            self.device = resources.enter_context(device)
            self.checkpoint = checkpoint = find()
            self.workers = None
            if options.ranks > 1:
                from hotloop.executor.multiproc import MultiprocExecutor, start_workers

                self.workers = resources.enter_context(closing(start_workers(options)))
            self.tokenizer = Tokenizer(checkpoint.folder)
            defaults = GenerationDefaults.read(
                checkpoint.folder, self.tokenizer, checkpoint.vocabulary, options.generation_config
            )
            self.runner: ModelRunner | MultiprocExecutor
            if self.workers:
                self.runner = MultiprocExecutor(self.workers, checkpoint, self.device, self.tokenizer)
                open_kv = self.runner.open_kv_cache
            else:
                self.runner, origin = checkpoint.start(self.device, self.tokenizer)
                open_kv = partial(open_kv_cache, self.runner, origin, options)
            capacity = self.runner.capacity
            self.input_processor = InputProcessor(self.tokenizer, defaults, capacity)
            speculation, kv = open_speculation(checkpoint, self.tokenizer, self.runner.program, self.device), open_kv()
            self._watch = None
            if checkpoint.packed_path and not device.properties.target.is_gpu:  # A GPU has its own copy.
                with suppress(FileNotFoundError):  # The cache was cleared, so nothing can reach the file any more.
                    self._watch = resources.enter_context(closing(Watch(checkpoint.packed_path)))
            self.scheduler = Scheduler(
                capacity, self.tokenizer, self._run, kv, self._matcher, speculation, even_keys(self.runner.program)
            )
            resources.callback(self.scheduler.close)
            self._resources = resources.pop_all()
        self._lock = threading.RLock()  # which, unlike a plain lock, knows its owner
        # Changes wait here for the next step. The garbage collector can end a stream in the middle of one, and a
        # caller should not queue for the lock only to hand in its request.
        self._arrived: deque[Request] = deque()
        self._abandoned: list[Request] = []
        self._closing = False

    @property
    def own_runner(self) -> ModelRunner:
        """For timing its plan, which takes an engine with no ranks."""
        assert isinstance(self.runner, ModelRunner)
        return self.runner

    @cached_property
    def template(self) -> "ChatTemplate":
        from hotloop.chat.template import ChatTemplate  # Jinja is slow to import

        return ChatTemplate(self.checkpoint.folder, self.tokenizer)

    @cached_property
    def grammars(self) -> "GrammarBackend":
        from hotloop.structured_output.matcher import GrammarBackend

        known = max(self.tokenizer.vocabulary().values()) + 1
        return GrammarBackend(
            self.checkpoint.folder, self.checkpoint.vocabulary, known, self.input_processor.defaults.end_tokens
        )

    def _run(self, batch: Batch) -> list[Sampled]:
        """A step's tokens and KV count only if the weights were still whole at its end."""
        samples = self.runner.run(batch)
        if self._watch:
            self._watch.verify()
        return samples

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
        request.reasoning = parser_config_after(text, self.template.source(bool(tools)), self.tokenizer).reasoning()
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
                for request in islice(requests, 2 * self.runner.capacity.sequences - len(window)):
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
        return self.scheduler.steps, self.device.progress(), self.workers and self.workers.progress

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
        self.runner.abort()
        if self._lock._is_owned():  # type: ignore[attr-defined]
            return  # This is a signal handler in the midst of a step, which closes the engine as it ends.
        with self._lock:
            self._resources.close()

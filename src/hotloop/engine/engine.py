"""Owns the device, the runner and the scheduler. Whichever caller is waiting for tokens runs the next step."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hotloop.core.errors import HotloopError
from hotloop.core.outputs import CompletionOutput
from hotloop.core.sampling import SamplingParams
from hotloop.core.settings import EngineOptions
from hotloop.device.select import open_device
from hotloop.engine.loader import Checkpoint
from hotloop.engine.request import Intake, Request
from hotloop.engine.scheduler import Scheduler
from hotloop.text.defaults import GenerationDefaults
from hotloop.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from hotloop.text.chat import ChatTemplate


class Engine:
    def __init__(self, model: str, options: EngineOptions) -> None:
        self.device = open_device(options.device, options.threads, options.target)
        try:
            self.checkpoint = checkpoint = Checkpoint(model, options)
            self.tokenizer = Tokenizer(checkpoint.folder)
            defaults = GenerationDefaults.read(checkpoint.folder, self.tokenizer, checkpoint.vocabulary)
            self.runner = checkpoint.start(self.device)
        except BaseException:
            self.device.close()
            raise
        self.intake = Intake(self.tokenizer, defaults, self.runner.capacity)
        self.scheduler = Scheduler(self.runner.capacity, self.tokenizer, self.runner.run)
        self._lock = threading.Lock()
        # Changes wait here for the next step. The garbage collector can end a stream in the middle of one, and a
        # caller should not queue for the lock only to hand in its request.
        self._arrived: deque[Request] = deque()
        self._abandoned: deque[Request] = deque()
        self._closed = False

    @cached_property
    def template(self) -> "ChatTemplate":
        from hotloop.text.chat import ChatTemplate  # Jinja is slow to import

        return ChatTemplate(self.checkpoint.folder)

    def chat_request(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Request:
        # The template writes its own BOS, if the model has one.
        text = self.template.render(messages, add_generation_prompt, tools, variables)
        return self.intake.request(text, params, add_special_tokens=False)

    def stream(self, request: Request) -> Generator[CompletionOutput, None, None]:
        with self.submitted([request]):
            yield from self.pieces(request)

    def pieces(self, request: Request) -> Iterator[CompletionOutput]:
        """Of a request that has been submitted."""
        while request.unfinished or request.pieces:
            if request.pieces:
                yield request.pieces.popleft()
            else:
                self._step_for(request, 0)

    def complete(self, requests: Sequence[Request]) -> Generator[Request, None, None]:
        """Runs the requests together, and yields them in order as they finish."""
        with self.submitted(requests):
            for request in requests:
                while request.unfinished:
                    self._step_for(request, len(request.pieces))
                yield request

    @contextmanager
    def submitted(self, requests: Sequence[Request]) -> Iterator[None]:
        """Requests that are unfinished when the block ends are dropped."""
        try:
            self._arrived.extend(requests)
            yield
        finally:
            self._abandoned.extend([request for request in requests if request.unfinished])

    def _step_for(self, request: Request, pieces: int) -> None:
        """Runs a step, or waits until another thread's steps have brought the request something new."""
        while not self._lock.acquire(timeout=0.005):  # the lock is not fair, so look up now and then
            if len(request.pieces) != pieces or not request.unfinished:
                return
        try:
            if self._closed:
                raise HotloopError("this LLM is closed")
            abandoned = {self._abandoned.popleft() for _ in range(len(self._abandoned))} if self._abandoned else None
            while self._arrived:
                self.scheduler.add(self._arrived.popleft())
            if abandoned:
                self.scheduler.abort(abandoned)
            if request.unfinished:
                self.scheduler.step()
        finally:
            self._lock.release()

    def close(self) -> None:
        self._closed = True
        self.device.close()

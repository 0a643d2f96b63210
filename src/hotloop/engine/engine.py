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
        self._lock = threading.RLock()  # which, unlike a plain lock, knows its owner
        # Changes wait here for the next step. The garbage collector can end a stream in the middle of one, and a
        # caller should not queue for the lock only to hand in its request.
        self._arrived: deque[Request] = deque()
        self._abandoned: list[Request] = []
        self._in_step = self._closed = False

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
        try:
            while not self._lock.acquire(timeout=0.005):  # the lock is not fair, so look up now and then
                if len(request.pieces) != pieces or not request.unfinished:
                    return
            if self._closed:
                raise HotloopError("this LLM is closed")
            # Ctrl-C can land on any line. Rather than guard each, start afresh after a step that did not end.
            if self._in_step:
                self.scheduler.restart()
            self._in_step = True
            if self._arrived or self._abandoned:
                self._take_changes()
            if request.unfinished:
                self.scheduler.step()
            self._in_step = False
        finally:
            try:  # noqa: SIM105  (calling Python code here would let an interrupt skip the release)
                self._lock.release()
            except RuntimeError:  # this thread never got it
                pass

    def _take_changes(self) -> None:
        """Each leaves its queue only once it is applied, and applying it twice does no harm."""
        abandoned = self._abandoned.copy()  # first, so that each of these has already arrived
        while self._arrived:
            self.scheduler.add(self._arrived[0])
            self._arrived.popleft()
        if abandoned:
            self.scheduler.abort(set(abandoned))
            del self._abandoned[: len(abandoned)]

    def close(self) -> None:
        self._closed = True
        self.device.close()

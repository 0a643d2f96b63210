"""Decides what each step computes. Sequences start in order of arrival, and join and leave at any step."""

from collections import deque
from collections.abc import Callable, Collection

from hotloop.core.batch import Batch, Capacity, Sampled
from hotloop.engine.request import Request
from hotloop.engine.sequence import Sequence
from hotloop.kv.pages import PagePool
from hotloop.text.tokenizer import Tokenizer


class Scheduler:
    def __init__(self, capacity: Capacity, tokenizer: Tokenizer, run: Callable[[Batch], list[Sampled]]) -> None:
        self._capacity, self._tokenizer, self._run = capacity, tokenizer, run
        self._requests: dict[Request, None] = {}  # unfinished, in order of arrival
        self.restart()

    def restart(self) -> None:
        """Forgets all but the requests and what they were given. Recomputing the rest gives the same bits."""
        self.pool = PagePool(self._capacity.pages)
        self._waiting: deque[tuple[Request, int]] = deque()
        self._running: list[Sequence] = []
        for request in self._requests:
            self._enqueue(request)
        self._requests = {request: None for request in self._requests if request.unfinished}

    def add(self, request: Request) -> None:
        if request not in self._requests:
            self._requests[request] = None
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        ended = {piece.index for piece in request.pieces if piece.finish_reason}
        request.unfinished = request.params.n - len(ended)
        self._waiting.extend((request, index) for index in range(request.params.n) if index not in ended)

    def abort(self, requests: Collection[Request]) -> None:
        self._waiting = deque(entry for entry in self._waiting if entry[0] not in requests)
        self._retire([sequence for sequence in self._running if sequence.request in requests])
        for request in requests:
            self._requests.pop(request, None)

    def step(self) -> None:
        batch, pool, running = Batch(self._capacity), self.pool, self._running
        members = []
        # Older sequences come first, so those that decode are served before a later prompt takes the budget.
        index = 0
        while len(batch.tokens) < self._capacity.tokens and (index < len(running) or self._admit()):
            sequence, first = running[index], batch.sample_count
            if count := sequence.join(batch, pool):
                members.append((sequence, count, first, batch.sample_count))
            index += 1

        samples = self._run(batch)
        ended = []
        for sequence, count, first, stop in members:
            sequence.advance(count, samples[first:stop])
            if sequence.finished:
                ended.append(sequence)
        self._retire(ended)

    def _admit(self) -> bool:
        if not self._waiting or len(self._running) == self._capacity.sequences:
            return False
        if not self.pool.promise(self._waiting[0][0].most_pages):
            return False
        self._running.append(Sequence(*self._waiting.popleft(), self._tokenizer))
        return True

    def _retire(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            request = sequence.request
            self._running.remove(sequence)
            self.pool.release(sequence.pages, request.most_pages)
            request.unfinished -= 1
            if not request.unfinished:
                del self._requests[request]

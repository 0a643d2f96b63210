"""`hotloop batch`."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO

from hotloop.batch.lines import Line, read_lines
from hotloop.batch.results import Fingerprints, Results
from hotloop.config import EngineOptions, RequestLimits
from hotloop.core.errors import CheckpointError, HotloopError, InputError, brief, reason
from hotloop.core.logging import notice, progress, warn
from hotloop.engine.core import Engine
from hotloop.engine.request import Request
from hotloop.kv.block_pool import Tier
from hotloop.loader.checkpoint import open_checkpoint
from hotloop.loader.resolve import resolve_config
from hotloop.server.model import ServedModel
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.errors import error_body, status_of
from hotloop.server.protocols.routes import PROTOCOLS

_SHOWN_ERRORS = 5
LINES_FAILED = 3  # the exit status of a run that reached its end, but has no answer to any line


def run_batch(source: Path, output: Path, model: str, options: EngineOptions) -> int:
    """Returns the exit status."""
    with ExitStack() as resources:
        file = _open_input(source, output, resources)
        keys = dict.fromkeys(line.key for line in read_lines(file))
        checkpoint = open_checkpoint(model)
        config = resolve_config(checkpoint, options).model
        fingerprint = checkpoint.fingerprint(config)
        fingerprints = Fingerprints(fingerprint, checkpoint.sampled_fingerprint(config))
        results = resources.enter_context(closing(Results(output, keys, fingerprints)))
        left = sum(not results.is_answered(key) for key in keys)
        if left < len(keys):
            notice(f"resuming: {len(keys) - left} of {len(keys)} lines are already answered")
        if left:
            engine = resources.enter_context(closing(Engine(checkpoint, options)))
            if engine.model.fingerprint != fingerprint:
                raise CheckpointError(f"{model} changed while it was being loaded; run the command again")
            served = ServedModel([model, "*"], checkpoint.folder, engine.input_processor, fingerprint, RequestLimits())
            resources.callback(served.close)
            with progress("answering 1 line" if left == 1 else f"answering {left} lines", left) as advance:
                summary = _Run(engine, served, results, advance).answer(read_lines(file))
            notice(summary)
        elif not keys:
            notice(f"{source} holds no requests")
        results.put_in_order(keys)
        return LINES_FAILED if keys and not any(map(results.is_answered, keys)) else 0


def _open_input(source: Path, output: Path, resources: ExitStack) -> BinaryIO:
    """A copy, since it is read twice, and may be a pipe or change meanwhile."""
    try:
        file = resources.enter_context(open(0, "rb") if str(source) == "-" else source.open("rb"))  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot read {source}: {reason(error)}", "input") from error
    if source.is_file() and output.is_file() and source.samefile(output):
        raise InputError(f"{output} is the input too; give another output file", "output")
    copy = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    return copy


class _Run:
    def __init__(self, engine: Engine, model: ServedModel, results: Results, advance: Callable[[int], None]) -> None:
        self._engine, self._model, self._results, self._advance = engine, model, results, advance
        self._calls: dict[Request, tuple[Line, Protocol[Any]]] = {}
        self._unfinished: Counter[Protocol[Any]] = Counter()
        self._answered = self._failed = self._generated = 0

    def answer(self, lines: Iterator[Line]) -> str:
        """Returns a summary."""
        start = time.perf_counter()
        with closing(self._engine.as_finished(self._requests(lines))) as finished:
            for request in finished:
                line, call = self._calls.pop(request)
                self._generated += len(request.pieces)
                self._unfinished[call] -= 1
                if not self._unfinished[call]:
                    del self._unfinished[call]
                    self._respond(line, call)
        seconds, hits = time.perf_counter() - start, self._engine.scheduler.cache.manager.hits
        return (
            f"{self._answered} answered and {self._failed} failed in {seconds:.1f} s; "
            f"{self._generated} tokens generated at {self._generated / seconds:.1f}/s; "
            f"cache hits: {hits.rate(Tier.FAST):.0%} in memory, {hits.rate(Tier.SLOW):.0%} on disk"
        )

    def _requests(self, lines: Iterator[Line]) -> Iterator[Request]:
        used = set(self._results.answered_ids)
        for line in lines:
            if self._results.is_answered(line.key):
                continue
            try:
                if (route := line.route()) not in PROTOCOLS:
                    raise InputError(
                        f"url must be one of {', '.join(PROTOCOLS)}, not {brief(line.fields.get('url'))}", "url"
                    )
                if line.custom_id in used:
                    raise InputError(f"custom_id {brief(line.custom_id)} is used twice; make it unique", "custom_id")
                call = self._call(route, line)
            except HotloopError as error:
                self._fail(line, error)
                continue
            used.add(line.custom_id)
            self._unfinished[call] = len(call.requests)
            self._calls |= dict.fromkeys(call.requests, (line, call))
            yield from call.requests

    def _call(self, route: str, line: Line) -> Protocol[Any]:
        call = PROTOCOLS[route](self._model, line.fields.get("body"), line.key)
        if call.body.stream:
            raise InputError("stream of True is not supported in a batch; leave it out", "stream")
        if call.untried:
            _ = self._engine.grammars  # a tokenizer that allows none fails this line alone
            self._model.try_grammar(*call.untried)
        return call

    def _respond(self, line: Line, call: Protocol[Any]) -> None:
        try:
            for position, request in enumerate(call.requests):
                for piece in request.pieces:
                    call.take(position, piece)
            body = call.response() | {"system_fingerprint": self._model.fingerprint}
        except HotloopError as error:
            self._fail(line, error)
        else:
            self._results.add(line, 200, body)
            self._answered += 1
            self._advance(1)

    def _fail(self, line: Line, error: HotloopError) -> None:
        self._results.add(line, status_of(error), error_body(error))
        self._failed += 1
        self._advance(1)
        if self._failed <= _SHOWN_ERRORS:
            warn(f"line {line.number}: {error}")

"""Times every tiling that is on offer within the model's own plan, where each call meets the caches that it will."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from statistics import median
from typing import NamedTuple, TypeVar

from hotloop.abi.batch import PAGE_TOKENS, Capacity, even_pools
from hotloop.core.logging import progress
from hotloop.core.sizes import ceil_div
from hotloop.device.tuning import Tuned
from hotloop.engine.core import Engine
from hotloop.graph.backend import backend_for
from hotloop.graph.binding import Binding
from hotloop.graph.lower import by_name, lower
from hotloop.graph.lowering import ConfigSelector
from hotloop.graph.program import KernelCall
from hotloop.kernels.operations import AttentionOperation, MatmulOperation
from hotloop.profiling.benchmark import load_step
from hotloop.profiling.roofline import StepShape

_ROUNDS = 5
_GAIN = 0.98  # a tiling must take less than this share of the rule's time, or the difference may be noise
_LONG_STEP, _LONG_CALLS = 64, 3  # a step of more tokens is bound by arithmetic, so a few layers tell as much as all
_DEPTH = 1024  # of the keys that attention is timed on
_T = TypeVar("_T")


class Result(NamedTuple):
    """One operation, timed afresh after the choice. It is called that many times in a step of that shape."""

    shape: StepShape
    operation: str
    calls: int
    rule: Tuned
    tuned: Tuned

    @property
    def best(self) -> Tuned:
        """A choice that did not win again is dropped."""
        return (
            self.tuned
            if self.tuned.tiling != self.rule.tiling and self.tuned.seconds < self.rule.seconds
            else self.rule
        )


class Tuner:
    def __init__(self, engine: Engine) -> None:
        """The table serves every later run, so the engine's own limits play no part."""
        self._engine, (*short, long) = engine, backend_for(engine.model.device.properties.target).row_ranges
        depth, max_num_seqs = min(_DEPTH, engine.model.checkpoint.context), short[-1].typical
        prompt, pages = min(long.typical, depth), ceil_div(depth, PAGE_TOKENS)
        pools = even_pools(engine.model.checkpoint.groups, pages, max_num_seqs)
        self._capacity = Capacity(
            long.typical, max_num_seqs, max_num_seqs, depth, vocabulary=engine.model.checkpoint.vocabulary, **pools
        )
        # Short steps are of decoding sequences, whose every token has logits.
        self._shapes = [*(StepShape(1, 0, rows.typical) for rows in short), StepShape(prompt, depth - prompt)]
        self._offered = 1

    def run(self) -> list[Result]:
        pickers = [self._nth(0)]
        self._bind(pickers[0]).close()
        pickers += [self._nth(n) for n in range(1, self._offered)]
        with progress("tuning", (len(pickers) + 2) * _ROUNDS * len(self._shapes)) as advance:
            best = {}
            for _, operation, _, timed in self._race(pickers, advance):
                quickest = min(timed, key=lambda tuned: tuned.seconds)
                best[operation] = (quickest if quickest.seconds < _GAIN * timed[0].seconds else timed[0]).tiling
            final = self._race([pickers[0], by_name(best)], advance)
            return [Result(shape, operation, calls, *timed) for shape, operation, calls, timed in final]

    def _nth(self, n: int) -> ConfigSelector:
        def pick(operation: str, tilings: Sequence[_T]) -> _T:
            self._offered = max(self._offered, len(tilings))
            return tilings[n % len(tilings)]

        return pick

    def _bind(self, pick: ConfigSelector) -> Binding:
        checkpoint, device = self._engine.model.checkpoint, self._engine.model.device
        graph = checkpoint.graph(device.properties.target)
        program = lower(graph, checkpoint.matrices, self._capacity, device.properties, pick)
        return Binding(program, device, self._engine.model.own_runner.weights)

    def _race(
        self, pickers: list[ConfigSelector], advance: Callable[[int], None]
    ) -> Iterator[tuple[StepShape, str, int, list[Tuned]]]:
        """Yields each operation with its number of calls, and what each picker's tiling took. The pickers alternate."""
        seen: set[str] = set()
        for shape in self._shapes:
            times: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in pickers])
            names: dict[tuple[str, int], str] = {}
            calls: Counter[str] = Counter()
            for _ in range(_ROUNDS):
                for index, pick in enumerate(pickers):
                    with closing(self._bind(pick)) as binding:
                        calls = Counter(s.operation for s in binding.program.calls if shape.runs(s, binding.program))
                        for step, seconds in self._time(binding, shape):
                            assert isinstance(step.kernel, MatmulOperation | AttentionOperation)
                            if isinstance(step.kernel, MatmulOperation) or shape == self._shapes[-1]:
                                times[step.operation][index].append(seconds)
                                names[step.operation, index] = str(step.kernel.tiling)
                    advance(1)
            for operation, taken in times.items():
                if operation not in seen:  # a prefill has only one row of logits
                    seen.add(operation)
                    yield (
                        shape,
                        operation,
                        calls[operation],
                        [Tuned(names[operation, n], median(own)) for n, own in enumerate(taken)],
                    )

    def _time(self, binding: Binding, shape: StepShape) -> Iterator[tuple[KernelCall, float]]:
        steps, taken = [], Counter[str]()
        for step in binding.program.calls:
            taken[step.operation] += 1
            spared = shape.tokens > _LONG_STEP and step.operation and taken[step.operation] > _LONG_CALLS
            if shape.runs(step, binding.program) and not spared:
                steps.append(step)
        load_step(binding, shape)
        with closing(binding.device.plan([binding.call(step) for step in steps])) as plan:
            plan.run()  # touches the new arena's pages
            for step, timing in zip(steps, plan.profile(), strict=True):
                if step.operation:
                    yield step, timing.seconds

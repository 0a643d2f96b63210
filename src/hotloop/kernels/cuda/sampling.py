"""Runs the sampler with a block of threads on each row. It replaces the two stages that go token by token."""

from collections.abc import Callable
from operator import add

from hotloop.abi.batch import ResultField
from hotloop.abi.batch import SampleField as Field
from hotloop.kernels import sampling
from hotloop.kernels.sampling import BANNED, ordered
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Value, f32, i32
from hotloop.lang.vectors import LANES, total, where


class Sampler(sampling.Sampler):
    """The sampler for GPUs."""

    def trace(self, k: Tracer) -> None:
        k.use_threads(512 if self.vocabulary > 128 * LANES else 64)
        _Row(k, self).sample()


class _Row(sampling.Row):
    def report_likeliest(self, log_sum: Value) -> None:
        """Finds each of the top logprobs as the best token that comes after the one before."""
        k, pairs = self.k, self.result + len(ResultField)
        top, token = k.variable(f32, float("inf")), k.variable(i32, -1)

        def later(first: Value) -> Value:
            scores = (self.scores + first).load(LANES)
            return where((scores < top) | ((scores == top) & (k.arange(LANES) + first > token)), scores, BANNED)

        with k.range(self.record[Field.LOGPROBS]) as place:
            score, best = self.argmax(later)
            top.set(score)
            token.set(best)
            with k.alone():
                pairs[2 * place], pairs.view(f32)[2 * place + 1] = where(score > BANNED, best, -1), score - log_sum

    def cut(self, key: Value, above: Value, goal: Value, measure: Callable[[Value], Value]) -> None:
        """Bisects on the token, if several have the score."""
        k = self.k

        def among_tied(limit: Value | int, measure: Callable[[Value], Value]) -> Value:
            sums = k.variable(f32[LANES], 0)
            with self.vectors() as (first, tokens):
                tied = (ordered((self.scores + first).load(LANES)) == key) & (tokens < limit)
                sums.set(sums + where(tied, measure((self.weights + first).load(LANES)), 0.0))
            return k.across(add, total(sums.get()))

        low, high = k.variable(i32, 0), k.variable(i32, self.width)  # the tokens below `high` reach the goal
        with k.when(among_tied(self.width, lambda weights: k.constant(weights.type, 1)) > 1.0), k.forever() as leave_if:
            leave_if(high - low <= 1)
            middle = low + high >> 1
            reached = above + among_tied(middle, measure) >= goal
            low.set(where(reached, low, middle))
            high.set(where(reached, middle, high))
        with self.vectors() as (first, tokens):
            keys = ordered((self.scores + first).load(LANES))
            kept = (keys > key) | ((keys == key) & (tokens < high))
            (self.weights + first).store(where(kept, (self.weights + first).load(LANES), 0.0))

"""Runs the sampler on a CPU. Before top-k, top-p and min-p, it sets aside the tokens that they cannot keep."""

from collections.abc import Iterator
from contextlib import contextmanager

from hotloop.abi.batch import SampleField as Field
from hotloop.kernels import sampling
from hotloop.kernels.formats import GROUP
from hotloop.kernels.sampling import BANNED, ordered
from hotloop.lang.maths import log
from hotloop.lang.primitives import trailing_zeros
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Value, f32, i32, i64, u32
from hotloop.lang.vectors import LANES, maximum, total, where

_BUCKETS = 1024  # If k buckets of tokens each have a score above some bound, so do the best k tokens.


class Sampler(sampling.Sampler):
    """The sampler for CPUs."""

    def trace(self, k: Tracer) -> None:
        _Row(k, self).sample()


class _Row(sampling.Row):
    def __init__(self, k: Tracer, kernel: Sampler) -> None:
        super().__init__(k, kernel)
        self._tokens = k.workspace(i32, self.width + GROUP)  # of the candidates, in ascending order
        self._mass = k.variable(f32, 0)  # of all tokens, if it was needed to find the candidates

    def choose(self, top: Value) -> Value:
        """Moves the candidates' scores to the front, and has the later stages read only those."""
        k, top_k, top_p, min_p = self.k, self.record[Field.TOP_K], *map(self.setting, (Field.TOP_P, Field.MIN_P))
        has_top_k = (top_k > 0) & (top_k < self.vocabulary)
        least_weight, count = k.variable(f32, min_p), k.variable(i64, self.width)
        with k.when((top_p < 1.0) & ~has_top_k):
            sums, weigh = k.variable(f32[LANES], 0), self.weigher(top)
            with self.vectors() as (first, _):
                sums.set(sums + weigh(first))
            self._mass.set(total(sums.get()))
            # All lighter tokens together cannot make up what top-p leaves out.
            least_weight.set(maximum(min_p, self._mass * (1.0 - top_p) / self.vocabulary))
        # Half of that weight leaves room for rounding.
        least_score = top + log(k, least_weight * 0.5) * self.setting(Field.TEMPERATURE)
        bound = k.variable(i32, where(least_weight > 1e-30, ordered(least_score), -(2**31)))
        with k.when(has_top_k & (top_k <= _BUCKETS // 2)):
            bound.set(maximum(bound, self._below_the_best(top_k)))
        with k.when(bound == -(2**31)), self.vectors() as (first, tokens):
            (self._tokens + first).store(tokens)
        with k.when(bound > -(2**31)):
            count.set(self._gather(bound.get()))
        self.count = count.get()
        token = super().choose(top)
        self.count = self.width
        return self._tokens[token]

    def _below_the_best(self, top_k: Value) -> Value:
        """Returns an `ordered` score that the best `top_k` tokens all reach."""
        k, tops = self.k, self.k.workspace(f32, _BUCKETS)
        with k.range(0, _BUCKETS, GROUP) as first:
            (tops + first).store(k.constant(f32[GROUP], BANNED))
        with k.range(0, self.width, GROUP) as first:
            own = tops + (first & _BUCKETS - 1)
            own.store(maximum(own.load(GROUP), (self.scores + first).load(GROUP)))
        low = k.variable(i64, -(2**31))
        with k.range(24) as bit:  # The last eight bits would hardly narrow it.
            middle, found = low + (k.constant(i64, 2**31) >> bit), k.variable(i32[GROUP], 0)
            with k.range(0, _BUCKETS, GROUP) as first:
                found.set(found + (ordered((tops + first).load(GROUP)) >= middle.to(i32)).to(i32))
            low.set(where(total(found.get()) >= top_k, middle, low))
        return low.to(i32)

    def _gather(self, bound: Value) -> Value:
        """Keeps the tokens whose `ordered` score reaches the bound. Returns their count, padded to whole groups."""
        k, count = self.k, self.k.variable(i64, 0)
        with k.range(0, self.width, GROUP) as first:
            with self._lanes(ordered((self.scores + first).load(GROUP)) >= bound) as lane:
                self._tokens[count], self.scores[count] = first + lane, self.scores[first + lane]
                count.set(count + 1)
        padded = count + (GROUP - 1) & -GROUP
        with k.range(count.get(), padded) as place:
            self._tokens[place], self.scores[place] = 0, BANNED
        return padded

    @contextmanager
    def _lanes(self, mask: Value) -> Iterator[Value]:
        """Emits a loop over the lanes that are true."""
        left = self.k.variable(u32, mask.view(u32))
        with self.k.forever() as leave_if:
            leave_if(left == 0)
            yield trailing_zeros(self.k, left.get()).to(i64)
            left.set(left & left - 1)

    def mass(self) -> Value:
        return where(self._mass > 0.0, self._mass, super().mass())

    def tokens_at(self, first: Value) -> Value:
        return (self._tokens + first).load(LANES)

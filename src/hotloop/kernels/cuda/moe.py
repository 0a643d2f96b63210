"""Chooses and sorts experts on a GPU, with the same arguments and results as the kernels of `kernels/moe.py`."""

from functools import reduce
from operator import add

from hotloop.core.sizes import round_up
from hotloop.kernels import moe
from hotloop.kernels.rows import FloatInput
from hotloop.lang.gpu import WARP, gpu
from hotloop.lang.maths import exp
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Value, f32, i32
from hotloop.lang.vectors import maximum, minimum, where


class ChooseExperts(moe.ChooseExperts):
    """Picks each row's experts. A warp takes a row, and keeps its scores in registers."""

    def trace(self, k: Tracer) -> None:
        k.use_threads(WARP)
        scores, first = FloatInput(k, "x", self.experts)[k.program_id], k.program_id * self.top_k
        choices, weights = k.output("choices", i32, per_row=self.top_k), k.output("weights", f32, per_row=self.top_k)
        own = [gpu(k).lane + start for start in range(0, self.experts, WARP)]
        keys = [k.variable(i32, where(n < self.experts, moe.ordered(scores[n]), moe.TAKEN)) for n in own]
        with k.range(self.top_k) as choice:
            top = k.across(maximum, reduce(maximum, [key.get() for key in keys]))
            tied = [where(key == top, n, self.experts) for key, n in zip(keys, own, strict=True)]
            best = k.across(minimum, reduce(minimum, tied))
            for key, n in zip(keys, own, strict=True):
                key.set(where(n == best, k.constant(i32, moe.TAKEN), key))
            with k.alone():
                choices[first + choice] = best
        k.barrier()

        def power(expert: Value) -> Value:
            return exp(k, scores[expert] - scores[choices[first]])

        over_all = not self.renormalise
        counted = [(n < self.experts) & ((key == moe.TAKEN) | over_all) for key, n in zip(keys, own, strict=True)]
        powers = [where(counts, power(n), 0.0) for counts, n in zip(counted, own, strict=True)]
        total = k.across(add, reduce(add, powers))
        with k.spread(self.top_k) as choice:
            weights[first + choice] = power(choices[first + choice]) / total


class SortByExpert(moe.SortByExpert):
    """Sorts with a thread for each expert.

    Unless it is `stable`, rows race for slots, which changes no row's result.
    """

    def trace(self, k: Tracer) -> None:
        k.use_threads(max(256, round_up(self.experts, WARP)))
        lists, expert = moe.TileLists(k, self), gpu(k).thread
        sizes, cursors = (gpu(k).shared(i32, self.experts) for _ in range(2))
        with k.spread(self.experts) as index:
            sizes[index] = 0
        k.barrier()
        with k.spread(lists.used) as choice, k.when(lists.choices[choice] != moe.ELSEWHERE):
            (sizes + lists.choices[choice]).atomic_add(1)
        k.barrier()
        with k.when(expert < self.experts):
            with k.range(expert) as earlier:
                lists.skip(sizes[earlier])
            cursors[expert] = lists.slot
            lists.add(expert, sizes[expert])
            with k.when(expert == self.experts - 1):
                lists.finish()
        k.barrier()
        if self.stable:
            with k.range(lists.used) as choice, k.when(lists.choices[choice] == expert):
                lists.slots[choice] = (cursors + expert).atomic_add(1)
        else:
            with k.spread(lists.used) as choice, k.when(lists.choices[choice] != moe.ELSEWHERE):
                lists.slots[choice] = (cursors + lists.choices[choice]).atomic_add(1)

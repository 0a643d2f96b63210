"""Chooses experts by any rule but the plain softmax, which `kernels/moe.py` has a shorter kernel for."""

from dataclasses import dataclass
from operator import add

from hotloop.core.sizes import round_up
from hotloop.kernels.moe import TAKEN, Gating, ordered
from hotloop.kernels.rows import FloatInput
from hotloop.kernels.rowwise import task_rows
from hotloop.lang.maths import exp, sigmoid
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Value, f32, i32
from hotloop.lang.vectors import LANES, maximum, minimum, reduce, total, where


def _lanes(k: Tracer) -> int:
    return 1 if k.target.is_gpu else LANES


def _best(k: Tracer, keys: Pointer, count: int, skipped: Index = -1) -> Value:
    """Returns the place of the highest of so many keys, apart from the one `skipped`. A tie goes to the lower."""
    lanes = _lanes(k)
    tops, places = k.variable(i32[lanes], TAKEN), k.variable(i32[lanes], 0)
    with k.spread(0, count, lanes) as start:
        own = k.arange(lanes) + start.to(i32)
        found = where((own < count) & (own != skipped), (keys + start).load(lanes), TAKEN)
        places.set(where(found > tops, own, places))
        tops.set(maximum(tops, found))
    top = k.across(maximum, reduce(maximum, tops.get()))
    return k.across(minimum, reduce(minimum, where(tops == top, places, count)))


def _take_best(k: Tracer, keys: Pointer, count: int) -> Value:
    best = _best(k, keys, count)
    k.barrier()
    with k.alone():
        keys[best] = TAKEN
    k.barrier()
    return best


@dataclass(frozen=True)
class ChooseGated:
    """Gives each row's `top_k` best experts, best first, and their weights. On a GPU, a warp takes a row."""

    experts: int
    top_k: int
    renormalise: bool
    gating: Gating

    def trace(self, k: Tracer) -> None:
        k.use_threads(32)
        gating, lanes, room = self.gating, _lanes(k), round_up(self.experts, LANES)
        x, bias = FloatInput(k, "x", self.experts), k.input("bias", f32, room) if gating.has_bias else None
        choices, weights = k.output("choices", i32, per_row=self.top_k), k.output("weights", f32, per_row=self.top_k)
        scores, biased, keys = (k.workspace(element, room + LANES) for element in (f32, f32, i32))
        with task_rows(k) as row:
            self._score(k, x[row], scores)
            with k.spread(0, self.experts, lanes) as start:
                values = (scores + start).load(lanes)
                (biased + start).store(values := values + (bias + start).load(lanes) if bias else values)
                (keys + start).store(ordered(values))
            k.barrier()
            if gating.top_groups < gating.groups:
                self._close_groups(k, biased, keys)
            own, chosen = choices + row * self.top_k, k.variable(f32, 0)
            with k.range(self.top_k) as choice:
                best = _take_best(k, keys, self.experts)
                chosen.set(chosen + scores[best])
                with k.alone():
                    own[choice] = best
            k.barrier()
            with k.spread(self.top_k) as choice:
                weight = scores[own[choice]] / (chosen + gating.epsilon) if self.renormalise else scores[own[choice]]
                weights[row * self.top_k + choice] = weight * gating.scale

    def _score(self, k: Tracer, logits: Pointer, scores: Pointer) -> None:
        lanes = _lanes(k)
        if self.gating.scoring == "sigmoid":
            with k.spread(0, self.experts, lanes) as start:
                (scores + start).store(sigmoid(k, (logits + start).load(lanes)))
            return
        tops, sums = k.variable(f32[lanes], logits[0]), k.variable(f32[lanes], 0)
        with k.spread(0, self.experts, lanes) as start:
            is_real = k.arange(lanes) + start < self.experts
            tops.set(where(is_real, maximum(tops, (logits + start).load(lanes)), tops))
        top = k.across(maximum, reduce(maximum, tops.get()))
        with k.spread(0, self.experts, lanes) as start:
            (scores + start).store(powers := exp(k, (logits + start).load(lanes) - top))
            sums.set(sums + where(k.arange(lanes) + start < self.experts, powers, 0.0))
        whole = k.across(add, total(sums.get()))
        with k.spread(0, self.experts, lanes) as start:
            (scores + start).store((scores + start).load(lanes) / whole)

    def _close_groups(self, k: Tracer, biased: Pointer, keys: Pointer) -> None:
        """Takes the experts of all but the best groups out of the running."""
        groups, size = self.gating.groups, self.experts // self.gating.groups
        group_keys = k.workspace(i32, round_up(groups, LANES))
        with k.range(groups) as group:
            own_keys, own = keys + group * size, biased + group * size
            best = _best(k, own_keys, size)
            merit = own[best] + own[_best(k, own_keys, size, best)] if self.gating.has_bias else own[best]
            with k.alone():
                group_keys[group] = ordered(merit)
        k.barrier()
        with k.range(self.gating.top_groups):
            _take_best(k, group_keys, groups)
        with k.range(groups) as group, k.when(group_keys[group] != TAKEN), k.spread(size) as expert:
            keys[group * size + expert] = TAKEN
        k.barrier()

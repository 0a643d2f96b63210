"""From a row of logits to a token and its logprobs. One task does a whole row, so its sums have one order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hotloop.core.batch import ADJUSTMENT_WORDS, Failure, ResultField
from hotloop.core.batch import SampleField as Field
from hotloop.core.sizes import ceil_div, round_up
from hotloop.kernels.cpu.rows import FloatInput
from hotloop.kernels.formats import GROUP
from hotloop.lang.maths import exp, log
from hotloop.lang.primitives import fma
from hotloop.lang.tracer import Tracer
from hotloop.lang.types import f32, i32, i64, u16, u32
from hotloop.lang.values import Pointer, Value
from hotloop.lang.vectors import LANES, any_lane, bit_lanes, clamp, is_finite, maximum, minimum, reduce, total, where

BANNED = float("-inf")


@dataclass(frozen=True)
class Sample:
    """Logprobs come from the raw logits. Then: bias, penalties, mask, temperature, min-p, top-k, top-p, the draw."""

    vocabulary: int
    logprobs: int

    def trace(self, k: Tracer) -> None:
        row = _Row(k, self)
        result = row.result
        with k.when(~row.load_logits()):
            result[ResultField.TOKEN] = Failure.NOT_FINITE
            k.exit_if(k.task >= 0)
        wants_logprobs = row.record[Field.LOGPROBS] >= 0
        log_sum = k.variable(f32, 0)
        with k.when(wants_logprobs):
            log_sum.set(row.log_sum())
            row.report_likeliest(log_sum.get())

        token = k.variable(i32, row.record[Field.TARGET])
        with k.when(token < 0):
            row.adjust()
            top, best = row.argmax(lambda first: (row.scores + first).load(LANES))
            token.set(where(top > BANNED, best, Failure.NOTHING_ALLOWED))
            with k.when((token >= 0) & (row.setting(Field.TEMPERATURE) > 0.0)):
                row.filter(top)
                token.set(row.draw())
        result[ResultField.TOKEN] = token
        with k.when(wants_logprobs & (token >= 0)):
            result.view(f32)[ResultField.LOGPROB] = row.logits[token] - log_sum
            result[ResultField.RANK] = row.rank(token.get())


def _ordered(value: Value) -> Value:
    """An integer that sorts as the float does."""
    bits = (value + 0.0).view(i32)  # the addition makes -0 into 0
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _mix(value: Value) -> Value:
    """A bijection on u32 in which each input bit flips half of the output bits (MurmurHash3's finaliser)."""
    value = (value ^ value >> 16) * 0x85EBCA6B
    value = (value ^ value >> 13) * 0xC2B2AE35
    return value ^ value >> 16


class _Row:
    def __init__(self, k: Tracer, kernel: Sample) -> None:
        self.k, self.vocabulary = k, kernel.vocabulary
        self.width = round_up(kernel.vocabulary, GROUP)
        result_words = len(ResultField) + 2 * kernel.logprobs
        self.logits = FloatInput(k, "logits", kernel.vocabulary)[k.task]
        self.record = k.input("samples", i32, per_row=len(Field)) + k.task * len(Field)
        self.adjustments = k.input("adjustments", i32)
        self.masks = k.input("masks", u32, per_row=ceil_div(kernel.vocabulary, 32))
        self.result = k.output("results", i32, per_row=result_words) + k.task * result_words
        self.scores = k.workspace(f32, self.width)  # the logits, as they are adjusted and banned
        self.weights = k.workspace(f32, self.width)  # unnormalised probabilities

    def setting(self, field: Field) -> Value:
        return self.record.view(f32)[field]

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Value, Value]]:
        """Loops over the row. Yields each vector's first token, and the token in each lane."""
        with self.k.loop(0, self.width, LANES) as first:
            yield first, self.k.lane_numbers(LANES) + first

    def load_logits(self) -> Value:
        """Copies the logits to the scores. Returns whether all are finite."""
        broken = self.k.variable(i32[LANES], 0)
        with self._vectors() as (first, _):
            logits = (self.logits + first).load(LANES)
            broken.set(where(is_finite(logits), broken, 1))
            (self.scores + first).store(logits)
        with self.k.loop(self.vocabulary, self.width) as padding:
            self.scores[padding] = BANNED
        return ~any_lane(broken != 0)

    def argmax(self, load: Callable[[Value], Value]) -> tuple[Value, Value]:
        """The largest value and the lowest token that has it."""
        tops, places = self.k.variable(f32[LANES], BANNED), self.k.variable(i32[LANES], 0)
        with self._vectors() as (first, tokens):
            values = load(first)
            places.set(where(values > tops, tokens, places))
            tops.set(maximum(tops, values))
        top = reduce(maximum, tops.get())
        return top, reduce(minimum, where(tops == top, places, self.vocabulary - 1))

    def log_sum(self) -> Value:
        top, _ = self.argmax(lambda first: (self.scores + first).load(LANES))
        sums = self.k.variable(f32[LANES], 0)
        with self._vectors() as (first, _):
            sums.set(sums + exp(self.k, (self.scores + first).load(LANES) - top))
        return top + log(self.k, total(sums.get()))

    def rank(self, token: Value) -> Value:
        ahead, logit = self.k.variable(i32[LANES], 0), self.logits[token]
        with self._vectors() as (first, tokens):
            logits = (self.logits + first).load(LANES)
            ahead.set(
                ahead + where(tokens < token, logits >= logit, (logits > logit) & (tokens < self.vocabulary)).to(i32)
            )
        return total(ahead.get()) + 1

    def report_likeliest(self, log_sum: Value) -> None:
        """An insertion sort into the result, which nearly every vector skips."""
        k, count = self.k, self.record[Field.LOGPROBS].to(i64)
        tokens = self.result + len(ResultField)
        values = tokens.view(f32) + 1
        with k.when(count > 0):
            with k.loop(count) as place:
                tokens[2 * place], values[2 * place] = -1, BANNED
            with self._vectors() as (first, _):
                with k.when(any_lane((self.scores + first).load(LANES) > values[2 * (count - 1)])):
                    with k.loop(first, first + LANES) as token:
                        _insert(k, tokens, values, count, token, self.scores[token])
            with k.loop(count) as place:
                values[2 * place] = values[2 * place] - log_sum

    def adjust(self) -> None:
        k, record = self.k, self.record
        repetition = self.setting(Field.REPETITION_PENALTY)
        with k.loop(record[Field.ADJUSTMENTS]) as index:
            entry = self.adjustments + (record[Field.FIRST_ADJUSTMENT] + index) * ADJUSTMENT_WORDS
            token, times, bias = entry[0], entry[1], entry.view(f32)[2]
            before = self.scores[token]
            score = before + bias
            score = where(times >= 0, where(score > 0.0, score / repetition, score * repetition), score)
            penalty = self.setting(Field.FREQUENCY_PENALTY) * times.to(f32) + self.setting(Field.PRESENCE_PENALTY)
            score = clamp(score - where(times > 0, penalty, 0.0), -1e38, 1e38)
            self.scores[token] = where((before == BANNED) | (bias == BANNED), BANNED, score)
        with k.when(record[Field.MASK] >= 0):
            mask = (self.masks + record[Field.MASK].to(i64) * (self.width // 32)).view(u16)
            with self._vectors() as (first, _):
                allowed = bit_lanes(mask[first // LANES], LANES)
                (self.scores + first).store(where(allowed, (self.scores + first).load(LANES), BANNED))

    def filter(self, top: Value) -> None:
        """Leaves a weight of zero on every token that may not be drawn. The best token always keeps its weight."""
        k, coldness = self.k, 1.0 / self.setting(Field.TEMPERATURE)
        with self._vectors() as (first, _):
            weights = exp(k, ((self.scores + first).load(LANES) - top) * coldness)
            (self.weights + first).store(where(weights >= self.setting(Field.MIN_P), weights, 0.0))
        top_k, top_p = self.record[Field.TOP_K], self.setting(Field.TOP_P)
        with k.when((top_k > 0) & (top_k < self.vocabulary)):
            self._keep_best(top_k.to(f32), lambda weights: k.constant(weights.type, 1))
        with k.when(top_p < 1.0):
            mass = self._measure_from(k.constant(i32, -(2**31)), lambda weights: weights)
            self._keep_best(maximum(mass * top_p, 1e-30), lambda weights: weights)

    def _measure_from(self, threshold: Value, measure: Callable[[Value], Value]) -> Value:
        sums = [self.k.variable(f32[LANES], 0) for _ in range(2)]
        with self.k.loop(0, self.width, 2 * LANES) as first:
            for half, part in enumerate(sums):
                start = first + half * LANES
                kept = _ordered((self.scores + start).load(LANES)) >= threshold
                part.set(part + where(kept, measure((self.weights + start).load(LANES)), 0.0))
        return total(sums[0] + sums[1])

    def _keep_best(self, goal: Value, measure: Callable[[Value], Value]) -> None:
        """Keeps the fewest best tokens whose measure reaches `goal`. Bisects on the score, so nothing is sorted."""
        k = self.k
        low, high = k.variable(i64, -(2**31)), k.variable(i64, 2**31 - 1)
        above = k.variable(f32, 0)  # the measure from `high` up, which falls short of the goal
        with k.forever() as leave_if:
            leave_if(high - low <= 1)
            middle = low + high >> 1
            found = self._measure_from(middle.to(i32), measure)
            low.set(where(found >= goal, middle, low))
            high.set(where(found >= goal, high, middle))
            above.set(where(found >= goal, above, found))
        with self._vectors() as (first, _):
            keys = _ordered((self.scores + first).load(LANES))
            (self.weights + first).store(where(keys >= low.to(i32), (self.weights + first).load(LANES), 0.0))
            with k.when(any_lane(keys == low.to(i32))), k.loop(first, first + LANES) as token:
                with k.when(_ordered(self.scores[token]) == low):  # of equal scores, the lower tokens stay
                    weight = self.weights[token]
                    self.weights[token] = where(above < goal, weight, 0.0)
                    above.set(above + measure(weight))

    def draw(self) -> Value:
        """An exponential race: each token's time is a hash of the key, the position and the token."""
        k, words = self.k, self.record.view(u32)
        inner = _mix(words[Field.KEY_LOW] ^ _mix(words[Field.POSITION]))
        outer = _mix(words[Field.KEY_HIGH] + inner)

        def speed(first: Value) -> Value:
            bits = _mix(_mix((k.lane_numbers(LANES) + first).view(u32) ^ inner) + outer)
            uniform = minimum(fma(k, (bits >> 1).view(i32).to(f32), 2.0**-31, 2.0**-32), 1 - 2.0**-24)
            # Unlikely tokens win only with tiny times, which 1 - uniform would round away.
            time = where(uniform < 2.0**-10, fma(k, uniform * 0.5, uniform, uniform), -log(k, 1.0 - uniform))
            return (self.weights + first).load(LANES) / time

        return self.argmax(speed)[1]


def _insert(k: Tracer, tokens: Pointer, values: Pointer, count: Value, token: Value, score: Value) -> None:
    with k.when(score > values[2 * (count - 1)]):
        place = k.variable(i64, count - 1)
        with k.forever() as leave_if:
            leave_if(place == 0)
            leave_if(values[2 * place - 2] >= score)
            tokens[2 * place], values[2 * place] = tokens[2 * place - 2], values[2 * place - 2]
            place.set(place - 1)
        tokens[2 * place], values[2 * place] = token, score

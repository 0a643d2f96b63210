"""Tracks row counts on the host, so that it can choose a step's launches without asking the GPU."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hotloop.device.binary import Binary
from hotloop.device.buffer import Allocation, Buffer
from hotloop.device.plan import Call, Rows

EXACT_ROWS = 8  # up to here, each count is a bucket of its own; beyond, buckets double


@dataclass(eq=False, slots=True)
class Word:
    """An int32 of device memory, and its value once all queued work is done, if that is known."""

    buffer: Buffer
    value: int | None = None


class Shadow:
    """The host's copy of the words of device memory that plans use as counts."""

    def __init__(self) -> None:
        self._words: dict[Allocation, dict[int, Word]] = {}
        self.version = 0  # rises with each word that is watched

    def watch(self, count: Buffer) -> Word:
        words = self._words.setdefault(count.allocation, {})
        if count.offset not in words:
            self.version += 1
            words[count.offset] = Word(count.slice(0, 4))
        return words[count.offset]

    def within(self, buffer: Buffer, size: int) -> list[Word]:
        """Returns the watched words that the buffer's first `size` bytes touch."""
        words = self._words.get(buffer.allocation, {})
        return [word for offset, word in words.items() if -4 < offset - buffer.offset < size]

    def forget(self, buffer: Buffer, size: int) -> list[Word]:
        """Marks the words in those bytes as unknown, before the bytes are changed, and returns them."""
        for word in (words := self.within(buffer, size)):
            word.value = None
        return words

    def drop(self, allocation: Allocation) -> None:
        self._words.pop(allocation, None)


def learn(words: Iterable[Word], buffer: Buffer, data: memoryview) -> None:
    """Takes the words' values from `data`, which is on its way to the buffer."""
    for word in words:
        if 0 <= (start := word.buffer.offset - buffer.offset) <= len(data) - 4:
            word.value = int.from_bytes(data[start : start + 4], "little", signed=True)


class Bucket(NamedTuple):
    """A range of row counts that one captured graph serves."""

    min_rows: int
    max_rows: int


class Buckets:
    """Divides a count's values so that each of the calls that follow it runs either for all of a bucket or for none."""

    def __init__(self, followers: list[Rows]) -> None:
        self.capacity = min(rows.capacity for rows in followers)
        ends = {*range(EXACT_ROWS), *(EXACT_ROWS << n for n in range(32)), self.capacity}
        self._ends = sorted(ends.union(*((rows.min_rows - 1, rows.max_rows) for rows in followers)))

    def around(self, count: int) -> Bucket:
        if count <= 0:
            return Bucket(0, 0)
        index = bisect_left(self._ends, count)
        return Bucket(self._ends[index - 1] + 1, self._ends[index])


class PlanCounts:
    """The counts of a plan that none of its calls writes, and that the host can therefore know."""

    def __init__(self, shadow: Shadow, calls: Sequence[Call], binaries: Sequence[Binary]) -> None:
        self._shadow, self._calls = shadow, calls
        self._written = {
            buffer
            for call, binary in zip(calls, binaries, strict=True)
            for argument in binary.signature
            if argument.written and isinstance(buffer := call.arguments[argument.name], Buffer)
        }
        watched = [shadow.watch(call.rows.count) if call.rows else None for call in calls]
        self._find_written()
        self.words = [word for word in dict.fromkeys(watched) if word and word not in self._overwritten]
        indices: dict[Word | None, int] = {word: index for index, word in enumerate(self.words)}
        self.followed = [indices.get(word) for word in watched]  # for each call, which of `words`, if any
        self._buckets = [
            Buckets([call.rows for call, own in zip(calls, watched, strict=True) if own is word and call.rows])
            for word in self.words
        ]

    def _find_written(self) -> None:
        self._overwritten = {word for buffer in self._written for word in self._shadow.within(buffer, buffer.size)}
        self._version = self._shadow.version

    def forget_written(self) -> None:
        """Forgets the words that the plan is about to write. Another plan may take them for the host's."""
        if self._version != self._shadow.version:
            self._find_written()
        for word in self._overwritten:
            word.value = None

    def first_overflow(self, values: Sequence[int]) -> int | None:
        """Returns the number of the first call that holds fewer rows than its count, if there is one."""
        if all(value <= buckets.capacity for value, buckets in zip(values, self._buckets, strict=True)):
            return None
        for number, (call, index) in enumerate(zip(self._calls, self.followed, strict=True)):
            if call.rows and index is not None and values[index] > call.rows.capacity:
                return number
        return None

    def buckets(self, values: Sequence[int]) -> tuple[Bucket, ...]:
        return tuple(buckets.around(value) for value, buckets in zip(values, self._buckets, strict=True))

    @staticmethod
    def exactly(values: Sequence[int]) -> list[Bucket]:
        return [Bucket(value, value) for value in values]

"""N-gram speculative decoding, or prompt lookup: drafts what followed the last tokens where they stood before."""

from collections.abc import Iterator, Mapping

from hotloop.spec_decode.proposer import DraftTarget, Target

# By how many of the last tokens match, how often the next one does too. A sequence's own record soon outweighs these.
_PRIORS = {2: 0.25, 3: 0.4, 4: 0.5, 6: 0.65, 9: 0.8, 14: 0.9, 24: 0.95}
_PRIOR_WEIGHT, _MEMORY = 4.0, 0.97
_LENGTHS = list(_PRIORS)
_BANDS = [sum(length >= band for band in _LENGTHS) - 1 for length in range(_LENGTHS[-1] + 1)]


class _Trail:
    """Where one sequence is copying from, and how well that has gone, whether or not its drafts were used."""

    def __init__(self, sequence: DraftTarget) -> None:
        self._tokens = sequence.tokens
        self._seen = len(self._tokens)
        self.source = self.matched = 0  # The tokens before `source` match the last `matched` ones.
        # For each length of a match, these count the tokens that were right and those that were tried.
        self._records = [[prior * _PRIOR_WEIGHT, _PRIOR_WEIGHT] for prior in _PRIORS.values()]

    def catch_up(self) -> None:
        tokens = self._tokens
        for token in tokens[self._seen :]:
            if self.matched:
                right, record = token == tokens[self.source], self._record(self.matched)
                record[:] = record[0] * _MEMORY + right, record[1] * _MEMORY + 1
                self.source, self.matched = self.source + 1, self.matched + 1 if right else 0
        self._seen = len(tokens)
        if self.matched < _LENGTHS[-1]:
            self._search()

    def _search(self) -> None:
        """Finds the longest match, and the latest of those. Scanning bytes takes microseconds, and needs no index."""
        tokens, size = self._tokens, self._tokens.itemsize
        data, end = tokens.tobytes(), (len(tokens) - 1) * size
        while (length := max(self.matched + 1, _LENGTHS[0])) <= _LENGTHS[-1]:
            start = data.rfind(data[-length * size :], 0, end)
            if start < 0:
                return
            end = start + length * size - 1
            if start % size == 0:
                self.source, self.matched = start // size + length, length
                while self.matched < min(self.source, _LENGTHS[-1]) and self._reaches_further():
                    self.matched += 1

    def _reaches_further(self) -> bool:
        return self._tokens[self.source - self.matched - 1] == self._tokens[-self.matched - 1]

    def _record(self, matched: int) -> list[float]:
        return self._records[_BANDS[min(matched, _LENGTHS[-1])]]

    def acceptance_rates(self) -> Iterator[float]:
        matched = self.matched
        while matched:
            right, tried = self._record(matched)
            yield right / tried
            matched += 1


class NgramProposer:
    """Drafts by copying from earlier in the same sequence, which suits quotes and edits."""

    token_seconds = 0.0

    def __init__(self) -> None:
        self._trails: dict[DraftTarget, _Trail] = {}

    def acceptance_rates(self, sequence: DraftTarget) -> Iterator[float]:
        trail = self._trails.get(sequence) or self._trails.setdefault(sequence, _Trail(sequence))
        trail.catch_up()
        return trail.acceptance_rates()

    def propose(self, lengths: Mapping[Target, int]) -> dict[Target, list[int]]:
        """A source that runs into the sequence's end repeats."""
        sources = {s: s.tokens[self._trails[s].source :][:count] for s, count in lengths.items()}
        return {s: [source[n % len(source)] for n in range(lengths[s])] for s, source in sources.items()}

    def forget(self, sequence: DraftTarget | None) -> None:
        if sequence:
            self._trails.pop(sequence, None)
        else:
            self._trails.clear()

    def reset(self, tenant: bytes | None) -> None:
        """It keeps nothing of a sequence that is not running."""

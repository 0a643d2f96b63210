"""One choice of a request while it runs: what it adds to a step, and what it makes of the step's samples."""

import hashlib
from array import array

from hotloop.core.batch import PAGE_TOKENS, Batch, Failure, Sampled, choice_record
from hotloop.core.outputs import CompletionOutput, FinishReason, Logprob, Logprobs
from hotloop.engine.adjustments import Adjustments
from hotloop.engine.request import Request
from hotloop.kv.pages import PagePool
from hotloop.text.stream import Detokenizer, StopFilter
from hotloop.text.tokenizer import Tokenizer

SCORED_ROWS = 64  # the most rows of one prompt that get logits in a step
COLDEST = 1e-5  # any lower temperature is greedy

_FAILURES: dict[int, str] = {
    Failure.NOT_FINITE: "the model's logits are NaN or infinite; its weights or config may be damaged",
    Failure.NOTHING_ALLOWED: "logit_bias and min_tokens leave no token to choose",
}


class Sequence:
    def __init__(self, request: Request, index: int, tokenizer: Tokenizer) -> None:
        params = request.params
        self.request, self.index, self._tokenizer = request, index, tokenizer
        self.tokens, self.pages = array("i", request.tokens), array("i")
        self.computed = self.generated = 0
        self.finished = False

        self._scored = request.prompt_logprobs if index == 0 else None
        self._logprobs = -1 if params.logprobs is None else params.logprobs
        self._adjustments = Adjustments(params, request.tokens, request.stop_tokens)
        self._detokenizer = Detokenizer(tokenizer, request.tokens, params.skip_special_tokens, request.text is not None)
        self._stops = StopFilter(params.stop, params.include_stop_str_in_output) if params.stop else None
        temperature = 1.0 if params.temperature is None else params.temperature
        key = hashlib.blake2b(f"{request.seed} {index}".encode(), digest_size=8).digest()
        self._choice = choice_record(
            temperature if temperature >= COLDEST else 0.0,
            params.top_k or 0,
            params.top_p or 1.0,
            params.min_p or 0.0,
            (params.repetition_penalty or 1.0, params.presence_penalty, params.frequency_penalty),
            int.from_bytes(key, "little"),
        )
        for earlier in request.pieces:  # after a restart
            if earlier.index == index:
                self._append(Sampled(earlier.token_ids[0]), CompletionOutput(index))

    def join(self, batch: Batch, pool: PagePool) -> int:
        """Adds as many of its uncomputed tokens as fit. Returns how many."""
        tokens, start, params = self.tokens, self.computed, self.request.params
        scoring = self._scored is not None and not self.generated
        sample_room = batch.capacity.samples - batch.sample_count
        count = min(len(tokens) - start, batch.capacity.tokens - len(batch.tokens))
        if scoring:
            count = min(count, sample_room, SCORED_ROWS)
        adjustments = self._adjustments.entries(ban_stops=self.generated < params.min_tokens)
        if not (count and sample_room) or (adjustments and not batch.has_room_for(adjustments)):
            return 0

        end = start + count
        while len(self.pages) * PAGE_TOKENS < end:
            self.pages.append(pool.take())
        row = batch.add_sequence(tokens[start:end], start, self.pages)
        if scoring:
            for position in range(max(start + 1, len(self._scored or ())), min(end + 1, len(tokens))):
                batch.add_sample(
                    row + position - 1 - start, logprobs=params.prompt_logprobs or 0, target=tokens[position]
                )
        if end == len(tokens):
            batch.add_sample(row + count - 1, end, self._choice, self._logprobs, adjustments)
        return count

    def advance(self, count: int, samples: list[Sampled]) -> None:
        """Takes the outcome of a step that computed `count` of its tokens."""
        self.computed += count
        drawn = samples.pop() if self.computed == len(self.tokens) else None
        for sample in samples:
            if sample.token < 0:
                drawn = sample
            elif self._scored is not None:
                self._scored.append(self._entry(sample))
        if drawn is None:
            return
        piece = CompletionOutput(self.index, "", [], None if self._logprobs < 0 else [])
        if drawn.token < 0:
            self._finish(piece, "error", _FAILURES[drawn.token])
        else:
            self._append(drawn, piece)
        self.request.pieces.append(piece)

    def _append(self, sample: Sampled, piece: CompletionOutput) -> None:
        token, request, stops = sample.token, self.request, self._stops
        self.tokens.append(token)
        self.generated += 1
        piece.token_ids.append(token)
        if piece.logprobs is not None:
            piece.logprobs.append(self._entry(sample))
        if self._adjustments.counts_tokens:
            self._adjustments.count(token)

        stopped = token in request.stop_tokens
        last = stopped or self.generated == request.max_tokens
        text = "" if stopped and not request.params.include_stop_str_in_output else self._detokenizer.push(token)
        if last:
            text += self._detokenizer.flush()
        if stops:
            text = stops.push(text, armed=self.generated > request.params.min_tokens) + (stops.held if last else "")
        piece.text = text
        if stops and stops.found:
            self._finish(piece, "stop", stops.found)
        elif stopped:
            self._finish(piece, "stop", token if token in (request.params.stop_token_ids or ()) else None)
        elif last:
            self._finish(piece, "length", None)

    def _finish(self, piece: CompletionOutput, reason: FinishReason, detail: int | str | None) -> None:
        piece.finish_reason, piece.stop_reason = reason, detail
        self.finished = True

    def _entry(self, sample: Sampled) -> Logprobs:
        text = self._tokenizer.piece
        entry = {sample.token: Logprob(sample.logprob, sample.rank, text(sample.token))}
        for rank, (token, logprob) in enumerate(sample.top, 1):
            entry[token] = Logprob(logprob, rank, text(token))
        return entry

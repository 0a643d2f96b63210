"""Turns the samples of one choice into text and logprobs, and decides when the choice ends."""

import hashlib

from hotloop.abi.batch import Sampled, choice_record
from hotloop.engine.logit_adjustments import LogitAdjustments
from hotloop.engine.request import EngineRequest
from hotloop.engine.stop_strings import StopStrings
from hotloop.engine.thinking import ThinkingBudget
from hotloop.outputs import CompletionOutput, Logprob, Logprobs
from hotloop.tokenizer.detokenizer import Detokenizer
from hotloop.tokenizer.tokenizer import Tokenizer

MIN_TEMPERATURE = 1e-5  # Any lower temperature is greedy.


class OutputProcessor:
    """Follows one choice token by token. It runs in the engine's process, because stop strings end a sequence."""

    def __init__(self, request: EngineRequest, index: int, tokenizer: Tokenizer) -> None:
        params = request.params
        self._request, self._index, self._tokenizer = request, index, tokenizer
        self.generated = 0
        self.logprobs = -1 if params.logprobs is None else params.logprobs
        self.adjustments = LogitAdjustments(params, request.tokens, request.stop_tokens, request.token_rules)
        self._detokenizer = Detokenizer(tokenizer, request.tokens, params.skip_special_tokens, request.text is not None)
        reasoning, self._stops, self.budget = request.reasoning, None, None
        if params.stop:
            include_stop = params.include_stop_str_in_output
            self._stops = StopStrings(params.stop, include_stop, tokenizer.special_spellings, reasoning)
        if reasoning and reasoning.budget is not None:
            self.budget = ThinkingBudget(reasoning, reasoning.budget, tokenizer)
        temperature = 1.0 if params.temperature is None else params.temperature
        key = hashlib.blake2b(f"{request.seed} {index}".encode(), digest_size=8).digest()
        self.choice = choice_record(
            temperature if temperature >= MIN_TEMPERATURE else 0.0,
            params.top_k or 0,
            params.top_p or 1.0,
            params.min_p or 0.0,
            (params.repetition_penalty or 1.0, params.presence_penalty or 0.0, params.frequency_penalty or 0.0),
            int.from_bytes(key, "little"),
        )

    def push(self, sample: Sampled) -> CompletionOutput:
        token, request, stops = sample.token, self._request, self._stops
        self.generated += 1
        logprobs = None if self.logprobs < 0 else [self.logprob_entry(sample)]
        if self.adjustments.counts_tokens:
            self.adjustments.count(token)

        stopped = token in request.stop_tokens
        last = stopped or self.generated == request.max_tokens
        text = "" if stopped and not request.params.include_stop_str_in_output else self._detokenizer.push(token)
        if token in request.markers:
            text += self._tokenizer.piece(token)
        if last:
            text += self._detokenizer.flush()
        if stops or self.budget:
            is_skipped = request.params.skip_special_tokens and not stopped and token not in request.markers
            skipped = self._tokenizer.special_tokens.get(token, "") if is_skipped else ""
            if self.budget:
                self.budget.push(token, skipped + text)
            if stops:
                text = stops.push(text, skipped, armed=self.generated > request.params.min_tokens, last=last)
        delta = CompletionOutput(self._index, text, [token], logprobs)
        if stops and stops.found:
            delta.finish_reason, delta.stop_reason = "stop", stops.found
        elif stopped:
            delta.finish_reason = "stop"
            delta.stop_reason = token if token in (request.params.stop_token_ids or ()) else None
        elif last:
            delta.finish_reason = "length"
        return delta

    def logprob_entry(self, sample: Sampled) -> Logprobs:
        entry = {sample.token: Logprob(sample.logprob, sample.rank, self._tokenizer.piece(sample.token))}
        for rank, (token, logprob) in enumerate(sample.top, 1):
            entry[token] = Logprob(logprob, rank, self._tokenizer.piece(token))
        return entry

"""OpenAI's Completions API, at `/v1/completions`."""

from collections import Counter, defaultdict
from itertools import accumulate
from typing import Any

from hotloop.core import checks
from hotloop.core.errors import InputError
from hotloop.frontend.output_parser import PartDelta
from hotloop.frontend.request import GenerateRequest
from hotloop.outputs import CompletionOutput
from hotloop.server.protocols.errors import Json
from hotloop.server.protocols.generation import GenerationBody
from hotloop.server.protocols.logprobs import Scored, likeliest, scored_prompt
from hotloop.server.protocols.openai import OpenAIProtocol, StreamOptions, choices_of


class CompletionBody(GenerationBody, kw_only=True):
    """The body of `/v1/completions`."""

    prompt: str | list[int | str | list[int]]
    n: int = 1
    best_of: int | None = None
    echo: bool = False
    logprobs: int | None = None
    top_logprobs: int = 0
    add_special_tokens: bool = True
    stream_options: StreamOptions | None = None


class CompletionsProtocol(OpenAIProtocol[CompletionBody]):
    """One request to continue one or more prompts."""

    body_type, id_prefix, kinds = CompletionBody, "cmpl-", ("text_completion", "text_completion")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._offsets: Counter[int] = Counter()  # The next token of each choice starts here in its text.
        self._chunks: dict[int, list[Json]] = defaultdict(list)  # These gather for a whole answer, by choice.
        self._echoes: dict[int, Json] = {}

    @classmethod
    def read(cls, body: CompletionBody) -> GenerateRequest:
        given = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        kinds = set(map(type, given))
        if int in kinds and len(kinds) > 1:
            raise InputError("prompt must be text, token ids, or a list of either", "prompt")
        if body.output_config and body.output_config.effort:
            raise InputError("output_config.effort is not supported on this route; leave it out", "output_config")
        texts_or_ids = given if kinds - {int} else [given]
        prompts = [own if isinstance(own, str) else {"prompt_token_ids": own} for own in texts_or_ids]
        special = body.add_special_tokens
        return GenerateRequest(prompts=prompts, output_format=body.asked_format(), add_special_tokens=special)

    def sampling_fields(self) -> Json:
        body, logprobs = self.body, self.body.top_logprobs or self.body.logprobs
        max_tokens = checks.integer("max_tokens", 16 if body.max_tokens is None else body.max_tokens, 0, 2**63 - 1)
        fields = {"n": choices_of(body.n, body.best_of), "max_tokens": max(max_tokens, 1), "logprobs": logprobs}
        return fields | {"prompt_logprobs": logprobs if body.echo else None}

    def adjusted(self, delta: CompletionOutput) -> CompletionOutput:
        if self.body.max_tokens == 0:  # The engine always draws a token.
            return CompletionOutput(delta.index, logprobs=delta.logprobs and [], finish_reason="length")
        return delta

    def events(self, position: int, index: int, deltas: list[PartDelta]) -> list[Json]:
        last, chunks = self.choices[index].last, []
        if self.body.echo and self.choices[index].num_deltas == 1:
            chunks.append(self._echo(position))
            self._offsets[index] = len(chunks[0]["text"])
        text, scored = last.text, list[Scored]()
        if self.params.logprobs is not None:  # Text waits for its logprobs.
            scores = self.add_scores(position, index)
            scores.alignment.keep(last.text)
            scored = scores.take(last=last.finish_reason is not None)
            text = "".join(token.share.text for token in scored)
        if text or scored or last.finish_reason:
            ending = {"finish_reason": last.finish_reason, "stop_reason": last.stop_reason}
            chunks.append({"text": text, "logprobs": self._logprobs(scored, self._offsets[index]), **ending})
            self._offsets[index] += len(text)
        if self.body.stream:
            return [self.chunk({"index": index, **chunk}) for chunk in chunks]
        self._chunks[index] += chunks
        return []

    def _echo(self, position: int) -> Json:
        """Returns the chunk that repeats a prompt. It is made once, and shared by that prompt's choices."""
        if position not in self._echoes:
            tokenizer, request = self.model.tokenizer, self.requests[position]
            text = request.text or tokenizer.decode(request.tokens, skip_special_tokens=False)
            entries = self.generation.prompts[position].logprobs
            logprobs = self._logprobs(scored_prompt(tokenizer, request.tokens, entries, text) if entries else [], 0)
            self._echoes[position] = {"text": text, "logprobs": logprobs, "finish_reason": None, "stop_reason": None}
        return self._echoes[position]

    def _logprobs(self, scored: list[Scored], offset: int) -> Json | None:
        """Returns the logprobs of tokens whose text starts at that offset, if they were asked for."""
        if self.params.logprobs is None:
            return None
        return {
            "tokens": [share.text for share, _ in scored],
            "token_logprobs": [entry and entry[share.token].logprob for share, entry in scored],
            "top_logprobs": [token.entry and _by_text(token) for token in scored],
            "text_offset": [*accumulate((len(share.text) for share, _ in scored), initial=offset)][:-1],
        }

    def response(self) -> Json:
        choices = []
        for index, chunks in sorted(self._chunks.items()):
            choice = {"index": index, **chunks[-1], "text": "".join(chunk["text"] for chunk in chunks)}
            if names := choice["logprobs"]:
                choice["logprobs"] = {name: [item for c in chunks for item in c["logprobs"][name]] for name in names}
            choices.append(choice)
        return self.with_usage(choices)


def _by_text(scored: Scored) -> dict[str, float]:
    """Returns the top logprobs by their tokens' text. Where tokens read alike, the likeliest one is kept."""
    found: dict[str, float] = {}
    for token, value in likeliest(scored.entry or {}):
        found.setdefault(scored.share.text if token == scored.share.token else value.decoded_token, value.logprob)
    return found

"""OpenAI's completions."""

from dataclasses import dataclass, field
from functools import cached_property

from hotloop.core import checks
from hotloop.core.errors import InputError
from hotloop.frontend.output_parser import PartDelta
from hotloop.frontend.request import GenerateRequest
from hotloop.outputs import CompletionOutput
from hotloop.server.protocols.errors import Json
from hotloop.server.protocols.fields import refused_on
from hotloop.server.protocols.generation import GenerationBody
from hotloop.server.protocols.logprobs import Scored, likeliest, scored_prompt
from hotloop.server.protocols.openai import OpenAIProtocol, StreamOptions, choices_of


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    n: int = 1
    best_of: int | None = None
    echo: bool = False
    logprobs: int | None = None
    top_logprobs: int = 0
    add_special_tokens: bool = True
    stream_options: StreamOptions | None = None


@dataclass
class _Progress:
    """Of one choice."""

    offset: int = 0  # where its next token starts in its text
    chunks: list[Json] = field(default_factory=list)


class CompletionsProtocol(OpenAIProtocol[CompletionBody]):
    body_type, id_prefix, kinds = CompletionBody, "cmpl-", ("text_completion", "text_completion")
    unsupported = refused_on(CompletionBody)

    @classmethod
    def read(cls, body: CompletionBody) -> GenerateRequest:
        given = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        kinds = set(map(type, given))
        if int in kinds and len(kinds) > 1:
            raise InputError("prompt must be text, token ids, or a list of either", "prompt")
        if body.output_config and body.output_config.effort:
            raise InputError("output_config.effort is not supported on this route; leave it out", "output_config")
        prompts = [
            own if isinstance(own, str) else {"prompt_token_ids": own} for own in (given if kinds - {int} else [given])
        ]
        return GenerateRequest(
            prompts=prompts, output_format=body.asked_format(), add_special_tokens=body.add_special_tokens
        )

    def sampling_fields(self) -> Json:
        body, logprobs = self.body, self.body.top_logprobs or self.body.logprobs
        max_tokens = checks.integer("max_tokens", 16 if body.max_tokens is None else body.max_tokens, 0, 2**63 - 1)
        fields = {"n": choices_of(body.n, body.best_of), "max_tokens": max(max_tokens, 1), "logprobs": logprobs}
        return fields | {"prompt_logprobs": logprobs if body.echo else None}

    @property
    def stream_options(self) -> StreamOptions | None:
        return self.body.stream_options

    @cached_property
    def _progress(self) -> dict[int, _Progress]:
        return {}

    @cached_property
    def _echoes(self) -> dict[int, Json]:
        return {}

    def adjusted(self, delta: CompletionOutput) -> CompletionOutput:
        if self.body.max_tokens == 0:  # The engine always draws a token.
            return CompletionOutput(delta.index, logprobs=delta.logprobs and [], finish_reason="length")
        return delta

    def events(self, position: int, index: int, deltas: list[PartDelta]) -> list[Json]:
        piece, progress = self.choices[index].last, self._progress.setdefault(index, _Progress())
        chunks = self._begin(position, progress) if self.choices[index].num_deltas == 1 else []
        text, scored = piece.text, list[Scored]()
        if self.params.logprobs is not None:  # text waits for its logprobs
            scores = self.add_scores(position, index)
            scores.alignment.keep(piece.text)
            scored = scores.take(last=piece.finish_reason is not None)
            text = "".join(token.share.text for token in scored)
        if text or scored or piece.finish_reason:
            ending = {"finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}
            chunks.append({"text": text, "logprobs": self._logprobs(progress, scored), **ending})
        if self.body.stream:
            return [self.chunk({"index": index, **chunk}) for chunk in chunks]
        progress.chunks += chunks
        return []

    def _begin(self, position: int, progress: _Progress) -> list[Json]:
        if not self.body.echo:
            return []
        if position not in self._echoes:
            self._echoes[position] = self._echo(position)
        progress.offset = len(self._echoes[position]["text"])
        return [self._echoes[position]]

    def _echo(self, position: int) -> Json:
        tokenizer, request, logprobs = (
            self.model.tokenizer,
            self.requests[position],
            self.generation.prompts[position].logprobs,
        )
        text = request.text or tokenizer.decode(request.tokens, skip_special_tokens=False)
        scored = [] if logprobs is None else scored_prompt(tokenizer, request.tokens, logprobs, text)
        return {
            "text": text,
            "logprobs": self._logprobs(_Progress(), scored),
            "finish_reason": None,
            "stop_reason": None,
        }

    def _logprobs(self, progress: _Progress, scored: list[Scored]) -> Json | None:
        if self.params.logprobs is None:
            return None
        offsets = []
        for share, _ in scored:
            offsets.append(progress.offset)
            progress.offset += len(share.text)
        return {
            "tokens": [share.text for share, _ in scored],
            "token_logprobs": [entry and entry[share.token].logprob for share, entry in scored],
            "top_logprobs": [token.entry and _by_text(token) for token in scored],
            "text_offset": offsets,
        }

    def response(self) -> Json:
        choices = []
        for index, progress in sorted(self._progress.items()):
            chunks = progress.chunks
            choice = {"index": index, **chunks[-1], "text": "".join(chunk["text"] for chunk in chunks)}
            if names := choice["logprobs"]:
                choice["logprobs"] = {name: [item for c in chunks for item in c["logprobs"][name]] for name in names}
            choices.append(choice)
        return self.with_usage(choices)


def _by_text(scored: Scored) -> dict[str, float]:
    """Where tokens read alike, the likeliest speaks for them."""
    found: dict[str, float] = {}
    for token, value in likeliest(scored.entry or {}):
        found.setdefault(scored.share.text if token == scored.share.token else value.decoded_token, value.logprob)
    return found

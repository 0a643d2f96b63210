"""OpenAI's completions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hotloop.core import checks
from hotloop.core.errors import InputError
from hotloop.core.outputs import CompletionOutput, Logprobs
from hotloop.engine.request import Request
from hotloop.server.call import Delta
from hotloop.server.errors import Json
from hotloop.server.job import Job, thinking_budget
from hotloop.server.protocols.openai import CompletionsBody, CompletionsCall, likeliest
from hotloop.text.stream import Detokenizer


class CompletionBody(CompletionsBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


@dataclass
class _Progress:
    """Of one choice. Its text may lag behind its tokens, for a stop string's sake, so offsets are counted apart."""

    detokenizer: Detokenizer | None = None
    offset: int = 0
    chunks: list[Json] = field(default_factory=list)


class CompletionCall(CompletionsCall[CompletionBody]):
    body_type, id_prefix, kinds = CompletionBody, "cmpl-", ("text_completion", "text_completion")

    @classmethod
    def read(cls, body: CompletionBody) -> Job:
        limit = checks.integer("max_tokens", 16 if body.max_tokens is None else body.max_tokens, 0, 2**63 - 1)
        given = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        tokens = [item for item in given if isinstance(item, int)]
        prompts = [item for item in given if not isinstance(item, int)]
        if tokens and prompts:
            raise InputError("prompt must be text, token ids, or a list of either", "prompt")
        return Job(
            prompts or [tokens],
            max(limit, 1),
            body.n,
            body.stop,
            body.logprobs,
            body.logprobs if body.echo else None,
            body.shape(),
            add_special_tokens=body.add_special_tokens,
            echo=body.echo,
            thinking_budget=thinking_budget(body),
        )

    @cached_property
    def _progress(self) -> dict[int, _Progress]:
        return {}

    @cached_property
    def _echoes(self) -> dict[Request, Json]:
        return {}

    def take(self, position: int, piece: CompletionOutput) -> Iterable[Json]:
        if self.body.max_tokens == 0 and piece.finish_reason != "error":  # the engine always draws a token
            piece = CompletionOutput(piece.index, logprobs=piece.logprobs and [], finish_reason="length")
        return super().take(position, piece)

    def events(self, request: Request, index: int, deltas: list[Delta]) -> list[Json]:
        piece, progress = self.choices[index].last, self._progress.setdefault(index, _Progress())
        chunks = self._begin(request, progress) if self.choices[index].pieces == 1 else []
        if piece.text or piece.logprobs or piece.finish_reason:
            logprobs = self._logprobs(progress, piece.token_ids, piece.logprobs or ())
            ending = {"finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}
            chunks.append({"text": piece.text, "logprobs": logprobs, **ending})
        if self.body.stream:
            return [self.chunk({"index": index, **chunk}) for chunk in chunks]
        progress.chunks += chunks
        return []

    def _begin(self, request: Request, progress: _Progress) -> list[Json]:
        if self.job.logprobs is not None:
            skip = request.params.skip_special_tokens
            progress.detokenizer = Detokenizer(self.model.tokenizer, request.tokens, skip, request.text is not None)
        if not self.job.echo:
            return []
        if request not in self._echoes:
            self._echoes[request] = self._echo(request)
        progress.offset = len(self._echoes[request]["text"])
        return [self._echoes[request]]

    def _echo(self, request: Request) -> Json:
        tokenizer = self.model.tokenizer
        text = request.text or tokenizer.decode(request.tokens, skip_special_tokens=False)
        first = tokenizer.piece(request.tokens[0])
        added = not tokenizer.decode(request.tokens[:1]) and not text.startswith(first)  # a BOS that the text lacks
        progress = _Progress(Detokenizer(tokenizer, [], False), -len(first) * added)
        logprobs = self._logprobs(progress, request.tokens, request.prompt_logprobs or ())
        return {"text": text, "logprobs": logprobs, "finish_reason": None, "stop_reason": None}

    def _logprobs(self, progress: _Progress, tokens: list[int], entries: Sequence[Logprobs | None]) -> Json | None:
        if self.job.logprobs is None:
            return None
        assert progress.detokenizer
        offsets = []
        for token in tokens:
            offsets.append(max(progress.offset, 0))
            progress.offset += len(progress.detokenizer.push(token))
        return {
            "tokens": [self.model.tokenizer.piece(token) for token in tokens],
            "token_logprobs": [entry and entry[token].logprob for token, entry in zip(tokens, entries, strict=True)],
            "top_logprobs": [entry and _by_text(entry) for entry in entries],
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


def _by_text(entry: Logprobs) -> dict[str, float]:
    """Where tokens read alike, the likeliest speaks for them."""
    found: dict[str, float] = {}
    for value in likeliest(entry):
        found.setdefault(value.decoded_token, value.logprob)
    return found

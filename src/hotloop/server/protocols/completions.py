"""OpenAI's Completions API, at `/v1/completions`."""

from collections import Counter, defaultdict
from itertools import accumulate
from typing import Any

from hotloop.core import checks
from hotloop.core.errors import InputError
from hotloop.frontend.infill import Infill
from hotloop.frontend.output_parser import PartDelta
from hotloop.frontend.request import GenerateRequest, Prompt
from hotloop.outputs import CompletionOutput
from hotloop.server.protocols.errors import Json
from hotloop.server.protocols.generation import GenerationBody
from hotloop.server.protocols.logprobs import Scored, likeliest, scored_prompt
from hotloop.server.protocols.openai import B, OpenAIProtocol, StreamOptions, shared_fields


class CompletionBody(GenerationBody, kw_only=True):
    """The body of `/v1/completions`."""

    prompt: str | list[int | str | list[int]]
    suffix: str = ""
    n: int = 1
    best_of: int | None = None
    echo: bool = False
    logprobs: int | None = None
    top_logprobs: int = 0
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    add_special_tokens: bool = True
    stream_options: StreamOptions | None = None


def prompts_of(given: str | list[int | str | list[int]]) -> list[Prompt]:
    """Reads a `prompt` field, which holds text, token ids, or a list of either."""
    entries = [given] if isinstance(given, str) else given
    kinds = set(map(type, entries))
    if int in kinds and len(kinds) > 1:
        raise InputError("prompt must be text, token ids, or a list of either", "prompt")
    texts_or_ids = entries if kinds - {int} else [entries]
    return [own if isinstance(own, str) else {"prompt_token_ids": own} for own in texts_or_ids]


class PromptProtocol(OpenAIProtocol[B]):
    """A protocol that continues plain prompts, and may be asked for no token at all."""

    def complete(self, body: B) -> None:
        if body.output_config and body.output_config.effort:
            raise InputError("output_config.effort is not supported on this route; leave it out", "output_config")

    def max_tokens(self, default: int | None) -> int | None:
        """Returns the limit for the engine, which always draws a token."""
        given = self.body.max_tokens
        return default if given is None else max(checks.integer("max_tokens", given, 0, 2**63 - 1), 1)

    def adjusted(self, delta: CompletionOutput) -> CompletionOutput:
        if self.body.max_tokens == 0:
            return CompletionOutput(delta.index, logprobs=delta.logprobs and [], finish_reason="length")
        return delta

    def prompt_text(self, position: int) -> str:
        request = self.requests[position]
        return request.text or self.model.tokenizer.decode(request.tokens, skip_special_tokens=False)

    def settled_text(self, position: int, index: int) -> tuple[str, list[Scored]]:
        """Returns the choice's new text, with its logprobs. If those are asked for, text waits for them."""
        last = self.choices[index].last
        if self.params.logprobs is None:
            return last.text, []
        scores = self.add_scores(position, index)
        scores.alignment.keep(last.text)
        scored = scores.take(last=last.finish_reason is not None)
        return "".join(token.share.text for token in scored), scored


class CompletionsProtocol(PromptProtocol[CompletionBody]):
    """One request to continue one or more prompts."""

    body_type, id_prefix, kinds = CompletionBody, "cmpl-", ("text_completion", "text_completion")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._offsets: Counter[int] = Counter()  # The next token of each choice starts here in its text.
        self._chunks: dict[int, list[Json]] = defaultdict(list)  # These gather for a whole answer, by choice.
        self._echoes: dict[int, Json] = {}

    @property
    def repeats_prompt(self) -> bool:
        return self.body.echo or self.body.return_token_ids

    @classmethod
    def read(cls, body: CompletionBody) -> GenerateRequest:
        prompts, format, special = prompts_of(body.prompt), body.asked_format(), body.add_special_tokens
        if not body.suffix:
            return GenerateRequest(prompts=prompts, output_format=format, add_special_tokens=special)
        infills = [Infill(own, body.suffix) for own in prompts if isinstance(own, str)]
        if body.echo or len(infills) < len(prompts):
            raise InputError("suffix needs a prompt that is text, and no echo", "suffix")
        return GenerateRequest(infills=infills, output_format=format, add_special_tokens=special)

    def sampling_fields(self) -> Json:
        body, logprobs = self.body, self.body.top_logprobs or self.body.logprobs
        fields = shared_fields(body) | {"max_tokens": self.max_tokens(16), "logprobs": logprobs}
        if body.echo and logprobs is not None:
            fields["prompt_logprobs"] = max(logprobs, checks.integer("prompt_logprobs", body.prompt_logprobs or 0, 0))
        return fields

    def events(self, position: int, index: int, deltas: list[PartDelta]) -> list[Json]:
        last, chunks, is_first = self.choices[index].last, [], self.choices[index].num_deltas == 1
        if self.body.echo and is_first:
            chunks.append(self._echo(position))
            self._offsets[index] = len(chunks[0]["text"])
        text, scored = self.settled_text(position, index)
        if text or scored or last.finish_reason or self.returns_ids:
            ending = {"finish_reason": last.finish_reason, "stop_reason": last.stop_reason}
            ids = {"token_ids": last.token_ids} if self.returns_ids else {}
            chunks.append({"text": text, "logprobs": self._logprobs(scored, self._offsets[index]), **ending, **ids})
            self._offsets[index] += len(text)
        if not self.body.stream:
            self._chunks[index] += chunks
            return []
        if is_first and self.returns_ids:
            chunks[0] = chunks[0] | self.prompt_details(position)
        return [self.chunk({"index": index, **chunk}) for chunk in chunks]

    def _echo(self, position: int) -> Json:
        """Returns the chunk that repeats a prompt. It is made once, and shared by that prompt's choices."""
        if position not in self._echoes:
            tokenizer, request, text = self.model.tokenizer, self.requests[position], self.prompt_text(position)
            entries = self.generation.prompts[position].logprobs
            logprobs = self._logprobs(scored_prompt(tokenizer, request.tokens, entries, text) if entries else [], 0)
            self._echoes[position] = {"text": text, "logprobs": logprobs, "finish_reason": None, "stop_reason": None}
        return self._echoes[position]

    def _logprobs(self, scored: list[Scored], offset: int) -> Json | None:
        """Returns the logprobs of tokens whose text starts at that offset, if they were asked for."""
        if self.params.logprobs is None:
            return None
        return {
            "tokens": [self.token_name(share.token, share.text) for share, _ in scored],
            "token_logprobs": [entry and entry[share.token].logprob for share, entry in scored],
            "top_logprobs": [token.entry and self._by_text(token) for token in scored],
            "text_offset": [*accumulate((len(share.text) for share, _ in scored), initial=offset)][:-1],
        }

    def _by_text(self, scored: Scored) -> dict[str, float]:
        """Returns the top logprobs by their tokens' text. Where tokens read alike, the likeliest one is kept."""
        found: dict[str, float] = {}
        for place, (token, value) in enumerate(likeliest(scored.entry or {})):
            if (is_own := token == scored.share.token) or place < (self.params.logprobs or 0):
                text = scored.share.text if is_own else value.decoded_token
                found.setdefault(self.token_name(token, text), value.logprob)
        return found

    def response(self) -> Json:
        choices, details = [], [*map(self.prompt_details, range(len(self.requests)))]
        for index, chunks in sorted(self._chunks.items()):
            choice = {"index": index, **chunks[-1], "text": "".join(chunk["text"] for chunk in chunks)}
            if names := choice["logprobs"]:
                choice["logprobs"] = {name: [item for c in chunks for item in c["logprobs"][name]] for name in names}
            if self.returns_ids:
                choice["token_ids"] = [token for chunk in chunks for token in chunk.get("token_ids", ())]
            choices.append(choice | details[index // self.params.n])
        return self.whole(choices)

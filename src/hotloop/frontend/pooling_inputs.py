"""Tokenises the texts and the pairs of texts that an embedder, a reranker or a classifier reads."""

import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple, TypeAlias

from hotloop.abi.batch import Capacity
from hotloop.core import checks
from hotloop.core.errors import ContextError, InputError, brief
from hotloop.models.pooling_config import PoolingConfig
from hotloop.pooling_params import PoolingParams
from hotloop.tokenizer.tokenizer import Tokenizer

Render: TypeAlias = Callable[[list[dict[str, str]]], str]  # This runs the chat template on some messages.
_CHUNK = 512  # So many texts are tokenised at once, which bounds the memory of the tokenizer's own results.
_HUGE_CHARS = 1 << 20


class Encoded(NamedTuple):
    """One input of the model."""

    tokens: bytes  # These are int32, which take far less memory than a list.
    second_start: int = 0  # A pair's second segment starts at this token.
    skip: int = 0  # So many tokens at its start are left out of the pooling.
    is_cut: bool = False


@dataclass(frozen=True)
class Preparation:
    """How the inputs of one call are prepared."""

    params: PoolingParams
    param: str  # The inputs came from this argument or field.
    prompt: str = ""
    document_tokens: int | None = None  # If set, an input's last text is cut to so many tokens, or to what fits.
    prompt_tokens: Sequence[int] = ()  # A text that is cut at its start keeps these.


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around a text or a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    first_share: int | None = None  # If there are two segments, so many of the tokens between belong to the first.


class PoolingInputs:
    """Makes a model's inputs. One that is too long is refused, unless the settings say how to cut it."""

    def __init__(
        self, tokenizer: Tokenizer, config: PoolingConfig, capacity: Capacity, max_chars: int, render: Render
    ) -> None:
        self._tokenizer, self._config, self._capacity = tokenizer, config, capacity
        self._max_chars, self._render = max_chars, render

    def encode(self, inputs: Sequence[tuple[Any, ...]], how: Preparation) -> Iterator[Encoded]:
        """Yields the tokens of each input, which is one text, one list of token ids, or a query and a document."""
        if (how.params.truncate_prompt_tokens or 0) > self._capacity.context:  # No text that fits is that long.
            how = replace(how, params=replace(how.params, truncate_prompt_tokens=None))
        prefix, skip = "" if self._config.uses_template else how.prompt, 0
        if prefix:
            how = replace(how, prompt_tokens=self._tokenize([prefix], "instruction")[0])
            skip = 0 if self._config.include_prompt else len(self._frames[0].before) + len(how.prompt_tokens)
        for first in range(0, len(inputs), _CHUNK):
            chunk = [self._checked(own, how, n) for n, own in enumerate(inputs[first : first + _CHUNK], first)]
            prefixed = cache(prefix.__add__)  # All pairs may share one long query.
            chunk = [own if isinstance(own, list) else (prefixed(own[0]), *own[1:]) for own in chunk]
            texts = list(dict.fromkeys(text for own in chunk if isinstance(own, tuple) for text in own))
            ids = dict(zip(texts, self._tokenize(texts, how.param), strict=True))
            for number, own in enumerate(chunk, first):
                if isinstance(own, list):
                    yield self._framed([own], Frame([], [], []), 0, replace(how, prompt_tokens=()), number)
                elif self._config.uses_template:
                    yield self._templated(own, [ids[text] for text in own], how, number)
                else:
                    yield self._framed([ids[text] for text in own], self._frames[len(own) - 1], skip, how, number)

    def _checked(self, given: tuple[Any, ...], how: Preparation, number: int) -> tuple[str, ...] | list[int]:
        """Returns an input's texts, or the token ids that stand for it."""
        if len(given) == 1 and isinstance(own := given[0], Mapping) and len(own) == 1:
            given = (own.get("prompt_token_ids", own.get("prompt", own)),)
        if len(given) == 1 and isinstance(given[0], list | tuple):
            if how.params.instruction or how.params.prompt_name:
                raise InputError("token ids are read as they are, so they take no prompt; give text", how.param)
            return checks.token_ids(how.param, given[0], self._capacity.vocabulary)
        place = f"in {how.param}, entry {number}"
        for text in given:
            if not isinstance(text, str):
                raise InputError(f"{place} must be text, not {brief(text)}", how.param)
            if len(text) > self._max_chars:
                limit = f"{self._max_chars} characters, the limit of --max-prompt-chars"
                raise ContextError(f"{place} has more than {limit}; shorten it", how.param)
            # Tokenising megabytes only to refuse them would take seconds.
            is_huge = len(text) > _HUGE_CHARS and how.params.truncate_prompt_tokens is None and not how.document_tokens
            if is_huge and (fewest := len(text) // self._tokenizer.longest_token) > self._capacity.context:
                raise self._too_long(f"at least {fewest}", how, number)
        return given

    def _tokenize(self, texts: list[str], param: str) -> list[list[int]]:
        return self._tokenizer.encode_all([*map(self._lowered, texts)] if self._config.lowercase else texts, param)

    def _lowered(self, text: str) -> str:
        """Lowercases as a tokenizer does, which spares special tokens and has no rule for a word's last sigma."""
        pieces = self._special.split(text)
        pieces[::2] = [own.replace("\u03a3", "\u03c3").lower() for own in pieces[::2]]
        return "".join(pieces)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        spellings = [own.content for own in self._tokenizer.added_tokens().values() if not own.normalized]
        return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")

    @cached_property
    def _frames(self) -> tuple[Frame, Frame]:
        """Finds what the tokenizer adds to a text and to a pair, by where known tokens come to lie."""
        first, second = self._tokenize(["a", "b"], "tokenizer")
        single, (pair, segments) = self._tokenizer.encode("a"), self._tokenizer.encode_pair("a", "b")
        lone, start = single.index(first[0]), pair.index(first[0])
        stop = start + len(first)
        restart = pair.index(second[0], stop)
        share = segments[stop:].count(0) if any(segments) else None
        around_pair = Frame(pair[:start], pair[stop:restart], pair[restart + len(second) :], share)
        return Frame(single[:lone], [], single[lone + len(first) :]), around_pair

    def _framed(self, parts: list[list[int]], frame: Frame, skip: int, how: Preparation, number: int) -> Encoded:
        first, *second = kept = self._fitted(parts, sum(map(len, frame[:3])), how, number)
        tokens = [*frame.before, *first, *frame.between, *(second[0] if second else ()), *frame.after]
        start = 0 if frame.first_share is None else len(frame.before) + len(first) + frame.first_share
        return Encoded(self._packed(tokens, how, number), start, skip, kept != parts)

    def _templated(self, texts: tuple[str, ...], parts: list[list[int]], how: Preparation, number: int) -> Encoded:
        """Cuts texts before they go through the template, so that its own tokens all stay."""
        system = [{"role": "system", "content": how.prompt}] if how.prompt else []
        roles, kept, added = ("user",) if len(texts) == 1 else ("query", "document"), parts, 0
        if sum(map(len, parts)) > 2 * self._limit(how):  # Else a long query would be tokenised whole for each pair.
            kept = self._fitted(parts, added, how, number)
        while True:
            pairs = zip(texts, parts, kept, strict=True)
            texts = tuple(text if own == whole else self._tokenizer.decode(own, False) for text, whole, own in pairs)
            messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
            tokens = self._tokenizer.encode(self._render([*system, *messages]), add_special_tokens=False)
            # A cut text may be tokenised a little differently, so this can take more than one round.
            added = max(
                added + (len(tokens) > self._limit(how) and kept is not parts), len(tokens) - sum(map(len, kept))
            )
            shorter = self._fitted(parts, added, how, number)
            if len(tokens) <= self._limit(how) and (kept is not parts or shorter == parts):
                return Encoded(self._packed(tokens, how, number), is_cut=kept is not parts)
            kept = shorter

    def _limit(self, how: Preparation) -> int:
        asked = how.params.truncate_prompt_tokens
        return self._capacity.context if asked is None or asked == -1 else asked

    def _fitted(self, parts: list[list[int]], added: int, how: Preparation, number: int) -> list[list[int]]:
        """Returns as much of each part as may stay, beside so many tokens of the model's own."""
        room, lengths = self._limit(how) - added, [*map(len, parts)]
        if how.document_tokens:
            lengths[-1] = min(lengths[-1], how.document_tokens)
            if how.params.truncate_prompt_tokens is None and (left := room - sum(lengths[:-1])) > 0:
                lengths[-1] = min(lengths[-1], left)
        if sum(lengths) > room:
            if how.params.truncate_prompt_tokens is None:
                raise self._too_long(str(added + sum(map(len, parts))), how, number)
            if room < len(parts):
                problem = f"the model adds {added} tokens of its own, which leave no room for the text"
                raise InputError(f"{problem}; raise truncate_prompt_tokens", "truncate_prompt_tokens")
            # As in transformers, the longer text of a pair is cut first.
            shorter = min(*lengths, room // 2) if len(parts) == 2 else 0
            lengths = [shorter, room - shorter] if lengths[0] <= lengths[-1] else [room - shorter, shorter]
        # The prompt's last token may have merged with the text's first.
        prompt = parts[0][: sum(takewhile(bool, map(eq, parts[0], how.prompt_tokens)))]
        if prompt and lengths[-len(parts)] < min(len(prompt) + 1, len(parts[0])):
            problem = f"the prompt has {len(prompt)} tokens, so cutting entry {number} would leave none of its text"
            raise InputError(f"in {how.param}, {problem}; shorten the prompt, or allow more tokens", how.param)
        kept = zip(parts, lengths[-len(parts) :], strict=True)
        if how.params.truncation_side == "right":
            return [own[:n] for own, n in kept]
        first, *others = [own[len(own) - n :] for own, n in kept]
        return [[*prompt, *first[len(prompt) :]], *others]

    def _too_long(self, tokens: str, how: Preparation, number: int) -> ContextError:
        problem = f"entry {number} has {tokens} tokens, but the maximum context length is {self._capacity.context}"
        return ContextError(f"in {how.param}, {problem}; split it, or set truncate_prompt_tokens to -1", how.param)

    def _packed(self, tokens: list[int], how: Preparation, number: int) -> bytes:
        if not tokens:
            raise InputError(f"in {how.param}, entry {number} is empty; give at least one token", how.param)
        if max(tokens) >= self._capacity.vocabulary:
            checks.token_ids(how.param, tokens, self._capacity.vocabulary)
        return array("i", tokens).tobytes()

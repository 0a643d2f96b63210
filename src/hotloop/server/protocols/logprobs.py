"""Pairs each token's logprobs with its share of the text, for chat completions and completions."""

from collections import deque
from typing import NamedTuple

from hotloop.engine.request import EngineRequest
from hotloop.outputs import CompletionOutput, Logprob, Logprobs
from hotloop.tokenizer.alignment import Alignment, TokenText
from hotloop.tokenizer.detokenizer import Detokenizer
from hotloop.tokenizer.tokenizer import Tokenizer


class Scored(NamedTuple):
    """A token's share of the text, with its logprobs."""

    share: TokenText
    entry: Logprobs | None  # The first token of a prompt has none.


class ScoredText:
    """Holds one choice's logprobs until each token's text is known. The caller tells `alignment` what it sends."""

    def __init__(self, tokenizer: Tokenizer, request: EngineRequest) -> None:
        skip = request.params.skip_special_tokens
        detokenizer = Detokenizer(tokenizer, request.tokens, skip, request.text is not None)
        self.alignment = Alignment(tokenizer, detokenizer, request.markers)
        self._silent = frozenset() if request.params.include_stop_str_in_output else request.stop_tokens
        self._entries: deque[Logprobs] = deque()

    def add(self, delta: CompletionOutput) -> None:
        for token in delta.token_ids:
            self.alignment.add_token(token, silent=token in self._silent)
        self.alignment.add_text(delta.text)
        self._entries += delta.logprobs or ()

    def take(self, last: bool = False) -> list[Scored]:
        return [Scored(share, self._entries.popleft()) for share in self.alignment.take(last)]


def scored_prompt(tokenizer: Tokenizer, tokens: list[int], logprobs: list[Logprobs | None], text: str) -> list[Scored]:
    """Pairs the tokens of a prompt with their logprobs. `text` is the prompt as it is echoed."""
    first = tokens[0]
    is_added_bos = not tokenizer.decode([first]) and not text.startswith(tokenizer.piece(first))
    alignment = Alignment(tokenizer, Detokenizer(tokenizer, [], False))
    for index, token in enumerate(tokens):
        alignment.add_token(token, silent=is_added_bos and index == 0)
    alignment.add_text(text)
    alignment.keep(text)
    return list(map(Scored, alignment.take(last=True), logprobs))


def likeliest(entry: Logprobs) -> list[tuple[int, Logprob]]:
    return sorted(entry.items(), key=lambda item: item[1].rank)

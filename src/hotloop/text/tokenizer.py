"""A checkpoint's tokenizer.json, through either major version of the `tokenizers` library."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from hotloop.core.documents import Document, Folder
from hotloop.core.errors import CheckpointError, InputError, reason

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _add_tokens(tokenizer: Any, added: Document) -> None:
    """Fine-tunes sometimes list their new tokens in tokenizer_config.json alone, where transformers finds them too."""
    tokens = []
    for token_id in sorted(added.values, key=int):
        entry = added.section(token_id)
        flags = {name: entry.flag(name, False) for name in _TOKEN_FLAGS if name in entry}
        tokens.append(tokenizers.AddedToken(entry.text("content"), **flags))
    tokenizer.add_tokens(tokens)  # one that is there already keeps its id


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        path, text = folder.source("tokenizer.json"), folder.text("tokenizer.json")
        added = folder.document("tokenizer_config.json", optional=True).section("added_tokens_decoder")
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(text)
            _add_tokens(loaded, added)
            # A file saved during training may ask for these, and a prompt must never be cut or padded.
            if hasattr(loaded, "compile"):
                loaded.truncation = loaded.padding = None
                loaded = loaded.compile()
            else:
                loaded.no_truncation()
                loaded.no_padding()
        except Exception as error:  # the library raises plain `Exception`
            raise CheckpointError(f"{path} is not a usable tokenizer: {reason(error)}") from error
        self._tokenizer = loaded
        self._pieces: dict[int, str] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode at character {error.start}", "prompt") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def piece(self, token: int) -> str:
        """A token's text in mid-sentence. Alone, it might lose a leading space."""
        if token not in self._pieces:
            before = self.decode(self._letter)
            self._pieces[token] = self.decode([*self._letter, token], skip_special_tokens=False).removeprefix(before)
        return self._pieces[token]

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @cached_property
    def _letter(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)

    @cached_property
    def longest_token(self) -> int:
        """In characters; at least what the token stands for."""
        return max(map(len, self.vocabulary()))

"""Loads a checkpoint's tokenizer, through either major version of the `tokenizers` library."""

import json
import re
import secrets
import threading
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from hotloop.core.errors import CheckpointError, InputError, reason
from hotloop.core.json_config import Folder, JsonConfig

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# A byte-level vocabulary spells the visible bytes of Latin-1 as themselves, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_ALPHABET = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + n): byte for n, byte in enumerate(_HIDDEN)}
_PARALLEL_TEXTS = 64  # For fewer, waking the library's threads takes longer than they save.
_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # how a byte-fallback vocabulary spells a byte


def _add_tokens(tokenizer: Any, added: JsonConfig) -> None:
    """Adds the tokens that tokenizer_config.json lists, as transformers does. Some fine-tunes list them only there."""
    tokens = []
    for token_id in sorted(added.values, key=int):
        entry = added.get_object(token_id)
        flags = {name: entry.get_bool(name, False) for name in _TOKEN_FLAGS if name in entry}
        tokens.append(tokenizers.AddedToken(entry.get_str("content"), **flags))
    tokenizer.add_tokens(tokens)  # one that is there already keeps its id


def _finished(loaded: Any) -> Any:
    """Turns off truncation and padding, which a file that was saved during training may ask for."""
    if hasattr(loaded, "compile"):
        loaded.truncation = loaded.padding = None
        return loaded.compile()
    loaded.no_truncation()
    loaded.no_padding()
    return loaded


def read_tokenizer(folder: Folder) -> tuple[str, str]:
    """Returns the path of the vocabulary, and the text of a tokenizer.json, which is built if the folder has none."""
    if "tokenizer.json" not in folder:
        from hotloop.tokenizer.vocabulary_files import built_tokenizer  # Few checkpoints need this.

        if built := built_tokenizer(folder):
            return built
    return folder.source("tokenizer.json"), folder.text("tokenizer.json")


class MarkedText(str):
    """A prompt in which a control token counts only where a span says so. Elsewhere its spelling is ordinary text."""

    controls: frozenset[int]
    spans: list[tuple[int, int]]
    has_literals: bool  # whether one is spelled outside the spans

    def counts(self) -> Counter[str]:
        """Returns how often each control token occurs."""
        return Counter(self[start:end] for start, end in self.spans)


class Tokenizer:
    """Encodes text as token ids and decodes them, as the checkpoint's tokenizer does in transformers."""

    def __init__(self, folder: Folder) -> None:
        path, text = read_tokenizer(folder)
        added = folder.document("tokenizer_config.json", optional=True).get_object("added_tokens_decoder")
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(text)
            _add_tokens(loaded, added)
            loaded = _finished(loaded)
        except Exception as error:  # the library raises plain `Exception`
            raise CheckpointError(f"{path} is not a usable tokenizer: {reason(error)}") from error
        self._tokenizer, self._folder, self._path, self._file_length = loaded, folder, path, len(text)
        self._secret = str(secrets.randbits(96))
        self._renamed: dict[frozenset[int], Any] = {}
        self._renaming = threading.Lock()
        self._pieces: dict[int, str] = {}

    def check_fits(self, vocabulary: int) -> None:
        """Raises if it has more tokens than a model. Added ones do not count, since some stand for images."""
        if (size := max(set(self.vocabulary().values()) - self.added_tokens().keys(), default=0) + 1) > vocabulary:
            problem = f"{self._path} has {size} tokens, but the model has {vocabulary}"
            raise CheckpointError(f"{problem}; give the tokenizer that it was trained with")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode at character {error.start}", "prompt") from None
        if isinstance(text, MarkedText) and text.has_literals:
            return self._encode_marked(text, add_special_tokens)
        ids = list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        if isinstance(text, MarkedText) and sum(map(text.controls.__contains__, ids)) > len(text.spans):
            return self._encode_marked(text, add_special_tokens)  # The normaliser has made one of other characters.
        return ids

    def encode_all(self, texts: list[str], param: str) -> list[list[int]]:
        """Encodes plain texts with no special tokens, on all cores if they are many. `param` names their source."""
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise InputError(f"{param} holds a lone surrogate, which is not valid Unicode", param) from None
        if len(texts) < _PARALLEL_TEXTS:
            return [self._tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        return [own.ids for own in self._tokenizer.encode_batch(texts, add_special_tokens=False)]

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """Returns the ids of a pair with its special tokens, and the segment of each."""
        (encoding,) = self._tokenizer.encode_batch([(first, second)])
        return list(encoding.ids), list(encoding.type_ids)

    def _encode_marked(self, text: MarkedText, add_special_tokens: bool) -> list[int]:
        """Encodes with a copy of the tokenizer whose control tokens have secret spellings, which only the spans get."""
        with self._renaming:
            if text.controls not in self._renamed:
                self._renamed[text.controls] = self._with_renamed(text.controls)
        pieces, read = [], 0
        for start, end in text.spans:
            pieces += [text[read:start], self._secret_name(self._tokenizer.token_to_id(text[start:end]))]
            read = end
        secret = "".join(pieces) + text[read:]
        return list(self._renamed[text.controls].encode(secret, add_special_tokens=add_special_tokens).ids)

    def _secret_name(self, token: int) -> str:
        return f"<{self._secret}_{token}>"

    def _with_renamed(self, controls: frozenset[int]) -> Any:
        """Returns a copy of the tokenizer in which these tokens have secret spellings.

        The library can turn off special tokens, but not markers such as `<tool_call>`, nor for a part of a text.
        """
        if len(text := read_tokenizer(self._folder)[1]) != self._file_length:
            raise CheckpointError(f"{self._path} has changed; load the model again")
        document, added = json.loads(text), sorted(self.added_tokens().items())
        names = {token.content: self._secret_name(id) for id, token in added if id in controls}
        document["added_tokens"] = [
            {"id": id, "content": names.get(token.content, token.content)}
            | {flag: getattr(token, flag) for flag in _TOKEN_FLAGS}
            for id, token in added
        ]
        model = document["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(piece, piece): id for piece, id in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        if "merges" in model:
            pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
            model["merges"] = [pair for pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        return _finished(tokenizers.Tokenizer.from_str(json.dumps(document)))

    def added_tokens(self) -> dict[int, Any]:
        """Returns the library's `AddedToken` for each id that has one."""
        loaded = self._tokenizer
        return dict(loaded.added_tokens if hasattr(loaded, "added_tokens") else loaded.get_added_tokens_decoder())

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def piece(self, token: int) -> str:
        """Returns a token's text in mid-sentence. Decoded alone, it might lose a leading space."""
        if token not in self._pieces:
            before = self.decode(self._letter)
            self._pieces[token] = self.decode([*self._letter, token], skip_special_tokens=False).removeprefix(before)
        return self._pieces[token]

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token stands for. They need not be whole characters, so `piece` can lose them."""
        if "\ufffd" in (piece := self.piece(token)):
            spelled = self._tokenizer.id_to_token(token)
            if fallback := _FALLBACK.fullmatch(spelled):
                return bytes.fromhex(fallback[1])
            if all(character in _ALPHABET for character in spelled):
                return bytes(_ALPHABET[character] for character in spelled)
        return piece.encode()

    def spelling(self, token: int) -> str | None:
        """Returns a token as the vocabulary spells it, such as `Ġworld`."""
        found: str | None = self._tokenizer.id_to_token(token)
        return found

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The spelling of each token that decoding can skip."""
        return {id: token.content for id, token in self.added_tokens().items() if token.special}

    @cached_property
    def special_spellings(self) -> frozenset[str]:
        return frozenset(self.special_tokens.values())

    @cached_property
    def _letter(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)

    @cached_property
    def longest_token(self) -> int:
        """An upper bound on the number of characters that one token stands for."""
        return max(map(len, self.vocabulary()))

"""The bytes that a token stands for. They need not be whole characters, so decoding a token alone can lose them."""

import re
from weakref import WeakKeyDictionary

from hotloop.tokenizer.tokenizer import Tokenizer

# A byte-level vocabulary spells the visible bytes of Latin-1 as themselves, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_ALPHABET = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + n): byte for n, byte in enumerate(_HIDDEN)}
_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # how a byte-fallback vocabulary spells a byte
_SPELLINGS: WeakKeyDictionary[Tokenizer, dict[int, str]] = WeakKeyDictionary()


def spellings(tokenizer: Tokenizer) -> dict[int, str]:
    """By id, each token as the vocabulary spells it. The first call for a tokenizer takes a moment."""
    if tokenizer not in _SPELLINGS:
        _SPELLINGS[tokenizer] = {token: spelled for spelled, token in tokenizer.vocabulary().items()}
    return _SPELLINGS[tokenizer]


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    if "\ufffd" in (piece := tokenizer.piece(token)):
        spelled = spellings(tokenizer).get(token, piece)
        if fallback := _FALLBACK.fullmatch(spelled):
            return bytes.fromhex(fallback[1])
        if all(character in _ALPHABET for character in spelled):
            return bytes(_ALPHABET[character] for character in spelled)
    return piece.encode()

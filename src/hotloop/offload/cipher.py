"""Encrypts KV pages with AES-256-GCM, each under a key that can be derived only from the block's secret.

Every write draws a random nonce, which also enters the key. So no key encrypts twice, even when many processes, groups
and ranks store pages for the same block.
"""

import hashlib
import os
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

NONCE_BYTES, MAC_BYTES = 12, 16  # GCM calls the MAC a tag, but here a tag is a block's name.


class PageCipher:
    """Encrypts and decrypts pages of one size. One thread may do each at once, and both release the GIL."""

    def __init__(self, root: bytes, page_bytes: int) -> None:
        self._root, self._page_bytes = root, page_bytes

    @cached_property
    def _encrypted(self) -> memoryview:
        return memoryview(bytearray(self._page_bytes + MAC_BYTES))

    @cached_property
    def _to_decrypt(self) -> memoryview:
        return memoryview(bytearray(self._page_bytes + MAC_BYTES))

    @property
    def incoming(self) -> memoryview:
        """The buffer in which `decrypt` expects the ciphertext."""
        return self._to_decrypt[:-MAC_BYTES]

    def encrypt(self, secret: bytes, page: bytearray) -> tuple[bytes, memoryview, bytes]:
        """Returns the nonce, the ciphertext and the MAC. The next call overwrites the ciphertext."""
        nonce, output = os.urandom(NONCE_BYTES), self._encrypted
        self._keyed(secret, nonce).encrypt_into(nonce, page, None, output)
        return nonce, output[:-MAC_BYTES], bytes(output[-MAC_BYTES:])

    def decrypt(self, secret: bytes, nonce: bytes, mac: bytes, into: bytearray) -> bool:
        """Decrypts what is in `incoming`. Returns False if it is damaged, or was not encrypted with that secret."""
        from cryptography.exceptions import InvalidTag

        self._to_decrypt[-MAC_BYTES:] = mac
        try:
            self._keyed(secret, nonce).decrypt_into(nonce, self._to_decrypt, None, into)
        except InvalidTag:
            return False
        return True

    def _keyed(self, secret: bytes, nonce: bytes) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # a start need not wait for this import

        assert secret
        return AESGCM(hashlib.sha256(b"hotloop page key" + self._root + nonce + secret).digest())

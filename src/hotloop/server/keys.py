"""API keys: where they come from, and the tenant that each stands for."""

import hashlib
import os
from functools import cache

from hotloop.core.errors import InputError

# A command that replaces another server's must not drop its key.
KEY_VARIABLES = "HOTLOOP_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"


def keys_from_environment() -> list[str]:
    """A variable that is set but empty is most likely a secret that failed to arrive, so it never means "no key"."""
    given = {name: os.environ[name] for name in KEY_VARIABLES if name in os.environ}
    keys = [key for key in given.values() if key.strip()]
    if given and not keys:
        raise InputError(f"the API key in {next(iter(given))} is empty; give one, or unset the variable", "api_key")
    return keys[:1]


@cache
def tenant_of(key_digest: bytes) -> bytes:
    """The hash is a slow one, so that a key is hard to guess from the cache files that derive from its tenant."""
    return hashlib.scrypt(key_digest, salt=b"hotloop tenant", n=2**12, r=8, p=1, dklen=32)

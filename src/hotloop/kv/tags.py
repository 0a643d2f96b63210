"""How blocks are named, so that a name gives away neither the block's text nor its tenant.

A full block's identity is a hash of its tenant, its salt and every token up to its end. The identity is a secret,
because the slow tier derives the block's encryption key from it. Indexes and files hold only the block's tag, which is
a one-way hash of the identity followed by a mark that lets a tenant find its own blocks.
"""

import hashlib

TAG_BYTES, _MARK_BYTES = 32, 8


def chain_start(root: bytes, tenant: bytes, salt: bytes) -> bytes:
    """Returns the hash that comes before a sequence's first block. The lengths keep the three parts distinct."""
    return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in (root, tenant, salt))).digest()


def tenant_mark(tenant: bytes) -> bytes:
    """Returns the bytes that the tags of all this tenant's blocks end with."""
    return hashlib.sha256(b"hotloop tenant mark" + tenant).digest()[:_MARK_BYTES]


def make_tag(block_hash: bytes, mark: bytes) -> bytes:
    return hashlib.sha256(b"hotloop block tag" + block_hash).digest()[: TAG_BYTES - _MARK_BYTES] + mark

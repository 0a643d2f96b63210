"""Bookkeeping for the KV cache. It knows no device."""

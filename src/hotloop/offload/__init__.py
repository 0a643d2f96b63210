"""Moves pages of the KV cache between the device and a slower tier: the disk, or pinned host memory."""

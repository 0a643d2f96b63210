"""Caches packed copies of checkpoints and their digests, and deletes those that have gone stale."""

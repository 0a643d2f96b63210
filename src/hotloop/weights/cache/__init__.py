"""The cache folder for weights: packed copies of checkpoints, their digests, and the deletion of stale files."""

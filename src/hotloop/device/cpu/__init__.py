"""Runs plans on the host's own processor, with a pool of threads."""

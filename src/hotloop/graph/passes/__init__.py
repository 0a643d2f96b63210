"""Rewrites of a model's graph."""

"""Holds the passes that rewrite a model's graph before it is lowered."""

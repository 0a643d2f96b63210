"""Reads the flags and keyword arguments of vLLM and llama-server as hotloop's options.

Each tool has a table, in which a flag works, is ignored with a notice, or is refused with what to use in its place.
"""

"""Describes each GGUF architecture: its config keys, its tensor names and its tensor layouts."""

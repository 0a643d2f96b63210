"""Checkpoints in; packed, quantised buffers out."""

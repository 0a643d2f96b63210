"""Finds a checkpoint's tensors, and packs them into the quantised buffers that kernels read."""

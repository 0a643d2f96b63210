"""Measures the engine against the hardware's limits, and tunes its kernels."""

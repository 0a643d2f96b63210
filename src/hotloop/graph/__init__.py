"""Represents a model as a graph of ops, rewrites it in passes, and lowers it to calls of a device's kernels."""

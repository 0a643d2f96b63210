"""Symmetric memory: each rank's window, the barrier, and the kernels that read and write other ranks' windows."""

"""Holds the kernels that are written for CPUs."""

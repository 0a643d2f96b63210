"""Holds the kernels that are written for NVIDIA GPUs from sm_80 on."""

"""Kernels, with their tilings, epilogues and memory layouts."""

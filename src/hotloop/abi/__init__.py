"""Defines what kernels and the host agree on: the layout of a step, data types, and a rank's place among the others."""

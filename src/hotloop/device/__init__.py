"""Provides devices and their memory, compiled kernels, and plans: lists of kernel calls that run as one."""

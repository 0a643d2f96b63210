"""Devices, their memory, compiled kernels, and plans: tables of calls that run as one."""

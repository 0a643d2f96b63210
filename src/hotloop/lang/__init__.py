"""Implements the kernel language: Python functions that are traced, by operator overloading, to LLVM IR."""

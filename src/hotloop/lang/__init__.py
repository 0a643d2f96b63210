"""The kernel language: Python functions, traced by operator overloading to LLVM IR."""

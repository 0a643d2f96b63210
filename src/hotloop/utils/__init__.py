"""Modules under the names from which scripts that were written for vLLM import."""

"""Alternates hotloop and both forks of llama.cpp on SmolLM2-1.7B in GGUF's smaller types, and prints a table.

    python benchmarks/gguf_types.py --llama-cpp BIN --ik-llama-cpp BIN --gguf FOLDER --text wiki.test.raw

The flags are those of compare.py. FOLDER holds the f16 file, and what llama-quantize makes of it for each of `TYPES`.
"""

from compare import LARGE
from models import print_comparison, read_flags
from peers import Model

TYPES = "Q2_K", "Q3_K_M", "IQ3_S", "IQ4_XS", "IQ4_NL"

if __name__ == "__main__":
    print_comparison([Model(LARGE, name) for name in TYPES], read_flags(__doc__))

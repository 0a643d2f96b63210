"""Alternates hotloop and both forks of llama.cpp on SmolLM2-1.7B in GGUF's smaller types, and prints a table.

    python benchmarks/gguf_types.py --llama-cpp BIN --ik-llama-cpp BIN --gguf FOLDER --text wiki.test.raw

The flags are those of compare.py. FOLDER holds the f16 file, and what llama-quantize makes of it for each of `TYPES`.
"""

from compare import LARGE
from models import forks, print_comparison, read_flags
from peers import Model

TYPES = "Q2_K", "Q3_K_M", "IQ3_S", "IQ4_XS", "IQ4_NL"
CHUNKS = 2  # of the text, for KL divergence

if __name__ == "__main__":
    llama, fork = forks(flags := read_flags(__doc__))
    # The matmuls take nearly all the time, so the settings of attention and the KV cache hardly matter.
    llama.settings, fork.settings = ("-fa on",), ("-rtr -fa on -mqkv -muge", "-fa on")
    print_comparison([Model(LARGE, name) for name in TYPES], flags, llama, fork, CHUNKS)

"""Has llama.cpp's converter write a GGUF file of each architecture into gguf/, from the tiny checkpoints.

Run it in the project's own environment, with LLAMA_CPP and LLAMA_CPP_PYTHON set as for `make test-long`:
`python tests/reference/make_ggufs.py [NAME ...]`.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.ggufs import FIXTURES, convert, write_convertible

NAMES = ["mixtral", "smollm3", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma2", "gemma3", "gemma4"]
NAMES += ["phi3-long", "granite", "granitemoe", "gpt2", "gpt_oss"]
NAMES += ["lfm2", "lfm2_moe", "lfm3", "granitemoehybrid", "nemotron_h", "nemotron_h-moe"]
NAMES += ["ministral3", "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "muse_glimmer", "deepseek_v3", "glm4_moe_lite"]

if __name__ == "__main__":
    FIXTURES.mkdir(exist_ok=True)
    for name in sys.argv[1:] or NAMES:
        with TemporaryDirectory() as scratch:
            # The checkpoints are in bfloat16, so no weight is rounded.
            convert(write_convertible(name, Path(scratch) / name), FIXTURES / f"{name}.gguf", "--outtype", "bf16")

"""Alternates hotloop and both forks of llama.cpp on random weights in the shape of Qwen3.5-0.8B, at 4 bits.

    python benchmarks/hybrids.py --llama-cpp BIN --ik-llama-cpp BIN --source TREE --torch-python PYTHON \\
        --gguf FOLDER --text wiki.test.raw

The flags are those of compare.py. On its first run it writes the checkpoint to FOLDER, and converts it with the
converter in llama.cpp's source TREE, for which PYTHON has torch and transformers.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from models import forks, print_comparison, read_flags
from peers import Model
from safetensors.numpy import save_file

from hotloop.weights.gguf.header import read_header
from hotloop.weights.gguf.vocabulary import tokenizer_files

WIDTH, INNER, VOCABULARY, LAYERS = 1024, 3584, 248320, 24
CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
}
_NORMS = {"input_layernorm.weight": (WIDTH,), "post_attention_layernorm.weight": (WIDTH,)}
_MLP = {"gate_proj": (INNER, WIDTH), "up_proj": (INNER, WIDTH), "down_proj": (WIDTH, INNER)}
_ATTENTION = {"q_proj": (4096, WIDTH), "k_proj": (512, WIDTH), "v_proj": (512, WIDTH), "o_proj": (WIDTH, 2048)}
_ATTENTION |= {"q_norm": (256,), "k_norm": (256,)}
_DELTA = {"in_proj_qkv": (6144, WIDTH), "in_proj_z": (2048, WIDTH), "in_proj_a": (16, WIDTH), "in_proj_b": (16, WIDTH)}
_DELTA |= {"conv1d": (6144, 1, 4), "norm": (128,), "out_proj": (WIDTH, 2048)}


def random_tensors() -> dict[str, np.ndarray]:
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens.weight": (VOCABULARY, WIDTH), "norm.weight": (WIDTH,)}
    for layer in range(LAYERS):
        mixer, matrices = ("linear_attn", _DELTA) if (layer + 1) % 4 else ("self_attn", _ATTENTION)
        own = _NORMS | {f"mlp.{name}.weight": shape for name, shape in _MLP.items()}
        own |= {f"{mixer}.{name}.weight": shape for name, shape in matrices.items()}
        own |= dict.fromkeys(["linear_attn.A_log", "linear_attn.dt_bias"], (16,)) if matrices is _DELTA else {}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32)
        if name.endswith(("A_log", "dt_bias")):
            values -= 1.5
        elif name == "norm.weight":  # Mixed signs, or the tied head would be certain of the token that it just read.
            values = values / 2 - 1
        else:  # Each layer adds little, as in a trained model, or rounding errors would grow without bound.
            values *= shape[-1] ** -0.5 * (0.1 if "o_proj" in name or "out_proj" in name or "down_proj" in name else 1)
            values = values * (4 if "embed" in name else 1) + ("linear_attn.norm" in name)
        tensors[f"model.{name}"] = values.astype(ml_dtypes.bfloat16)
    return tensors


def write_model(model: Model, flags: argparse.Namespace) -> None:
    """The tokenizer is the real one, from llama.cpp's tests."""
    (folder := Path(model.hub_id)).mkdir(parents=True, exist_ok=True)
    save_file(random_tensors(), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
    vocabulary = tokenizer_files(read_header(flags.source / "models/ggml-vocab-qwen35.gguf").metadata)
    (folder / "tokenizer.json").write_text(vocabulary["tokenizer.json"])
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    whole = model._replace(format="f16").file(flags.gguf)
    converter = flags.torch_python, flags.source / "convert_hf_to_gguf.py"
    subprocess.run(
        [*converter, folder, "--no-mtp", "--outtype", "f16", "--outfile", whole], check=True, stdout=sys.stderr
    )
    subprocess.run(
        [flags.llama_cpp / "llama-quantize", whole, model.file(flags.gguf), "Q4_0"], check=True, stdout=sys.stderr
    )


def main() -> None:
    flags = read_flags(__doc__, "--source", "--torch-python")
    if not (model := Model(str(flags.gguf / "Qwen3.5-0.8B-random"), "q4")).file(flags.gguf).exists():
        write_model(model, flags)
    print_comparison([model], flags, *forks(flags))


if __name__ == "__main__":
    main()

"""Tiny random checkpoints.

Llama's are written here, and `reference/make.py` runs the very same ones through transformers. The other families'
were written by transformers, in `reference/make_families.py`.
"""

import json
import shutil
import string
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2, GRANITE_MOE = "openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
VOCABULARY = 347
TOKENS = np.random.RandomState(1).randint(3, VOCABULARY, 300).tolist()  # longer than one part of attention
_WRITTEN = Path(__file__).parents[1] / "reference/families"
MXFP4 = "gpt_oss-mxfp4"
FAMILIES = sorted(path.name for path in _WRITTEN.glob("*") if path.name != MXFP4)  # those that are unquantised

# No width is a multiple of a group or a panel.
BASE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "plain": {},
    "untied with biases": {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
    "one KV head, exact GELU": {"num_key_value_heads": 1, "hidden_act": "gelu"},
    "no groups, tanh GELU": {"num_key_value_heads": None, "head_dim": None, "hidden_act": "gelu_pytorch_tanh"},
    "theta at the top": {"rope_theta": 500.0},
    "theta in rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 70.0}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1000.0, **_STRETCHED}},
    "yarn with every option": {
        "rope_scaling": {
            "rope_type": "yarn",
            "beta_fast": 8,
            "beta_slow": 2,
            "mscale": 1.5,
            "mscale_all_dim": 0.5,
            "truncate": False,
            **_STRETCHED,
        }
    },
    "large activation": {"gain": 300.0},  # feed-forward activations pass 1e5
}


def random_tensors(config, dtype=ml_dtypes.bfloat16):
    random, gain = np.random.RandomState(0), config.get("gain", 1.0)
    hidden, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    size, kv = config.get("head_dim", hidden // heads), config.get("num_key_value_heads", heads)
    tensors = {"model.embed_tokens.weight": random.randn(config["vocab_size"], hidden) * 0.25}
    tensors["model.norm.weight"] = 1 + 0.2 * random.randn(hidden)
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = random.randn(config["vocab_size"], hidden) * 0.25
    projections = {
        "self_attn.q_proj": (heads * size, hidden, 1.5),
        "self_attn.k_proj": (kv * size, hidden, 1.5),
        "self_attn.v_proj": (kv * size, hidden, 1),
        "self_attn.o_proj": (hidden, heads * size, 1),
        "mlp.gate_proj": (mlp, hidden, gain),
        "mlp.up_proj": (mlp, hidden, gain),
        "mlp.down_proj": (hidden, mlp, 1 / gain),
    }
    for layer in range(config["num_hidden_layers"]):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{norm}.weight"] = 1 + 0.2 * random.randn(hidden)
        for name, (outputs, inputs, scale) in projections.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = random.randn(outputs, inputs) * scale / inputs**0.5
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                tensors[f"model.layers.{layer}.{name}.bias"] = random.randn(outputs) * 0.3
    return {name: values.astype(ml_dtypes.bfloat16).astype(dtype) for name, values in tensors.items()}


def _tokenizer():
    """Characters and bytes, decoded as Llama 2's tokenizer does: with byte fallback, and a leading space stripped."""
    specials = ["<unk>", "<s>", "</s>"]
    pieces = [*specials, "▁", *string.ascii_letters, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*string.digits, *".,!?:'\"\n"]
    pieces += [f"▁{letter}" for letter in string.ascii_lowercase][: VOCABULARY - len(pieces)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    decoders += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": text, "special": True, **flags} for n, text in enumerate(specials)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unk>", "byte_fallback": True},
    }


def write_family(name, folder, without=(), **changes):
    """Adds a tokenizer. The config loses the fields in `without`, and takes the `changes`."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(_WRITTEN / name / "model.safetensors", folder)
    config = json.loads((_WRITTEN / name / "config.json").read_text())
    kept = {field: value for field, value in config.items() if field not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes, indent=1))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    return folder


def family_logprobs(name, text="long"):
    """Of `TOKENS`, by float32 transformers."""
    return json.loads((_WRITTEN / name.removesuffix("-resaved") / "logprobs.json").read_text())[text]


def write_checkpoint(folder, dtype=ml_dtypes.bfloat16, shards=1, edit=None, **changes):
    """`edit` may change the dict of tensors before it is saved; a change of None removes a field of the config."""
    config = {name: value for name, value in (BASE | changes).items() if value is not None}
    tensors = random_tensors(config, dtype)
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder

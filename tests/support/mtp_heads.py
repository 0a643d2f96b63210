"""Random MTP heads for the tiny Qwen3.5 checkpoints. `reference/make_mtp.py` runs the very same ones in torch."""

import json

import ml_dtypes  # noqa: F401  (It lets NumPy read bfloat16.)
import numpy as np
from safetensors.numpy import load_file, save_file

LAYER = "layers.1."  # which has attention in each of them
PROMPT_LENGTHS = 1, 2, 31, 32, 70, 262


def add_head(folder):
    """Its layer has the shapes and the spread of one of the model's."""
    tensors, random = load_file(folder / "model.safetensors"), np.random.RandomState(5)
    like = {f"layers.0.{name.partition(LAYER)[2]}": x for name, x in sorted(tensors.items()) if LAYER in name}
    norm = like["layers.0.input_layernorm.weight"]
    spreads = {name: (x.shape, x.astype(np.float32).std()) for name, x in like.items()}
    spreads |= {f"{name}.weight": (norm.shape, 0.3) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    spreads["fc.weight"] = (len(norm), 2 * len(norm)), 0.1
    head = {f"mtp.{name}": random.normal(0, std, shape).astype(norm.dtype) for name, (shape, std) in spreads.items()}
    save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder

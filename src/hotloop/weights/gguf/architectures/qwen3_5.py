"""Qwen3.5's config.json, and the views of its delta-rule layers.

A file deals value heads out to the key heads in turn, where transformers has each key head's together. Views put rows
back in order. The columns of `out_proj` stay as they are, since a quantised block may span two heads.
"""

from dataclasses import replace

from hotloop.core.errors import CheckpointError
from hotloop.weights.gguf.architectures.decoder import Config, Tensors, decoder_fields, expert_fields
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.tensors import StoredTensor, Tiled


def derive(keys: Keys, tensors: Tensors) -> Config:
    return _hybrid(keys, tensors, decoder_fields(keys, tensors)) | {"model_type": "qwen3_5_text"}


def derive_moe(keys: Keys, tensors: Tensors) -> Config:
    shared = keys.count("expert_shared_feed_forward_length")
    keys.take("feed_forward_length")  # no layer is dense
    fields = expert_fields(keys, required=True) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": keys.count("expert_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": shared,
    }
    return _hybrid(keys, tensors, decoder_fields(keys, tensors, shared)) | fields


def _hybrid(keys: Keys, tensors: Tensors, config: Config) -> Config:
    blocks = config["num_hidden_layers"]
    layers = blocks - (keys.count_if_set("nextn_predict_layers", most=blocks - 1) or 0)
    guessing = tuple(f"blk.{index}." for index in range(layers, blocks))
    for name in [name for name in tensors if name.startswith(guessing)]:
        del tensors[name]
    period = keys.count("full_attention_interval", 4)
    recurrent = [(index + 1) % period > 0 for index in range(blocks)]
    if keys.take("attention.recurrent_layers") is not None:
        recurrent = keys.flags("attention.recurrent_layers", blocks)
    keys.take("rope.dimension_sections")  # text has the same position in each
    key_heads, values, width = (keys.count(f"ssm.{name}") for name in ("group_count", "time_step_rank", "inner_size"))
    if values % key_heads or width % values:
        keys.refuse("ssm.time_step_rank", f"is {values} heads, which do not suit {key_heads} keys and {width} values")
    return config | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if recurs else "full_attention" for recurs in recurrent[:layers]],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_value_heads": values,
        "linear_value_head_dim": width // values,
        "out_proj_is_tiled": True,
    }


def delta_rows(config: Config) -> dict[str, int]:
    """The number of rows in each input projection of a delta-rule layer, by the end of its name."""
    heads = config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    return {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}


def delta_view(part: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    """`part` is the name within `linear_attn`."""
    keys, values, size = (config[f"linear_{name}"] for name in ("num_key_heads", "num_value_heads", "value_head_dim"))
    first, taps = 2 * keys * config["linear_key_head_dim"], config["linear_conv_kernel_dim"]
    if part in ("norm.weight", "out_proj.weight"):
        return tensor
    if part == "conv1d.weight":  # which is read as one long vector
        if tensor.shape != (shape := (first + values * size, taps)):
            raise CheckpointError(f"{tensor.path}: {tensor} has shape {list(tensor.shape)}, not {list(shape)}")
        return replace(tensor, shape=(shape[0], 1, taps), tiled=Tiled(first * taps, keys, values // keys, size * taps))
    first, size = {"in_proj_qkv.weight": (first, size), "in_proj_z.weight": (0, size)}.get(part, (0, 1))
    return replace(tensor, tiled=Tiled(first, keys, values // keys, size), exponentiated=part == "A_log")

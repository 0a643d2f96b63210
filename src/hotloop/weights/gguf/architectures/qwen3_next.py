"""Describes Qwen3-Next's GGUF files. They are like Qwen3.5's, but keep value heads in transformers' order."""

from collections.abc import Sequence

from hotloop.weights.gguf.architecture import Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.architectures.hybrid import main_layers
from hotloop.weights.gguf.architectures.qwen3_5 import QWEN3_5_MOE
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.rules import Rule

# These are stored as transformers has them. Outside `linear_attn`, Qwen3.5's views leave them alone.
_NAMES = {**QWEN3_5_MOE.names, "ssm_ba": "self_attn.in_proj_ba", "ssm_in": "self_attn.in_proj_qkvz"}


def _config(keys: Keys, tensors: Tensors) -> Config:
    main_layers(keys, tensors)
    return QWEN3_5_MOE.config(keys, tensors) | {"model_type": "qwen3_next", "out_proj_is_tiled": False}


def _views(config: Config) -> Sequence[Rule]:
    """Qwen3.5's views move no head if they take all keys for one head."""
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return QWEN3_5_MOE.views(config | {"linear_num_key_heads": 1, "linear_key_head_dim": keys})


QWEN3_NEXT = GgufArchitecture(_config, _NAMES, _views)

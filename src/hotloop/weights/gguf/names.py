"""Gives GGUF tensors transformers' names, and views that undo what llama.cpp's converter did to them."""

import re
from collections.abc import Iterator
from dataclasses import replace

from hotloop.core.errors import CheckpointError
from hotloop.weights.gguf.architectures.decoder import Config, Tensors
from hotloop.weights.gguf.architectures.qwen3_5 import delta_rows, delta_view
from hotloop.weights.tensors import StoredTensor

_NAME = re.compile(r"(?:blk\.(0|[1-9][0-9]*)\.)?(\w+)(?:\.(0|[1-9][0-9]*))?(?:\.(weight|bias|scale))?", re.ASCII)
_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_EXPERT_PARTS = "gate", "up", "down", "gate_up"
# Within a layer. A name's ending is kept, unless it is listed with one. A plus sign joins the parts of a fused tensor.
_LLAMA = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in _EXPERT_PARTS},
}
_GEMMA = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = _GEMMA | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps.weight": f"experts.{part}_proj" for part in _EXPERT_PARTS},
}
_GPT_OSS = {name: new for name, new in _LLAMA.items() if name.startswith("attn_")} | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in _EXPERT_PARTS[:3]},
    **{f"ffn_{part}_exps.bias": f"mlp.experts.{part}_proj_bias" for part in _EXPERT_PARTS[:3]},
}
_QWEN3_5 = (
    _LLAMA
    | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_gate": "linear_attn.in_proj_z",
        "attn_qkv_gate": "linear_attn.in_proj_qkv+z",
        "ssm_beta_alpha": "linear_attn.in_proj_b+a",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ssm_a.": "linear_attn.A_log",  # which has no ending
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _EXPERT_PARTS[:3]},
    }
)
_GPT2_OUTER = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}
_GPT2 = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_LAYERS = {"gemma2": _GEMMA, "gemma3_text": _GEMMA, "gpt2": _GPT2, "phi3": _LLAMA | {"ffn_up": "mlp.gate_up_proj"}}
_LAYERS |= {"gemma4_text": _GEMMA4, "gpt_oss": _GPT_OSS, "qwen3_5_text": _QWEN3_5, "qwen3_5_moe_text": _QWEN3_5}
_PAIRED = "llama", "mistral", "mixtral", "granite", "granitemoe", "smollm3"  # llama.cpp rotates neighbours in these


def present(tensors: Tensors, config: Config) -> dict[str, StoredTensor]:
    """A tensor with no known name keeps the one that it has."""
    found: dict[str, StoredTensor] = {}
    for stored in tensors.values():
        for name, tensor in _parts(_rename(stored.name, config), stored, config):
            if name in found:
                raise CheckpointError(f"{tensor.path}: tensors {found[name].name} and {tensor.name} are both {name}")
            found[name] = tensor if name == stored.name else _view(name, tensor, config)
    return found


def outer_name(name: str) -> str:
    """What a GGUF file calls one of the graph's tensors outside the layers. Any other keeps its name."""
    known = {new.removeprefix("transformer."): old for old, new in (*_OUTER.items(), *_GPT2_OUTER.items())}
    stem, dot, kind = name.rpartition(".")
    return known.get(stem, stem) + dot + kind


def _rename(name: str, config: Config) -> str:
    if not (match := _NAME.fullmatch(name)):
        return name
    family, (layer, part, expert, kind) = config["model_type"], match.groups()
    if layer is None:
        outer = _GPT2_OUTER if family == "gpt2" else _OUTER
        return f"{outer[part]}.{kind}" if part in outer and kind and expert is None else name
    prefix, inner = f"{'transformer.h' if family == 'gpt2' else 'model.layers'}.{layer}", _LAYERS.get(family, _LLAMA)
    if expert is not None:
        known = kind and part in ("ffn_gate", "ffn_up", "ffn_down")
        return f"{prefix}.mlp.experts.{expert}.{part.removeprefix('ffn_')}_proj.{kind}" if known else name
    if whole := inner.get(f"{part}.{kind or ''}"):
        return f"{prefix}.{whole}"
    if (part, kind) == ("attn_qkv", "weight") and "linear_attention" in config.get("layer_types", [])[int(layer) :][:1]:
        return f"{prefix}.linear_attn.in_proj_qkv.weight"
    return f"{prefix}.{inner[part]}.{kind}" if part in inner and kind else name


def _parts(name: str, tensor: StoredTensor, config: Config) -> Iterator[tuple[str, StoredTensor]]:
    """Takes apart a tensor that the converter fused from several."""
    if name == tensor.name or not (parts := _fused_rows(name, config)):
        yield name, tensor
        return
    rows, offset = sum(parts.values()), tensor.offset
    if tensor.shape[0] != rows or (len(tensor.shape) == 1 and not tensor.dtype):
        raise CheckpointError(f"{tensor.path}: tensor {tensor.name} cannot be split into parts of {rows} rows in all")
    for part, count in parts.items():
        size = count * (tensor.size // rows)
        yield part, replace(tensor, offset=offset, size=size, shape=(count, *tensor.shape[1:]))
        offset += size


def _fused_rows(name: str, config: Config) -> dict[str, int]:
    """The name and the number of rows of each part, in order. It is empty if transformers has the tensor whole."""
    if match := re.search(r"(?<=\.in_proj_)(\w+)\+(\w+)", name):
        return {name.replace(match[0], part): delta_rows(config)[part] for part in match.groups()}
    if ".qkv_proj." not in name or config["model_type"] in ("phi3", "gpt2"):
        return {}
    own = config | config.get("per_layer_config", {}).get(name.split(".")[2], {})
    queries, keys = (own[f"num_{kind}_heads"] * own["head_dim"] for kind in ("attention", "key_value"))
    queries *= 2 if config["model_type"].startswith("qwen3_5") else 1  # their gates are among them
    return {name.replace("qkv", part): rows for part, rows in (("q", queries), ("k", keys), ("v", keys))}


def _view(name: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    family = config["model_type"]
    if family in _PAIRED and (".q_proj." in name or ".k_proj." in name):
        heads = config["num_attention_heads" if ".q_proj." in name else "num_key_value_heads"]
        if tensor.shape[0] % (2 * heads):
            raise CheckpointError(
                f"{tensor.path}: tensor {tensor.name} has {tensor.shape[0]} rows, which do not make {heads} heads of "
                "an even size"
            )
        return replace(tensor, paired_heads=heads)
    if ".linear_attn." in name:
        return delta_view(name.partition(".linear_attn.")[2], tensor, config)
    if name.endswith("shared_expert_gate.weight") and len(tensor.shape) == 1:  # a file may drop its one row
        return replace(tensor, shape=(1, *tensor.shape))
    if family.startswith(("gemma2", "gemma3", "qwen3_5")) and name.endswith("norm.weight"):
        return replace(tensor, shift=-1.0)
    if family == "gpt2" and ".c_" in name and len(tensor.shape) == 2:
        return replace(tensor, transposed=True, shape=tensor.shape[::-1])
    return tensor

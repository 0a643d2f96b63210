"""Gives GGUF tensors transformers' names, and views that undo what llama.cpp's converter did to them."""

import re
from collections.abc import Iterator
from dataclasses import replace

from hotloop.core.errors import CheckpointError
from hotloop.weights.gguf.config import Config, Tensors
from hotloop.weights.tensors import StoredTensor

_NAME = re.compile(r"(?:blk\.(0|[1-9][0-9]*)\.)?(\w+)(?:\.(0|[1-9][0-9]*))?\.(weight|bias)", re.ASCII)
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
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
}
_GEMMA = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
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
_STACKED = {f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")}
_PAIRED = "llama", "mistral", "mixtral", "granite", "granitemoe", "smollm3"  # llama.cpp rotates neighbours in these


def present(tensors: Tensors, config: Config) -> dict[str, StoredTensor]:
    """A tensor with no known name keeps the one that it has."""
    found: dict[str, StoredTensor] = {}
    for stored in tensors.values():
        for name, tensor in _parts(_rename(stored.name, config["model_type"]), stored, config):
            if name in found:
                raise CheckpointError(f"{tensor.path}: tensors {found[name].name} and {tensor.name} are both {name}")
            found[name] = tensor if name == stored.name else _view(name, tensor, config)
    return found


def outer_name(name: str) -> str:
    """What a GGUF file calls one of the graph's tensors outside the layers. Any other keeps its name."""
    known = {new.removeprefix("transformer."): old for old, new in (*_OUTER.items(), *_GPT2_OUTER.items())}
    stem, dot, kind = name.rpartition(".")
    return known.get(stem, stem) + dot + kind


def _rename(name: str, family: str) -> str:
    if not (match := _NAME.fullmatch(name)):
        return name
    layer, part, expert, kind = match.groups()
    if layer is None:
        outer = _GPT2_OUTER if family == "gpt2" else _OUTER
        return f"{outer[part]}.{kind}" if part in outer and expert is None else name
    prefix, inner = f"{'transformer.h' if family == 'gpt2' else 'model.layers'}.{layer}", _LAYERS.get(family, _LLAMA)
    if expert is not None:
        known = part in ("ffn_gate", "ffn_up", "ffn_down")
        return f"{prefix}.mlp.experts.{expert}.{part.removeprefix('ffn_')}_proj.{kind}" if known else name
    if part in _STACKED and kind == "weight":
        return f"{prefix}.{_STACKED[part]}"
    return f"{prefix}.{inner[part]}.{kind}" if part in inner else name


def _parts(name: str, tensor: StoredTensor, config: Config) -> Iterator[tuple[str, StoredTensor]]:
    """The converter can fuse q, k and v, which only Phi-3 has so in transformers."""
    if ".qkv_proj." not in name or config["model_type"] in ("phi3", "gpt2"):
        yield name, tensor
        return
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    rows = queries + 2 * keys
    if tensor.shape[0] != rows or (len(tensor.shape) == 1 and not tensor.dtype):
        raise CheckpointError(f"{tensor.path}: tensor {tensor.name} cannot be split into the {rows} rows of q, k and v")
    row_bytes = tensor.size // rows
    for part, first, count in ("q", 0, queries), ("k", queries, keys), ("v", queries + keys, keys):
        offset, shape = tensor.offset + first * row_bytes, (count, *tensor.shape[1:])
        yield name.replace("qkv", part), replace(tensor, offset=offset, size=count * row_bytes, shape=shape)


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
    if family.startswith("gemma") and name.endswith("norm.weight"):
        return replace(tensor, shift=-1.0)
    if family == "gpt2" and ".c_" in name and len(tensor.shape) == 2:
        return replace(tensor, transposed=True, shape=tensor.shape[::-1])
    return tensor

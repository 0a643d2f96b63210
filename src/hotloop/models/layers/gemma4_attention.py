"""Reads Gemma 4's attention, whose heads, RoPE and KV differ from layer to layer."""

from dataclasses import replace

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import FULL, SLIDING, Attention, read_attention, read_layer_types

_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_BY_LAYER = "head_dim", "num_key_value_heads"


def read_attentions(config: JsonConfig) -> list[Attention]:
    """Returns each layer's attention. The last layers may read the KV of an earlier one of their type."""
    if config.values.get("rope_scaling") or config.get_object("rope_parameters").values.keys() - _ROPES.keys():
        config.fail(f"RoPE must be given in rope_parameters, under {FULL} and {SLIDING} alone")
    types = [*read_layer_types(config, lambda layer: (layer + 1) % 6)[:-1], FULL]
    kv_layers = len(types) - config.get_int("num_kv_shared_layers", 0, minimum=0, maximum=len(types) - 1)
    kv_sources = {kind: index for index, kind in enumerate(types[:kv_layers])}  # the last of each type
    kinds: dict[object, Attention] = {}  # so that layers share their rotations
    attentions: list[Attention] = []
    for index, (kind, changes) in enumerate(zip(types, _changes(config, types), strict=True)):
        if (key := (kind, repr(changes))) not in kinds:
            kinds[key] = _read(config.replace(**changes), kind)
        attention = kinds[key]
        if index >= kv_layers:
            if kind not in kv_sources or attention.heads != attentions[kv_sources[kind]].heads:
                config.fail(f"layer {index} is to share KV, but the last {kind} layer that keeps any is not like it")
            attention = attention.with_heads(sides=0)
        is_shared = kind in types[kv_layers:] and (index >= kv_layers or index == kv_sources.get(kind))
        attentions.append(replace(attention, shares=kind) if is_shared else attention)
    return attentions


def _changes(config: JsonConfig, types: list[str]) -> list[dict[str, object]]:
    """Returns each layer's overrides of the config. Older configs have fields for the global layers instead."""
    if "per_layer_config" not in config:
        wider: dict[str, object] = {"head_dim": config.get_int("global_head_dim", 512, maximum=1024)}
        if config.get_bool("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            wider["num_key_value_heads"] = config.get_int("num_global_key_value_heads")
        return [wider if kind == FULL else {} for kind in types]
    listed, changes = config.get_object("per_layer_config"), dict[int, dict[str, object]]()
    for key in listed.values:
        if not (key.isdecimal() and len(key) < 9 and int(key) < len(types)) or int(key) in changes:
            listed.fail(f"{brief(key)} is not the number of a layer, or is there twice")
        own = listed.get_object(key)
        for name in sorted(own.values.keys() - _BY_LAYER):
            own.fail(f"{brief(name)} cannot differ by layer; supported: {', '.join(_BY_LAYER)}")
        changes[int(key)] = dict(own.values)
    return [changes.get(index, {}) for index in range(len(types))]


def _read(config: JsonConfig, kind: str) -> Attention:
    rope = config.get_object("rope_parameters").get_object(kind).values or _ROPES[kind]
    return read_attention(config.replace(rope_parameters=rope, rope_scaling=None)).with_heads(
        scale=1.0,
        window=config.get_int("sliding_window") if kind == SLIDING else None,
        norm_epsilon=config.get_positive("rms_norm_eps", 1e-6),
        value_norm=True,
        sides=1 if kind == FULL and config.get_bool("attention_k_eq_v", False) else 2,
    )

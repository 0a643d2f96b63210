"""Computes the frequencies of rotary positions (RoPE), under each scheme for stretching a context."""

import math
from collections.abc import Callable
from typing import NamedTuple

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import rotation
from hotloop.graph.ops import Rope, Tensor

_AT_THE_TOP = "rope_theta", "partial_rotary_factor", "rope_interleaved"
_UNSUPPORTED = "rope_interleaved", "short_mscale", "long_mscale", "mrope_section", "llama_4_scaling_beta"


class Positions(NamedTuple):
    """A model's RoPE angles, and the longest context that they are meant for."""

    angles: Tensor
    context: int  # configs with a linear or YaRN factor often state the unstretched one


def rope_settings(config: JsonConfig) -> JsonConfig:
    """Gathers the fields that describe RoPE, wherever the config keeps them."""
    context = config.get_int("max_position_embeddings", 2048)
    # Older configs keep some of these at the top level. Where both have one, these are transformers' priorities.
    section = config.get_object("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    outer = {name: config.values[name] for name in _AT_THE_TOP if name in config}
    inner = {name: value for name, value in section.values.items() if value is not None}
    trained = "original_max_position_embeddings"
    overriding = {trained: config.values[trained]} if trained in config else {}
    return JsonConfig({trained: context} | outer | inner | overriding, section.source if inner else config.source)


def rope_scheme(rope: JsonConfig) -> str:
    return rope.get_str("rope_type", rope.get_str("type", "default"))


def without_rope_field(config: JsonConfig, field: str) -> JsonConfig:
    """Returns the config without one of RoPE's fields, which the family deals with itself."""
    stated = [name for name in ("rope_scaling", "rope_parameters") if config.values.get(name)]
    return config.replace(**{name: config.get_object(name).replace(**{field: None}).values for name in stated})


def sharpness(factor: float, strength: float = 1) -> float:
    """Returns the factor by which YaRN scales queries and keys, for a context that is stretched by `factor`."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def read_rope(config: JsonConfig, head_size: int, partial: bool) -> Positions:
    """Reads a config's RoPE. `partial` says whether the family can leave a part of each head unrotated."""
    context, rope = config.get_int("max_position_embeddings", 2048), rope_settings(config)
    scheme, trained = rope_scheme(rope), "original_max_position_embeddings"
    if scheme not in _SCHEMES:
        rope.fail(f"RoPE type {brief(scheme)} is not supported; supported: {', '.join(_SCHEMES)}")
    for name in _UNSUPPORTED:
        if rope.values.get(name):
            rope.fail(f"{name} is not supported")
    fraction = 1.0 if scheme == "proportional" else rope.get_positive("partial_rotary_factor", 1.0)
    if fraction != 1 and not partial:
        rope.fail("partial_rotary_factor is not supported for this architecture")
    if (size := int(head_size * fraction)) not in range(2, head_size + 1, 2):
        rope.fail(f"partial_rotary_factor must leave an even part of a head's {head_size} elements, not {size}")
    if any(isinstance(value, dict) for value in rope.values.values()):
        rope.fail("RoPE parameters that differ by layer are not supported")
    theta = rope.get_positive("rope_theta", 10000.0)
    if theta <= 1:
        rope.fail(f"rope_theta must be above 1, not {theta:g}")
    angles = rotation(_SCHEMES[scheme](rope, [theta ** (-index / size) for index in range(0, size, 2)], context))
    stretched = rope.get_int(trained) * rope.get_positive("factor", 1.0) if scheme in ("linear", "yarn") else 0
    return Positions(angles, max(context, min(int(stretched), 2**24)))


def _stretched(frequencies: list[float], factor: float, fractions: list[float]) -> tuple[float, ...]:
    """Slows each frequency by its fraction of `factor`: not at all at 0 or below, and fully at 1 or above."""
    fractions = [min(max(fraction, 0.0), 1.0) for fraction in fractions]
    return tuple(f * (1 - fraction) + f / factor * fraction for f, fraction in zip(frequencies, fractions, strict=True))


def _linear(rope: JsonConfig, frequencies: list[float], context: int) -> Rope:
    return Rope(_stretched(frequencies, rope.get_positive("factor"), [1.0] * len(frequencies)))


def _proportional(rope: JsonConfig, frequencies: list[float], context: int) -> Rope:
    """Rotates only the fastest `partial_rotary_factor` of the pairs."""
    if (fraction := rope.get_positive("partial_rotary_factor", 1.0)) > 1:
        rope.fail("partial_rotary_factor must be at most 1")
    rotated, factor = int(fraction * len(frequencies)), rope.get_positive("factor", 1.0)
    return Rope(tuple(frequency / factor if n < rotated else 0.0 for n, frequency in enumerate(frequencies)))


def _llama3(rope: JsonConfig, frequencies: list[float], context: int) -> Rope:
    """Stretches each frequency according to how many turns it made within the trained context."""
    few, many = rope.get_positive("low_freq_factor"), rope.get_positive("high_freq_factor")
    if many <= few:
        rope.fail("high_freq_factor must be above low_freq_factor")
    turns = [rope.get_int("original_max_position_embeddings") * frequency / math.tau for frequency in frequencies]
    return Rope(_stretched(frequencies, rope.get_positive("factor"), [(many - n) / (many - few) for n in turns]))


def _yarn(rope: JsonConfig, frequencies: list[float], context: int) -> Rope:
    """Ramps over the pairs between those that made `beta_fast` and `beta_slow` turns, and sharpens attention."""
    trained, pairs = rope.get_int("original_max_position_embeddings"), len(frequencies)
    factor = rope.get_positive("factor", context / trained)

    def pair_making(turns: float) -> float:
        return pairs * math.log(trained / (turns * math.tau)) / math.log(rope.get_positive("rope_theta", 10000.0))

    first, last = pair_making(rope.get_positive("beta_fast", 32)), pair_making(rope.get_positive("beta_slow", 1))
    if rope.get_bool("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    fractions = [(pair - first) / (last - first or 0.001) for pair in range(pairs)]
    usual = sharpness(factor)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        usual = sharpness(factor, rope.get_positive("mscale")) / sharpness(factor, rope.get_positive("mscale_all_dim"))
    return Rope(_stretched(frequencies, factor, fractions), rope.get_positive("attention_factor", usual))


def _long(rope: JsonConfig, frequencies: list[float], context: int) -> Rope:
    """Divides each frequency by its factor, from one list within the original context and from another beyond it."""

    def divided(name: str) -> tuple[float, ...]:
        factors = rope.get_list(name, len(frequencies))
        return tuple(f / max(factors.get_positive(n), 1e-9) for f, n in zip(frequencies, factors.values, strict=True))

    trained = rope.get_int("original_max_position_embeddings", minimum=2)
    usual = math.sqrt(1 + math.log(max(rope.get_positive("factor", context / trained), 1)) / math.log(trained))
    short, long = divided("short_factor"), divided("long_factor")
    switches = context > trained and long != short
    return Rope(short, rope.get_positive("attention_factor", usual), (trained, long) if switches else None)


_SCHEMES: dict[str, Callable[[JsonConfig, list[float], int], Rope]] = {
    "default": lambda rope, frequencies, context: Rope(tuple(frequencies)),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _long,
    "proportional": _proportional,
}

"""The frequencies of rotary positions, under each scheme for stretching a context."""

import math
from collections.abc import Callable
from typing import NamedTuple

from hotloop.core.errors import brief
from hotloop.core.json_config import Document
from hotloop.graph.functions import rotation
from hotloop.graph.ops import Rotation, Tensor

_AT_THE_TOP = "rope_theta", "partial_rotary_factor", "rope_interleaved"
_UNSUPPORTED = "rope_interleaved", "short_mscale", "long_mscale", "mrope_section", "llama_4_scaling_beta"


class Rope(NamedTuple):
    angles: Tensor
    context: int  # configs with a linear or YaRN factor often state the unstretched one


def read_rope(config: Document, head_size: int, partial: bool) -> Rope:
    """`partial` is whether the family can leave a part of each head unrotated."""
    context = config.count("max_position_embeddings", 2048)
    # Older configs keep some of these at the top level. Where both have one, these are transformers' priorities.
    section = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    outer = {name: config.values[name] for name in _AT_THE_TOP if name in config}
    inner = {name: value for name, value in section.values.items() if value is not None}
    trained = "original_max_position_embeddings"
    overriding = {trained: config.values[trained]} if trained in config else {}
    rope = Document({trained: context} | outer | inner | overriding, section.source if inner else config.source)

    scheme = rope.text("rope_type", rope.text("type", "default"))
    if scheme not in _SCHEMES:
        rope.refuse(f"RoPE type {brief(scheme)} is not supported; supported: {', '.join(_SCHEMES)}")
    for name in _UNSUPPORTED:
        if rope.values.get(name):
            rope.refuse(f"{name} is not supported")
    share = 1.0 if scheme == "proportional" else rope.positive("partial_rotary_factor", 1.0)
    if share != 1 and not partial:
        rope.refuse("partial_rotary_factor is not supported for this architecture")
    if (size := int(head_size * share)) not in range(2, head_size + 1, 2):
        rope.refuse(f"partial_rotary_factor must leave an even part of a head's {head_size} elements, not {size}")
    if any(isinstance(value, dict) for value in inner.values()):
        rope.refuse("RoPE parameters that differ by layer are not supported")
    theta = rope.positive("rope_theta", 10000.0)
    if theta <= 1:
        rope.refuse(f"rope_theta must be above 1, not {theta:g}")
    angles = rotation(_SCHEMES[scheme](rope, [theta ** (-index / size) for index in range(0, size, 2)], context))
    stretched = rope.count(trained) * rope.positive("factor", 1.0) if scheme in ("linear", "yarn") else 0
    return Rope(angles, max(context, min(int(stretched), 2**24)))


def _stretched(frequencies: list[float], factor: float, shares: list[float]) -> tuple[float, ...]:
    """Slows each frequency by its share of `factor`: not at all at 0 or below, and fully at 1 or above."""
    shares = [min(max(share, 0.0), 1.0) for share in shares]
    return tuple(f * (1 - share) + f / factor * share for f, share in zip(frequencies, shares, strict=True))


def _linear(rope: Document, frequencies: list[float], context: int) -> Rotation:
    return Rotation(_stretched(frequencies, rope.positive("factor"), [1.0] * len(frequencies)))


def _proportional(rope: Document, frequencies: list[float], context: int) -> Rotation:
    """Only that share of the pairs turns: the fastest."""
    if rope.positive("partial_rotary_factor", 1.0) > 1:
        rope.refuse("partial_rotary_factor must be at most 1")
    turning, factor = int(rope.positive("partial_rotary_factor", 1.0) * len(frequencies)), rope.positive("factor", 1.0)
    return Rotation(tuple(frequency / factor * (n < turning) for n, frequency in enumerate(frequencies)))


def _llama3(rope: Document, frequencies: list[float], context: int) -> Rotation:
    """Goes by how many turns a frequency made within the trained context."""
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many <= few:
        rope.refuse("high_freq_factor must be above low_freq_factor")
    turns = [rope.count("original_max_position_embeddings") * frequency / math.tau for frequency in frequencies]
    return Rotation(_stretched(frequencies, rope.positive("factor"), [(many - n) / (many - few) for n in turns]))


def _yarn(rope: Document, frequencies: list[float], context: int) -> Rotation:
    """Ramps over the pairs between those that made `beta_fast` and `beta_slow` turns, and sharpens attention."""
    trained, pairs = rope.count("original_max_position_embeddings"), len(frequencies)
    factor = rope.positive("factor", context / trained)

    def pair_making(turns: float) -> float:
        return pairs * math.log(trained / (turns * math.tau)) / math.log(rope.positive("rope_theta", 10000.0))

    def sharpness(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_making(rope.positive("beta_fast", 32)), pair_making(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    shares = [(pair - first) / (last - first or 0.001) for pair in range(pairs)]
    usual = sharpness(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        usual = sharpness(rope.positive("mscale")) / sharpness(rope.positive("mscale_all_dim"))
    return Rotation(_stretched(frequencies, factor, shares), rope.positive("attention_factor", usual))


def _long(rope: Document, frequencies: list[float], context: int) -> Rotation:
    """Has a divisor for each frequency: one list for contexts that the model was first trained on, and one beyond."""

    def divided(name: str) -> tuple[float, ...]:
        factors = rope.items(name, len(frequencies))
        return tuple(f / max(factors.positive(n), 1e-9) for f, n in zip(frequencies, factors.values, strict=True))

    trained = rope.count("original_max_position_embeddings", least=2)
    usual = math.sqrt(1 + math.log(max(rope.positive("factor", context / trained), 1)) / math.log(trained))
    short, long = divided("short_factor"), divided("long_factor")
    switches = context > trained and long != short
    return Rotation(short, rope.positive("attention_factor", usual), (trained, long) if switches else None)


_SCHEMES: dict[str, Callable[[Document, list[float], int], Rotation]] = {
    "default": lambda rope, frequencies, context: Rotation(tuple(frequencies)),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _long,
    "proportional": _proportional,
}

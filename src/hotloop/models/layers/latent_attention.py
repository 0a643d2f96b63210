"""Defines multi-head latent attention (MLA), which caches one small latent for each token in place of all heads' KV.

It always runs in the absorbed form. Each query is taken to the latent's space, and each head's sum of latents is
expanded afterwards. So keys and values are never formed, and prefill gives the same bits as decode.
"""

from dataclasses import dataclass

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, attend_to_latent, head_linear, linear, rms_norm
from hotloop.graph.ops import Tensor
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.formats import GROUP
from hotloop.models.layers.rope import Positions, read_rope, rope_scheme, rope_settings, sharpness
from hotloop.weights.latent import split_expansion
from hotloop.weights.rules import Rule, collect, deinterleave

_EPSILON = 1e-6  # of both latents' norms, for which transformers disregards rms_norm_eps


@dataclass(frozen=True)
class LatentAttention:
    """A block of latent attention, from its projections to its output projection."""

    heads: AttentionSpec
    rope: Positions
    query_rank: int  # the width of the queries' own latent, or 0 if they come straight from the input
    key_dim: int  # the unrotated part of a head, as the checkpoint has it
    value_dim: int
    bias: bool
    is_interleaved: bool  # whether RoPE turns neighbouring elements

    def __call__(self, x: Tensor, w: Weights) -> Tensor:
        heads, count, source = self.heads, self.heads.num_heads, x
        if self.query_rank:
            source = rms_norm(linear(x, w["q_a_proj"], self.query_rank, self.bias), w["q_a_layernorm"], _EPSILON)
        unrotated = linear(source, w["q_nope_proj"], count * self.key_dim)
        absorbed = head_linear(unrotated, w["k_b_proj"], count, heads.value_dim)
        rotary = linear(source, w["q_rope_proj"], count * heads.rotary_dim)
        compressed = linear(x, w["kv_a_proj_with_mqa"], heads.head_dim, self.bias)
        latents = attend_to_latent(absorbed, rotary, compressed, self.rope.angles, heads, w["kv_a_layernorm"])
        return linear(head_linear(latents, w["v_b_proj"], count, self.value_dim), w["o_proj"], x.dim, self.bias)

    @property
    def layouts(self) -> list[Rule]:
        """The rules that make its tensors from those of a checkpoint."""
        count, latent, rotated = self.heads.num_heads, self.heads.value_dim, self.heads.rotary_dim
        queries = {"q_nope_proj": (self.key_dim,), "q_rope_proj": (rotated,)}
        pairs = deinterleave(r"\.q_rope_proj\.", rotated, 0), deinterleave(r"\.kv_a_proj_with_mqa\.", rotated, latent)
        return [
            collect(rf"{'q_b_proj' if self.query_rank else 'q_proj'}(?=\.weight$)", count, queries),
            split_expansion(count, self.key_dim, self.value_dim, latent),
            *(pairs if self.is_interleaved else ()),
        ]


def read_latent_attention(config: JsonConfig) -> LatentAttention:
    count, rotated = config.get_int("num_attention_heads", maximum=4096), config.get_int("qk_rope_head_dim", 64, 256)
    if config.get_int("num_key_value_heads", count) != count:
        config.fail(f"num_key_value_heads must equal num_attention_heads ({count}) for this architecture")
    if rotated % 2:
        config.fail(f"qk_rope_head_dim must be even, not {rotated}")
    latent, key_dim, value_dim = (_in_groups(config, own) for own in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    rope, settings = read_rope(config, rotated, partial=False), rope_settings(config)
    scale = (key_dim + rotated) ** -0.5
    if rope_scheme(settings) != "default" and settings.values.get("mscale_all_dim"):
        scale *= sharpness(settings.get_positive("factor"), settings.get_positive("mscale_all_dim")) ** 2
    heads = AttentionSpec(
        count, 1, latent + rotated, scale, unrotated_dim=latent, norm_epsilon=_EPSILON, sides=1, is_latent=True
    )
    query_rank = config.get_int("q_lora_rank") if "q_lora_rank" in config else 0
    is_interleaved = config.with_defaults(rope_interleave=True).get_bool("rope_interleave", False)
    bias = config.get_bool("attention_bias", False)
    return LatentAttention(heads, rope, query_rank, key_dim, value_dim, bias, is_interleaved)


def _in_groups(config: JsonConfig, name: str) -> int:
    if (size := config.get_int(name, maximum=1024)) % GROUP:
        config.fail(f"{name} must be a multiple of {GROUP}, not {size}")
    return size

"""Defines Qwen's multi-token prediction (MTP) head: one more decoder layer, which guesses the token after next."""

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, attend, embed, gate, join, linear, linears, rms_norm
from hotloop.graph.mtp import KV_NAME, pair
from hotloop.graph.ops import Parameter, RmsNorm, Tensor
from hotloop.models.layers.attention import Attention
from hotloop.models.layers.model import Block, predict


def draft_logits(config: JsonConfig, attention: Attention, mlp: Block) -> Tensor:
    """Builds the head. It shares the model's embedding and output matrix, and reads its final, normed hidden state."""
    w, embedding, layer = Weights("mtp"), Weights("model")["embed_tokens"], Weights("mtp")["layers"][0]
    dim, epsilon = config.get_int("hidden_size"), config.get_positive("rms_norm_eps", 1e-6)
    norms = Parameter(tuple((w[f"pre_fc_norm_{half}"]["weight"].path, dim) for half in ("embedding", "hidden")))
    halves = pair(embed(embedding, config.get_int("vocab_size"), dim)).then(RmsNorm(norms, epsilon, groups=2))
    x = linear(halves, w["fc"], dim)
    x = x + _attend(rms_norm(x, layer["input_layernorm"], epsilon), layer["self_attn"], attention)
    x = x + mlp(rms_norm(x, layer["post_attention_layernorm"], epsilon), layer["mlp"])
    return predict(rms_norm(x, w["norm"], epsilon), embedding, config)


def _attend(x: Tensor, w: Weights, attention: Attention) -> Tensor:
    """Applies gated attention. The queries have a matmul of their own, since the side branch does without them."""
    heads, bias = attention.heads, attention.bias
    width = heads.num_heads * heads.head_dim
    kv = linears(x, dict.fromkeys([w["k_proj"], w["v_proj"]], heads.num_kv_heads * heads.head_dim), bias)
    qkv, angles = join(linear(x, w["q_proj"], width, bias), kv), attention.rope.angles if heads.rotary_dim else None
    attended = attend(qkv, angles, heads, norms=[w["q_norm"], w["k_norm"]], shares=KV_NAME)
    return linear(gate(attended, linear(x, w["gate_proj"], width, bias)), w["o_proj"], x.dim, attention.output_bias)

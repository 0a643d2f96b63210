"""Defines the parts that BERT and its relatives share: the sum of embeddings, a post-norm layer and a classifier."""

from collections.abc import Callable
from dataclasses import dataclass

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, activate, layer_norm, linear, linears, select
from hotloop.graph.ops import Tensor
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.epilogue import Activation
from hotloop.models.layers.model import Model, is_classifier, read_labels
from hotloop.weights.rules import Rule, drop, rename

OLD_NORM_NAMES = rename(r"(?<=LayerNorm\.)gamma$", "weight"), rename(r"(?<=LayerNorm\.)beta$", "bias")
BUFFERS = drop(r"\.(position_ids|token_type_ids)$")


def read_heads(config: JsonConfig, width: int, field: str = "num_attention_heads") -> AttentionSpec:
    """Returns bidirectional attention with no RoPE."""
    count = config.get_int(field, maximum=4096)
    if width % count or width // count > 1024:
        config.fail(f"the hidden size ({width}) must be {field} ({count}) times a head size of at most 1024")
    size = width // count
    return AttentionSpec(count, count, size, size**-0.5, unrotated_dim=size, causal=False)


def post_norm(x: Tensor, block: Tensor, w: Weights, epsilon: float) -> Tensor:
    """Adds a block's result to its input, and then norms the sum."""
    return layer_norm(x + block, w, epsilon)


@dataclass(frozen=True)
class Mlp:
    """A feed-forward block with no gate."""

    width: int
    activation: Activation

    def __call__(self, x: Tensor, up: Weights, down: Weights) -> Tensor:
        return linear(activate(linear(x, up, self.width, bias=True), self.activation), down, x.dim, bias=True)


def dense(x: Tensor, w: Weights, dim: int, bias: bool = True) -> Tensor:
    """A projection of pooled rows. It costs little and nothing averages out its error, so it is never quantised."""
    return linears(x, {w: dim}, bias, keep_float=True)


def first_token_head(inner: Weights, activation: Activation, outer: Weights) -> Callable[[Tensor, int], Tensor]:
    """Returns the usual classifier: two projections of the first token's row."""
    return lambda x, labels: dense(activate(dense(select(x), inner, x.dim), activation), outer, labels)


def encoder(
    config: JsonConfig, hidden: Tensor, context: int, head: Callable[[Tensor, int], Tensor], *rules: Rule
) -> Model:
    """Returns the model, with the scores of `head` if the config says that it is a classifier."""
    scores = {"scores": head(hidden, len(read_labels(config)))} if is_classifier(config) else {}
    return Model({"hidden": hidden, **scores}, context, (*OLD_NORM_NAMES, BUFFERS, *rules))

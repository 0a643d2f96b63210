"""Undoes what mlx-lm does to a checkpoint's names, norms and convolutions when it converts one, quantised or not."""

import math
from collections.abc import Mapping
from dataclasses import replace

from hotloop.weights.rules import Named, Rule, apply_rules, rename, shift, unstack
from hotloop.weights.tensors import StoredTensor
from hotloop.weights.views import Transpose

_CONVOLUTION = "conv1d.weight", ".conv.weight"
_SHIFTED_NORMS = (
    r"(\.input_layernorm|\.post_attention_layernorm|(model|mtp)\.norm|\.[qk]_norm|\.pre_fc_norm_\w+)\.weight$"
)


def stored_transposed(pattern: str) -> Rule:
    """Marks matrices that have a row for each output already, so that the family's own transposition cancels."""
    return Rule(pattern, lambda name, t: [(name, replace(t, views=(Transpose(),), shape=t.shape[::-1]))])


def undo_mlx(tensors: Mapping[str, StoredTensor], family: str) -> dict[str, StoredTensor]:
    """Returns the tensors as transformers would have saved them."""
    rules = [
        rename(r"switch_mlp\.fc1\.", "switch_mlp.up_proj."),
        rename(r"switch_mlp\.fc2\.", "switch_mlp.down_proj."),
        unstack(r"(?:experts\.switch_glu|switch_mlp)\.(\w+)\.weight$", r"experts.{}.\1.weight"),
        rename(r"(experts\.\w+_proj)\.bias$", r"\1_bias"),
        Rule(r"\.(embed_q|unembed_out)\.weight$", _stack_heads),
        Rule(r"conv(1d)?\.weight$", _channels_first),
    ]
    # mlx-lm adds 1 to these norms as it turns the convolutions, and itself tells by the latter whether it has done so.
    is_turned = any(name.endswith(_CONVOLUTION) and _is_turned(tensor) for name, tensor in tensors.items())
    if family.startswith(("qwen3_5", "qwen3_next")) and is_turned:
        rules.append(shift(_SHIFTED_NORMS, -1))
    if family == "gpt2":
        rules += [stored_transposed(r"^model\.h\..*\.c_\w+\.weight$"), rename(r"^model\.", "")]
    return apply_rules(tensors, rules)


def _stack_heads(name: str, tensor: StoredTensor) -> Named:
    """mlx-lm keeps the two halves of kv_b_proj as absorbed attention needs them, with a matrix for each head."""
    name = name.replace("embed_q", "k_b_proj").replace("unembed_out", "v_b_proj")
    return [(name, replace(tensor, shape=(math.prod(tensor.shape[:-1]), *tensor.shape[-1:])))]


def _is_turned(tensor: StoredTensor) -> bool:
    return len(tensor.shape) == 3 and tensor.shape[2] == 1


def _channels_first(name: str, tensor: StoredTensor) -> Named:
    """A depthwise convolution has one input channel, so moving that axis moves no byte."""
    return [(name, replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[1])) if _is_turned(tensor) else tensor)]

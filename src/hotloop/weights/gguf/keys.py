"""Reads the keys under a GGUF architecture's prefix, and refuses keys that would change the arithmetic unnoticed.

Under that prefix, a key is refused unless it is read or known to be harmless. Publishers put their notes under prefixes
of their own, so elsewhere only the prefixes that llama.cpp computes with are refused.
"""

from typing import Any, NoReturn

import numpy as np

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig

_HARMLESS = (  # whatever their value; a final dot stands for all keys below
    "vocab_size",  # the embedding's shape decides
    "tensor_data_layout",
    "use_parallel_residual",  # early converters wrote true for every model
    "attention.layer_norm_epsilon",  # of the kind of norm that the model lacks
    "attention.layer_norm_rms_epsilon",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_truncate",  # where RoPE is not YaRN
    "rope.section_order",  # of an image's axes, along each of which text has the same position
    "deepstack_mapping",  # the layers at which images enter
    "vision.",  # these describe parts whose tensors would be refused
    "mm.",
)
_FOREIGN = {  # prefixes beside the architecture's, with what they describe
    "prism.": "rotated weights",
    "diffusion.": "diffusion models",
    "lilicorr.": "draft heads",
    "xielu.": "xIELU activations",
}
_NEWEST_BLOCKS = 2  # general.quantization_version, which changes with the layout of quantised blocks
_NEUTRAL: dict[str, tuple[object, ...]] = {  # the values at which they do nothing, beside 0 for most others
    "attention.causal": (True,),
    "attention.rope_pattern": (True,),
    "expert_gating_func": (0, 1),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.type": ("none",),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
_OFF_AT_ZERO = (
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attention.scale",
    "attention.sliding_window",
    "attn_logit_softcapping",
    "embedding_scale",
    "expert_count",
    "expert_feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "final_logit_softcapping",
    "leading_dense_block_count",
    "logit_scale",
    "nextn_predict_layers",
    "pooling_type",
    "residual_scale",
    "rope.scaling.yarn_log_multiplier",
)


def shortest(value: Any) -> Any:
    """A file rounds floats to 32 bits. Returns the shortest decimal that rounds alike, and other values as they are."""
    return float(str(np.float32(value))) if isinstance(value, float) and abs(value) < 1e38 else value


class Keys:
    def __init__(self, metadata: JsonConfig, architecture: str) -> None:
        self.metadata, self._prefix = metadata, f"{architecture}."
        self._unread = {key.removeprefix(self._prefix) for key in metadata.values if key.startswith(self._prefix)}

    def take(self, name: str) -> Any:
        """The value as it is, or None."""
        self._unread.discard(name)
        return self.metadata.values.get(self._prefix + name)

    def _field(self, name: str) -> JsonConfig:
        """A value may be given once for each layer, and a float has been rounded to 32 bits."""
        value = self.take(name)
        if isinstance(value, list) and value:
            if len(set(value)) > 1:
                self.refuse(name, "differs by layer, which is not supported")
            value = value[0]
        return JsonConfig({self._prefix + name: shortest(value)}, self.metadata.source)

    def count(self, name: str, default: int | None = None, most: int = 2**24) -> int:
        return self._field(name).get_int(self._prefix + name, default, most)

    def positive(self, name: str, default: float | None = None) -> float:
        return self._field(name).get_positive(self._prefix + name, default)

    def flag(self, name: str, default: bool) -> bool:
        return self._field(name).get_bool(self._prefix + name, default)

    def text(self, name: str, default: str) -> str:
        return self._field(name).get_str(self._prefix + name, default)

    def count_if_set(self, name: str, most: int = 2**24) -> int | None:
        """llama.cpp takes 0 for absent."""
        return self.count(name, most=most) if self.take(name) else None

    def positive_if_set(self, name: str) -> float | None:
        return self.positive(name) if self.take(name) else None

    def counts(self, name: str, layers: int) -> list[int]:
        """For each layer."""
        if not isinstance(self.take(name), list):
            return [self.count(name)] * layers
        listed = self.metadata.get_list(self._prefix + name, layers)
        return [listed.get_int(entry) for entry in listed.values]

    def flags(self, name: str, layers: int) -> list[bool]:
        listed = self.take(name)
        if not isinstance(listed, list) or len(listed) != layers or not set(listed) <= {False, True}:
            self.refuse(name, f"must be true or false for each of {layers} layers")
        return list(map(bool, listed))

    def expect(self, name: str, value: float) -> None:
        """For a key that config.json has no field for, since it follows from others."""
        if self.positive(name, value) != value:
            self.refuse(name, f"is {brief(self.take(name))}, and only {value} is supported")

    def refuse(self, name: str, complaint: str) -> NoReturn:
        self.metadata.fail(f"{self._prefix}{name} {complaint}")

    def refuse_unread(self) -> None:
        for name in sorted(self._unread):
            value, neutral = self.take(name), (0,) if name in _OFF_AT_ZERO else _NEUTRAL.get(name, ())
            is_neutral = all(own in neutral for own in (value if isinstance(value, list) and value else [value]))
            if name not in _HARMLESS and name.partition(".")[0] + "." not in _HARMLESS and not is_neutral:
                self.refuse(name, f"is {brief(value)}, which is not supported")


def refuse_foreign(metadata: JsonConfig) -> None:
    """Checks the keys that belong to neither the architecture nor the tokenizer."""
    for key in metadata.values:
        if described := _FOREIGN.get(key.partition(".")[0] + "."):
            metadata.fail(f"{key} describes {described}, which are not supported")
    metadata.get_int("general.quantization_version", _NEWEST_BLOCKS, least=0, most=_NEWEST_BLOCKS)

"""The keys under a GGUF architecture's prefix. Whichever is neither read nor known to be harmless is refused."""

from typing import Any, NoReturn

import numpy as np

from hotloop.core.documents import Document
from hotloop.core.errors import brief

_HARMLESS = (  # whatever their value; a final dot stands for all keys below
    "vocab_size",  # the embedding's shape decides
    "tensor_data_layout",
    "use_parallel_residual",  # early converters wrote true for every model
    "attention.layer_norm_epsilon",  # of the kind of norm that the model lacks
    "attention.layer_norm_rms_epsilon",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
    "vision.",  # these describe parts whose tensors would be refused
    "mm.",
    "ssm.",
)
_NEUTRAL: dict[str, tuple[object, ...]] = {  # the values at which they do nothing, beside 0 for most others
    "attention.causal": (True,),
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


class Keys:
    def __init__(self, metadata: Document, architecture: str) -> None:
        self.metadata, self._prefix = metadata, f"{architecture}."
        self._unread = {key.removeprefix(self._prefix) for key in metadata.values if key.startswith(self._prefix)}

    def take(self, name: str) -> Any:
        """The value as it is, or None."""
        self._unread.discard(name)
        return self.metadata.values.get(self._prefix + name)

    def _field(self, name: str) -> Document:
        """A value may be given once for each layer, and a float has been rounded to 32 bits."""
        value = self.take(name)
        if isinstance(value, list) and value:
            if len(set(value)) > 1:
                self.refuse(name, "differs by layer, which is not supported")
            value = value[0]
        if isinstance(value, float) and abs(value) < 1e38:
            value = float(str(np.float32(value)))
        return Document({self._prefix + name: value}, self.metadata.source)

    def count(self, name: str, default: int | None = None, most: int = 2**24) -> int:
        return self._field(name).count(self._prefix + name, default, most)

    def positive(self, name: str, default: float | None = None) -> float:
        return self._field(name).positive(self._prefix + name, default)

    def flag(self, name: str, default: bool) -> bool:
        return self._field(name).flag(self._prefix + name, default)

    def text(self, name: str, default: str) -> str:
        return self._field(name).text(self._prefix + name, default)

    def count_if_set(self, name: str, most: int = 2**24) -> int | None:
        """llama.cpp takes 0 for absent."""
        return self.count(name, most=most) if self.take(name) else None

    def positive_if_set(self, name: str) -> float | None:
        return self.positive(name) if self.take(name) else None

    def counts(self, name: str, layers: int) -> list[int]:
        """For each layer."""
        if not isinstance(self.take(name), list):
            return [self.count(name)] * layers
        listed = self.metadata.items(self._prefix + name, layers)
        return [listed.count(entry) for entry in listed.values]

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
        self.metadata.refuse(f"{self._prefix}{name} {complaint}")

    def refuse_unread(self) -> None:
        for name in sorted(self._unread):
            value, neutral = self.take(name), (0,) if name in _OFF_AT_ZERO else _NEUTRAL.get(name, ())
            if name not in _HARMLESS and name.partition(".")[0] + "." not in _HARMLESS and value not in neutral:
                self.refuse(name, f"is {brief(value)}, which is not supported")

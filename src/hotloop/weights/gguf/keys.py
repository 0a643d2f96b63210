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
_NEUTRAL: dict[str, tuple[object, ...]] = {  # the values at which each does nothing
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0,),
    "expert_count": (0,),
    "expert_feed_forward_length": (0,),
    "expert_gating_func": (0, 1),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "leading_dense_block_count": (0,),
    "logit_scale": (0,),
    "nextn_predict_layers": (0,),
    "residual_scale": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.type": ("none",),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def shortest(value: Any) -> Any:
    """Returns the shortest decimal that rounds to the same float32. Values other than floats are returned unchanged."""
    return float(str(np.float32(value))) if isinstance(value, float) and abs(value) < 1e38 else value


class Keys(JsonConfig):
    """The metadata under one architecture's prefix, by the rest of each key. It records which keys have been read."""

    def __init__(self, metadata: JsonConfig, architecture: str) -> None:
        self.metadata, self._prefix = metadata, f"{architecture}."
        self._unread = {key.removeprefix(self._prefix) for key in metadata.values if key.startswith(self._prefix)}
        super().__init__({name: metadata.values[self._prefix + name] for name in self._unread}, metadata.source)

    def fail(self, message: str) -> NoReturn:
        """Raises `CheckpointError`. The message must start with a key's name, which gets its prefix back."""
        self.metadata.fail(self._prefix + message)

    def take(self, name: str) -> Any:
        """Marks a key as read, and returns its raw value or None."""
        self._unread.discard(name)
        return self.values.get(name)

    def disregard(self, name: str) -> None:
        """Makes a key count as absent."""
        self.take(name)
        self.values = {own: value for own, value in self.values.items() if own != name}

    def _value(self, name: str) -> Any:
        """A file may repeat a value for each layer, and has rounded a float to 32 bits."""
        value = self.take(name)
        if isinstance(value, list) and value:
            if len(set(value)) > 1:
                self.fail(f"{name} differs by layer, which is not supported")
            value = value[0]
        return shortest(value)

    def int_if_set(self, name: str, maximum: int = 2**24) -> int | None:
        """Returns None if the key is absent or 0, which llama.cpp treats alike."""
        return self.get_int(name, maximum=maximum) if self.take(name) else None

    def positive_if_set(self, name: str) -> float | None:
        """Returns None if the key is absent or 0."""
        return self.get_positive(name) if self.take(name) else None

    def layer_ints(self, name: str, layers: int, minimum: int = 1) -> list[int]:
        """Returns a value for each layer, from a list or from a single number."""
        if not isinstance(self.take(name), list):
            return [self.get_int(name, minimum=minimum)] * layers
        listed = self.metadata.get_list(self._prefix + name, layers)
        return [listed.get_int(entry, minimum=minimum) for entry in listed.values]

    def layer_bools(self, name: str, layers: int) -> list[bool]:
        """Returns a flag for each layer, from a list."""
        listed = self.take(name)
        if not isinstance(listed, list) or len(listed) != layers or not set(listed) <= {False, True}:
            self.fail(f"{name} must be true or false for each of {layers} layers")
        return list(map(bool, listed))

    def expect(self, name: str, value: float) -> None:
        """Raises if a key has another value. This is for keys that config.json has no field for."""
        if self.get_positive(name, value) != value:
            self.fail(f"{name} is {brief(self.take(name))}, and only {value} is supported")

    def refuse_unread(self) -> None:
        """Raises if a key that was not read might change the arithmetic."""
        for name in sorted(self._unread):
            value, neutral = self.take(name), _NEUTRAL.get(name, ())
            is_neutral = all(own in neutral for own in (value if isinstance(value, list) and value else [value]))
            if name not in _HARMLESS and name.partition(".")[0] + "." not in _HARMLESS and not is_neutral:
                self.fail(f"{name} is {brief(value)}, which is not supported")


def refuse_foreign(metadata: JsonConfig) -> None:
    """Checks the keys that belong to neither the architecture nor the tokenizer."""
    for key in metadata.values:
        if described := _FOREIGN.get(key.partition(".")[0] + "."):
            metadata.fail(f"{key} describes {described}, which are not supported")
    metadata.get_int("general.quantization_version", _NEWEST_BLOCKS, minimum=0, maximum=_NEWEST_BLOCKS)

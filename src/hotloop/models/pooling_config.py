"""Describes how a model that does not generate turns a text into one vector or a few scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from hotloop.kernels.epilogue import Activation
from hotloop.kernels.pool import PoolMode

ScoreActivation: TypeAlias = Literal["sigmoid", "softmax", "none"]


@dataclass(frozen=True)
class Head:
    """A module that follows the pooling. Its tensors' names start with that of its folder."""

    folder: str
    outputs: int = 0  # A dense layer has this many, and a layer norm has 0.
    bias: bool = True
    activation: Activation | None = None


@dataclass(frozen=True)
class PoolingConfig:
    """What a model that does not generate gives for a text. It has `labels` if it gives scores, and else a vector."""

    modes: tuple[PoolMode, ...] = ()  # If there are none, the model's own classifier or logits are read.
    include_prompt: bool = True
    heads: tuple[Head, ...] = ()
    normalize: bool = False
    labels: tuple[str, ...] = ()
    activation: ScoreActivation = "none"
    answer_tokens: tuple[int, ...] = ()  # The score is the first one's logit, less that of any second.
    padding_token: int | None = None  # A decoder's classifier reads a text's last token that is not this one.
    max_length: int | None = None
    lowercase: bool = False
    uses_template: bool = False  # whether texts go through the chat template
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    dimensions: int | None = None  # Vectors are cut to this many by default.

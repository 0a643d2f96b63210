"""Lists the quantisation schemes that a safetensors checkpoint may use, by the `quant_method` in its config.json."""

from collections.abc import Callable
from typing import NamedTuple

from hotloop.weights.quant.mxfp4 import join_mxfp4
from hotloop.weights.tensors import StoredTensor


class QuantScheme(NamedTuple):
    """Says how to find a scheme's matrices in a checkpoint, and which families may use it."""

    # Replaces the tensors that together hold one matrix by a single tensor, which has the scheme's `QuantMethod`.
    join: Callable[[dict[str, StoredTensor]], dict[str, StoredTensor]]
    model_types: tuple[str, ...]


SCHEMES = {"mxfp4": QuantScheme(join_mxfp4, ("gpt_oss",))}

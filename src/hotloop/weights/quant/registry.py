"""Lists the quantisation schemes that a safetensors checkpoint may use, by the `quant_method` in its config.json."""

from collections.abc import Callable
from typing import NamedTuple

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.weights.quant.mxfp4 import join_mxfp4
from hotloop.weights.tensors import StoredTensor


class QuantScheme(NamedTuple):
    """Says how to find a scheme's matrices in a checkpoint, and which families may use it."""

    # Replaces the tensors that together hold one matrix by a single tensor, which has the scheme's `QuantMethod`.
    join: Callable[[dict[str, StoredTensor]], dict[str, StoredTensor]]
    model_types: tuple[str, ...]


SCHEMES = {"mxfp4": QuantScheme(join_mxfp4, ("gpt_oss",))}


def check_quantization(config: JsonConfig, family: str) -> None:
    """Raises if a config.json, or its `text_config`, names a quantisation that cannot be read."""
    if "quantization_config" in config:
        method = config.get_object("quantization_config").get_str("quant_method", "an unnamed method")
        if method not in SCHEMES or family not in SCHEMES[method].model_types:
            pairs = ", ".join(f"{' or '.join(scheme.model_types)} with {name}" for name, scheme in SCHEMES.items())
            supported = f"unquantised safetensors, {pairs}, and GGUF files"
            config.fail(f"weights quantised with {brief(method)} are not supported; supported: {supported}")

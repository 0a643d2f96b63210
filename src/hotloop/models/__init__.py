"""Model families, found by the `model_type` in config.json."""

from hotloop.core.documents import Document
from hotloop.core.errors import brief
from hotloop.models import llama
from hotloop.models.blocks import Model

_FAMILIES = {"llama": llama.build}


def build_model(config: Document) -> Model:
    family = config.text("model_type")
    if family not in _FAMILIES:
        config.refuse(f"the architecture {brief(family)} is not supported; supported: {', '.join(_FAMILIES)}")
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "an unnamed method")
        config.refuse(f"weights quantised with {brief(method)} are not supported; use the unquantised checkpoint")
    return _FAMILIES[family](config)

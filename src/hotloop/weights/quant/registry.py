"""Finds the scheme by which a safetensors checkpoint is quantised. A scheme's code is imported only if it is used."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from hotloop.core.errors import brief
from hotloop.core.json_config import Folder, JsonConfig

if TYPE_CHECKING:
    from hotloop.weights.quant.scheme import Scheme

SCHEMES = {  # the module and the class for each `quant_method`
    "awq": "gptq:Awq",
    "gptq": "gptq:Gptq",
    "compressed-tensors": "compressed_tensors:CompressedTensors",
    "fp8": "fp8:Fp8",
    "modelopt": "modelopt:ModelOpt",
    "mlx": "mlx:Mlx",
}
# A checkpoint whose config.json names no scheme may have one of these files, which implies a method.
QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_ALIASES = {"modelopt_fp4": "modelopt", "modelopt_mixed": "modelopt", "compressed_tensors": "compressed-tensors"}


def check_quantization(config: JsonConfig, family: str) -> None:
    """Raises if a config.json, or its `text_config`, names a quantisation that cannot be read."""
    if section := _section(config):
        _method(section, family)


def read_scheme(folder: Folder) -> "Scheme | None":
    """Returns the scheme that a checkpoint's small files describe, or None if they describe none."""
    config = folder.document("config.json")
    section = _section(config) or _section(config.get_object("text_config"))
    family = config.get_str("model_type")
    for name, implied in QUANTIZATION_FILES.items():
        if name in folder and (not section or _method(section, family) == implied):
            own = folder.document(name)
            section = section.with_defaults(**own.values) if section else own.with_defaults(quant_method=implied)
    if not section or (method := _method(section, family)) == "mxfp4":  # gpt-oss's tensors describe themselves
        return None
    return cast("Scheme", resolve_name(f"hotloop.weights.quant.{SCHEMES[method]}")(section))


def _section(config: JsonConfig) -> JsonConfig | None:
    """MLX's own field comes first, since a conversion may leave the config of its source's scheme beside it."""
    if isinstance(config.values.get("quantization"), dict) and "bits" in config.get_object("quantization"):
        return config.get_object("quantization").replace(quant_method="mlx")
    if config.values.get("quantization_config"):
        return config.get_object("quantization_config")
    if config.values.get("compression_config"):  # an older name
        return config.get_object("compression_config").with_defaults(quant_method="compressed-tensors")
    return None


def _method(section: JsonConfig, family: str) -> str:
    implied = "modelopt" if "quant_algo" in section or "producer" in section else "an unnamed method"
    method = _ALIASES.get(stated := section.get_str("quant_method", implied).lower(), stated)
    if method not in SCHEMES and (method, family) != ("mxfp4", "gpt_oss"):
        supported = f"unquantised safetensors, {', '.join(SCHEMES)}, gpt_oss with mxfp4, and GGUF files"
        section.fail(f"weights quantised with {brief(method)} are not supported; supported: {supported}")
    return method

"""Reads the FP8, NVFP4 and MXFP4 checkpoints of NVIDIA's Model Optimizer."""

from hotloop.core.json_config import JsonConfig
from hotloop.weights.quant.encoded import EncodedTensor
from hotloop.weights.quant.fp4 import MX_GROUP, NV_GROUP, join_fp4
from hotloop.weights.quant.fp8 import CHANNEL, MX, TENSOR, join_fp8
from hotloop.weights.quant.pieces import EXPONENTS, FLOATS, FP8, Pieces, misfit, need, need_matrix
from hotloop.weights.quant.scheme import Scheme, Tensors, read_choice, refuse_set
from hotloop.weights.tensors import StoredTensor

_FP8_BLOCKS = {"FP8": TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": CHANNEL, "FP8_PB_WO": (128, 128), "MXFP8": MX}
_FP4_GROUPS = dict.fromkeys(["NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"], NV_GROUP)
_FP4_GROUPS |= dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], MX_GROUP)


class ModelOpt(Scheme):
    """A checkpoint has one `quant_algo`, or one for each layer. A matrix takes whichever suits its tensors."""

    def __init__(self, config: JsonConfig) -> None:
        config = config.get_object("quantization") if "quantization" in config else config
        sections = [config] if "quant_algo" in config else []  # There is none if only the KV cache is quantised.
        if config.get_str("quant_algo", "").upper() == "MIXED_PRECISION":
            layers = config.get_object("quantized_layers")
            sections = [layers.get_object(name) for name in layers.values]
        algorithms = {read_choice(own, "quant_algo", None, [*_FP8_BLOCKS, *_FP4_GROUPS]) for own in sections}
        for section in sections:
            refuse_set(section, pre_quant_scale="scales of the inputs")
        self._fp8_blocks = frozenset(block for name, block in _FP8_BLOCKS.items() if name in algorithms)
        self._fp4_groups = {group for name, group in _FP4_GROUPS.items() if name in algorithms}

    def matrix_name(self, tensor: StoredTensor) -> str | None:
        return tensor.name if not tensor.dtype and tensor.name.endswith((".weight", "_proj")) else None

    def join(self, name: str, tensors: Tensors) -> EncodedTensor:
        quants = need_matrix(tensors, name, ("U8", *FP8), stacks=True)
        prefix = name if name.endswith(".weight") else f"{name}_weight"  # A stack of experts is no module of its own.
        if quants.type_name in FP8:
            return join_fp8(Pieces(quants, need(tensors, f"{prefix}_scale", FLOATS + EXPONENTS)), self._fp8_blocks)
        scales = need(tensors, f"{prefix}_scale", ("F8_E4M3", *EXPONENTS))
        if (group := MX_GROUP if scales.type_name in EXPONENTS else NV_GROUP) not in self._fp4_groups:
            misfit(quants, scales, "quant_algo")
        unit = need(tensors, f"{prefix}_scale_2", FLOATS) if group == NV_GROUP else None
        return join_fp4(Pieces(quants, scales, unit=unit), group)

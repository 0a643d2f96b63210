"""Reads MLX's quantised matrices, which are a `weight` of 32-bit words, its `scales`, and any `biases`."""

from typing import NamedTuple

from hotloop.core.errors import CheckpointError
from hotloop.core.json_config import JsonConfig
from hotloop.weights.quant.encoded import EncodedTensor, encoded
from hotloop.weights.quant.fp4 import join_fp4
from hotloop.weights.quant.fp8 import MX, join_fp8
from hotloop.weights.quant.integers import integer_method
from hotloop.weights.quant.pieces import FLOATS, Pieces, expect, misfit, need, need_matrix
from hotloop.weights.quant.scheme import INTEGER_BITS, Scheme, Tensors, read_bits, read_choice, read_group
from hotloop.weights.tensors import StoredTensor

_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}  # with the usual bits and group


class _Setting(NamedTuple):
    mode: str
    bits: int
    group: int


class Mlx(Scheme):
    """The config has one setting, and others under the names of the layers that differ."""

    is_mlx = True

    def __init__(self, config: JsonConfig) -> None:
        layers = [name for name, value in config.values.items() if isinstance(value, dict)]
        self._usual = _read_setting(config)
        self._settings = {f"{name}.": _read_setting(config.get_object(name)) for name in layers}

    def matrix_name(self, tensor: StoredTensor) -> str | None:
        return tensor.name if tensor.method.name == "U32" and tensor.name.endswith(".weight") else None

    def join(self, name: str, tensors: Tensors) -> EncodedTensor:
        stem = name.removesuffix("weight")
        mode, bits, group = self._settings.get(stem, self._usual)
        quants = need_matrix(tensors, name, ("U32",), stacks=True)
        scales = need(tensors, stem + "scales", FLOATS if mode == "affine" else ("U8",))
        *outer, words = quants.shape
        if words * 32 % (bits * group) or scales.shape != (*outer, words * 32 // (bits * group)):
            misfit(quants, scales, "bits and group_size")
        if unit := tensors.get(stem + "global_scale"):
            raise CheckpointError(f"{unit} is not supported; use a copy that was quantised without global scales")
        if mode != "affine":
            return join_fp8(Pieces(quants, scales), [MX]) if bits == 8 else join_fp4(Pieces(quants, scales), group)
        expect(biases := need(tensors, stem + "biases", (scales.type_name,)), scales.shape)
        method = integer_method(outer[-1], words * 32 // bits, bits, (1, group), scales.type_name, "floats")
        return encoded(method, Pieces(quants, scales, biases))


def _read_setting(config: JsonConfig) -> _Setting:
    bits, group = _MODES[mode := read_choice(config, "mode", "affine", _MODES)]
    if mode == "affine":
        return _Setting(mode, read_bits(config, "bits", INTEGER_BITS, bits), read_group(config, "group_size", group))
    return _Setting(mode, read_bits(config, "bits", [bits], bits), read_bits(config, "group_size", [group], group))

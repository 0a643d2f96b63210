"""Reads the compressed-tensors format, which llm-compressor writes."""

from functools import lru_cache
from typing import NamedTuple

from hotloop.core.errors import CheckpointError
from hotloop.core.json_config import JsonConfig
from hotloop.kernels.formats import GROUP
from hotloop.weights.quant.encoded import EncodedTensor, encoded
from hotloop.weights.quant.fp4 import MX_GROUP, NV_GROUP, join_fp4
from hotloop.weights.quant.fp8 import CHANNEL, TENSOR, join_fp8, suits
from hotloop.weights.quant.integers import Offsets, integer_method, packed_zeros_shape, stated_shape
from hotloop.weights.quant.pieces import EXPONENTS, FLOATS, FP8, Pieces, expect, find, misfit, need, need_matrix
from hotloop.weights.quant.scheme import (
    INTEGER_BITS,
    WHOLE,
    Scheme,
    Tensors,
    read_bits,
    read_block,
    read_choice,
    read_group,
    refuse_set,
)
from hotloop.weights.tensors import StoredTensor

_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized"
_MORE_FORMATS = "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision", "dense"


class _Setting(NamedTuple):
    is_float: bool
    bits: int
    block: tuple[int, int]  # the rows and inputs that share a scale
    symmetric: bool
    reorders: bool


class CompressedTensors(Scheme):
    """Each of the `config_groups` has a setting, and a matrix takes whichever suits its tensors' types and shapes.

    The groups' `targets` are of no use here, since they name the classes and modules of the quantiser's own model.
    """

    def __init__(self, config: JsonConfig) -> None:
        if (transforms := config.get_object("transform_config")).values:
            _check_transforms(transforms)
        read_choice(config.get_object("sparsity_config"), "format", "dense", ("dense",))
        groups = config.get_object("config_groups")
        sections = [groups.get_object(name) for name in groups.values]
        for section in config, *sections:
            read_choice(section, "format", "dense", _FORMATS + _MORE_FORMATS)
        self._settings = frozenset(_read_setting(own.get_object("weights")) for own in sections if "weights" in own)
        self._fp8_blocks = frozenset(own.block for own in self._settings if own.is_float and own.bits == 8)
        self._fp4_groups = {own.block[1] for own in self._settings if own.is_float and own.bits == 4}

    def matrix_name(self, tensor: StoredTensor) -> str | None:
        if tensor.name.endswith("_packed"):
            return tensor.name.removesuffix("_packed")
        return tensor.name if tensor.name.endswith(".weight") and not tensor.dtype else None

    def join(self, name: str, tensors: Tensors) -> EncodedTensor:
        is_packed = f"{name}_packed" in tensors
        quants = need_matrix(tensors, name + "_packed" * is_packed, ("I32", "U8") if is_packed else ("I8", *FP8), True)
        if quants.type_name in FP8:
            scales = need(tensors, f"{name}_scale", FLOATS + EXPONENTS)
            return join_fp8(Pieces(quants, scales, tensors.get(f"{name}_zero_point")), self._fp8_blocks)
        if quants.type_name != "U8":
            return self._join_integers(name, quants, tensors)
        scales = need(tensors, f"{name}_scale", ("F8_E4M3", *EXPONENTS))
        if (group := MX_GROUP if scales.type_name in EXPONENTS else NV_GROUP) not in self._fp4_groups:
            misfit(quants, scales, "config_groups")
        unit = need(tensors, f"{name}_global_scale", FLOATS) if group == NV_GROUP else None
        return join_fp4(Pieces(quants, scales, unit=unit), group, divides=True)

    def _join_integers(self, name: str, quants: StoredTensor, tensors: Tensors) -> EncodedTensor:
        scales, zeros = need(tensors, f"{name}_scale", FLOATS), find(tensors, f"{name}_zero_point", ("I32", "I8"))
        g_idx, shape = find(tensors, f"{name}_g_idx", ("I32",)), find(tensors, f"{name}_shape", ("I64", "I32"))
        fitting = _fitting(self._settings, quants.shape, quants.type_name == "I32", scales.shape)
        if len(fitting) > 1 and shape:  # The shapes alone cannot tell 4 bits from 8 if a row has one scale.
            fitting = {key: alike for key, alike in fitting.items() if [key[0]] == stated_shape(shape)[-1:]}
        if len(fitting) != 1:
            misfit(quants, scales, "config_groups")
        (((inputs, block), alike),) = fitting.items()
        if not any(own.symmetric for own in alike):
            need(tensors, f"{name}_zero_point", ("I32", "I8"))
        if all(own.reorders for own in alike):
            need(tensors, f"{name}_g_idx", ("I32",))
        offsets: Offsets = "zero points" if zeros and not all(own.symmetric for own in alike) else "none"
        bits = max(own.bits for own in alike)
        method = integer_method(quants.shape[-2], inputs, bits, block, scales.type_name, offsets)
        if zeros and zeros.type_name == "I32" and block[0] != 1:
            raise CheckpointError(f"{zeros} is packed, which is supported only with scales for each row")
        if zeros:
            expect(
                zeros, (*quants.shape[:-2], *packed_zeros_shape(method)) if zeros.type_name == "I32" else scales.shape
            )
        expect(g_idx, (inputs,))
        return encoded(method, Pieces(quants, scales, zeros, g_idx, shape=shape))


def _check_transforms(config: JsonConfig) -> None:
    """A rotation that is folded into the weights needs nothing more. One of the activations would have to be run."""
    groups = config.get_object("config_groups")
    for group in map(groups.get_object, groups.values):
        uses = group.get_list("apply")
        for use in map(uses.get_object, uses.values):
            if (location := use.get_str("location")) not in ("weight_input", "weight_output"):
                use.fail(f"a transform at {location[:40]!r} is not supported; use a copy that was quantised without it")


def _read_setting(config: JsonConfig) -> _Setting:
    is_float = read_choice(config, "type", "int", ("int", "float")) == "float"
    bits = read_bits(config, "num_bits", (4, 8) if is_float else INTEGER_BITS, 8)
    size = config.get_int("group_size", 0, minimum=-1)
    implied = "group" if size > 0 else "channel" if size else "tensor"
    strategy = read_choice(config, "strategy", implied, ("tensor", "channel", "group", "tensor_group", "block"))
    if strategy == "block":
        block = read_block(config, "block_structure")
        if not is_float and block[1] % GROUP:
            config.fail(f"block_structure must have a multiple of {GROUP} inputs for integers, not {block[1]}")
    elif strategy in ("tensor", "channel"):
        block = TENSOR if strategy == "tensor" else CHANNEL
    else:
        block = 1, config.get_int("group_size") if is_float else read_group(config, "group_size")
    if is_float and bits == 4 and block not in ((1, NV_GROUP), (1, MX_GROUP)):
        config.fail(f"group_size must be {NV_GROUP} or {MX_GROUP} for 4-bit floats")
    symmetric = config.get_bool("symmetric", True)
    if is_float and not symmetric:
        config.fail("symmetric must be true for floats")
    refuse_set(config, dynamic="weights that are quantised as they run")
    reorders = config.values.get("actorder") in (True, "group", "dynamic") and block[1] != WHOLE
    return _Setting(is_float, bits, block, symmetric, reorders)


@lru_cache(maxsize=256)
def _fitting(
    settings: frozenset[_Setting], quants: tuple[int, ...], is_packed: bool, scales: tuple[int, ...]
) -> dict[tuple[int, tuple[int, int]], list[_Setting]]:
    """Returns the integer settings that suit those shapes, by the number of inputs and the block that they imply."""
    found: dict[tuple[int, tuple[int, int]], list[_Setting]] = {}
    for setting in settings:
        inputs, rest = divmod(quants[-1] * 32, setting.bits) if is_packed else (quants[-1], 0)
        if not setting.is_float and not rest and suits(scales, (*quants[:-1], inputs), setting.block):
            block = min(setting.block[0], quants[-2]), min(setting.block[1], inputs)
            found.setdefault((inputs, block), []).append(setting)
    return found

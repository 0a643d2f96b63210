"""Reads GPTQ and AWQ, which both store a matrix transposed, as `qweight`, `qzeros` and `scales`."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop.core.errors import CheckpointError
from hotloop.core.json_config import JsonConfig
from hotloop.core.sizes import ceil_div, round_up
from hotloop.weights.quant.encoded import Decoder, EncodedMethod, EncodedTensor, encoded, integer_format
from hotloop.weights.quant.method import Rows
from hotloop.weights.quant.panels import QuantFields
from hotloop.weights.quant.pieces import (
    FLOATS,
    Pieces,
    expect,
    find,
    finite_values,
    misfit,
    need,
    need_matrix,
    read_transposed,
    unpack,
)
from hotloop.weights.quant.scheme import Scheme, Tensors, read_bits, read_choice, read_group, refuse_set
from hotloop.weights.tensors import StoredTensor

_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # where a word holds each of its eight outputs


@dataclass(frozen=True, kw_only=True)
class GptqMethod(EncodedMethod):
    """Reads GPTQ. A column of `qweight` is a stream of bits with one output's quants."""

    is_v1: bool = False  # whether each zero point is stored 1 lower

    def decoder(self, pieces: Pieces) -> Decoder:
        assert pieces.zeros
        words, scales = read_transposed(pieces.quants), read_transposed(pieces.scales)
        finite_values(pieces.scales, scales)
        stored = pieces.zeros.read_bytes(0, pieces.zeros.size).view(np.uint32).reshape(pieces.zeros.shape)
        zeros = self.zero_points(pieces.zeros, np.ascontiguousarray(self._zeros(stored)[:, : self.outputs].T))
        return lambda low, high: QuantFields(
            self._quants(words, low, high), scales[low:high], None if zeros is None else zeros[low:high]
        )

    def _quants(self, words: NDArray[Any], low: int, high: int) -> Rows:
        assert self.format
        return unpack(words[low:high], self.format.bits)

    def _zeros(self, words: NDArray[np.uint32]) -> Rows:
        """GPTQModel lowers whole words, so that a zero point of 0 borrows from the next, but 3-bit fields singly."""
        assert self.format
        fields = unpack(words, bits := self.format.bits)
        # A symmetric scheme's zero point is the middle. Qwen3.5's releases store it unlowered, and do not say so.
        if not self.is_v1 or (not self.format.offset and fields[0, 0] == self.format.zero):
            return fields
        if bits == 3:
            return (fields + np.uint8(1)) % np.uint8(8)
        return unpack(words + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits)


class AwqMethod(GptqMethod):
    """Reads AWQ's GEMM layout. A word of `qweight` holds one input's quants for eight outputs."""

    def _quants(self, words: NDArray[Any], low: int, high: int) -> Rows:
        eights: Rows = (words[low // 8 : ceil_div(high, 8), None] >> 4 * _AWQ_NIBBLES[:, None]).astype(np.uint8) & 15
        return eights.reshape(-1, self.inputs)[low % 8 :][: high - low]

    def _zeros(self, words: NDArray[np.uint32]) -> Rows:
        return (words[..., None] >> 4 * _AWQ_NIBBLES & 15).astype(np.uint8).reshape(len(words), -1)


class _Setting(NamedTuple):
    bits: int
    group: int
    symmetric: bool
    may_reorder: bool


class Gptq(Scheme):
    """GPTQ, as AutoGPTQ and GPTQModel write it.

    `dynamic` gives some modules other settings. Its patterns match names that only the quantiser's own model had, so
    a matrix takes whichever setting suits its shapes.
    """

    _is_awq = False

    def __init__(self, config: JsonConfig) -> None:
        refuse_set(config, rotation="rotated weights", adapter="adapters", is_marlin_format="Marlin's tiles")
        read_choice(config, "pack_dtype", "int32", ("int32", "torch.int32"))
        self._is_v1, dynamic = self._read_layout(config) == "gptq", config.get_object("dynamic")
        overrides = [dynamic.get_object(pattern) for pattern in dynamic.values if not pattern.startswith("-:")]
        for override in overrides:
            refuse_set(override, adapter="adapters")
        sections = config, *(override.with_defaults(**config.values) for override in overrides)
        self._settings = frozenset(map(self._read_setting, sections))
        self._needs_g_idx = all(section.get_bool("desc_act", False) for section in sections)

    def _read_layout(self, config: JsonConfig) -> str:
        fields = [field for field in ("checkpoint_format", "format") if field in config] or ["format"]
        first, *others = {read_choice(config, field, "gptq", ("gptq", "gptq_v2")) for field in fields}
        if others:
            config.fail("checkpoint_format and format disagree; keep the one that the weights were written in")
        return first

    def _read_setting(self, config: JsonConfig) -> _Setting:
        """A field that is left out takes the value that reads any file correctly."""
        bits, group = read_bits(config, "bits", (2, 3, 4, 8)), read_group(config, "group_size", -1)
        return _Setting(bits, group, config.get_bool("sym", False), config.get_bool("desc_act", True))

    def matrix_name(self, tensor: StoredTensor) -> str | None:
        return tensor.name[:-7] + "weight" if tensor.name.endswith(".qweight") else None

    def join(self, name: str, tensors: Tensors) -> EncodedTensor:
        stem = name.removesuffix("weight")
        quants = need_matrix(tensors, stem + "qweight", ("I32",), stacks=False)
        scales, zeros = need(tensors, stem + "scales", FLOATS), need(tensors, stem + "qzeros", ("I32",))
        g_idx = find(tensors, stem + "g_idx", ("I32",))
        shapes = quants.shape, scales.shape, zeros.shape
        methods = _fitting(self._is_awq, self._settings, self._is_v1, scales.type_name, *shapes)
        if not methods:
            misfit(quants, scales, f"shape {list(zeros.shape)} of its qzeros, or the bits and group_size")
        if len(methods) > 1:
            raise CheckpointError(f"{quants} suits several settings in the quantisation's dynamic; remove the unused")
        expect(g_idx, (methods[0].inputs,))
        if not g_idx and self._needs_g_idx:
            need(tensors, stem + "g_idx", ("I32",))
        return encoded(methods[0], Pieces(quants, scales, zeros, g_idx))


class Awq(Gptq):
    """AWQ, as AutoAWQ and GPTQModel write it. Its scaling of the inputs is already folded into the weights."""

    _is_awq = True

    def _read_layout(self, config: JsonConfig) -> str:
        for field in "version", "format", "checkpoint_format":
            read_choice(config, field, "gemm", ("gemm",))
        if config.values.get("backend") == "llm-awq":
            config.fail("backend 'llm-awq' is not supported; use a copy in AutoAWQ's GEMM layout")
        return "gemm"

    def _read_setting(self, config: JsonConfig) -> _Setting:
        bits = read_bits(config, "bits" if "bits" in config else "w_bit", (4,), 4)
        group = read_group(config, "group_size" if "group_size" in config else "q_group_size", 128)
        return _Setting(bits, group, symmetric=False, may_reorder=False)


@lru_cache(maxsize=256)
def _fitting(
    is_awq: bool, settings: frozenset[_Setting], is_v1: bool, scale_type: str, *shapes: tuple[int, ...]
) -> list[GptqMethod]:
    """Lists each different way in which those settings can read quants, scales and zero points of those shapes."""
    (rows, columns), scales, zeros = shapes
    found: dict[tuple[int, int, int, int], list[_Setting]] = {}
    for setting in settings:
        bits = setting.bits
        inputs, outputs = (rows, columns * 8) if is_awq else (rows * 32 // bits, columns)
        groups, is_whole = ceil_div(inputs, setting.group), bits != 3 or not (inputs % 32 or outputs % 32)
        words = {ceil_div(outputs * bits, 32), round_up(outputs, 32) * bits // 32}
        if is_whole and scales == (groups, outputs) and zeros in [(groups, count) for count in words]:
            found.setdefault((bits, min(setting.group, inputs), outputs, inputs), []).append(setting)
    methods, kind = [], AwqMethod if is_awq else GptqMethod
    for (bits, group, outputs, inputs), alike in found.items():
        has_zeros, may_reorder = not all(own.symmetric for own in alike), any(own.may_reorder for own in alike)
        format, name = integer_format(bits, group, inputs, scale_type, has_zeros, has_zeros), f"INT{bits}"
        sizes: dict[str, Any] = {"outputs": outputs, "inputs": inputs, "group": group}
        methods.append(kind(name, None, format, format=format, may_reorder=may_reorder, is_v1=is_v1, **sizes))
    return methods

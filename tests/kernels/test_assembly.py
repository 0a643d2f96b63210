"""Reads the inner loops that each target gets, whether or not it can run here."""

import re
from dataclasses import replace

import pytest

from hotloop.device.cpu.device import describe_cpu
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.cpu.attention import PagedAttention, attention_tilings
from hotloop.kernels.cpu.matmul import Matmul
from hotloop.kernels.cpu.tiling import ROW_RANGES, choose_tiling
from hotloop.kernels.formats import Q4, Q8, Q16, ROTATED_Q4, Matrix
from hotloop.lang.llvm import compile_kernel
from hotloop.lang.target import TARGETS
from hotloop.weights.quant.ggml import KEPT_FORMATS

from support.suites import quick

PRODUCTS = {  # of q4, q8 and attention
    "avx2": ("vpmaddubsw", "vpmaddwd", "vpmaddwd"),
    "avx-vnni": ("vpdpbusd", "vpdpbusd", "vpdpwssd"),
    "avx512-vnni": ("vpdpbusd", "vpdpbusd", "vpdpwssd"),
    "avx512": ("vpmaddubsw", "vpmaddwd", "vpmaddwd"),
    "arm-i8mm": ("sdot|smmla", "sdot|smmla", "fmla"),
    "arm-dotprod": ("sdot", "sdot", "fmla"),
}
SPILL = r"mm\d+.*\(%rsp\)|\(%rsp\).*mm\d+|\b[qd]\d+,.*\[sp"
SCALAR = r"\tv?(pinsr|pextr|\w+[^t]ss\t)|\t(ins|[us]mov|fmadd)\t"


def check_loops(kernel, target, instruction):
    text = compile_kernel(kernel, target, assembly=True).code.decode()
    loops = re.findall(r"^(\.?LBB\w+):.*\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbnz).*\1\n", text, re.MULTILINE)
    inner = [body for _, body in loops if re.search(instruction, body)]
    assert inner
    for body in inner:
        assert not re.search(SPILL, body) and not re.search(SCALAR, body), body


@pytest.mark.parametrize("name", PRODUCTS)
def test_matmul_loops_use_the_dot_product_without_spills_or_scalar_code(name):
    for format, instruction in zip((ROTATED_Q4, Q4, Q8), (PRODUCTS[name][0], *PRODUCTS[name]), strict=False):
        for rows in ROW_RANGES:
            matrix = Matrix(2560, 960, format)
            tiling = choose_tiling(matrix, rows.typical, describe_cpu(TARGETS[name], 2))
            check_loops(Matmul(matrix, tiling), TARGETS[name], instruction)


@pytest.mark.parametrize("name", quick([name for name in PRODUCTS if TARGETS[name].word_dot], "avx2"))
def test_those_of_q16_do_too(name):
    matrix, target = Matrix(1536, 384, Q16), TARGETS[name]
    for rows in ROW_RANGES:
        tiling = choose_tiling(matrix, rows.typical, describe_cpu(target, 2))
        check_loops(Matmul(matrix, tiling), target, PRODUCTS[name][2])


@pytest.mark.parametrize("kind", quick(["Q4_K", "Q6_K", "IQ4_XS", "MXFP4"], "Q4_K"))
@pytest.mark.parametrize("name", PRODUCTS)
def test_those_of_the_commonest_gguf_types_do_too(name, kind):
    matrix, target = Matrix(2048, 2048, KEPT_FORMATS[kind]), TARGETS[name]
    for rows in ROW_RANGES:
        check_loops(
            Matmul(matrix, choose_tiling(matrix, rows.typical, describe_cpu(target, 2))), target, PRODUCTS[name][0]
        )


@pytest.mark.parametrize("name", PRODUCTS)
def test_attention_loops_do_too(name):
    target = TARGETS[name]
    heads = AttentionSpec(15, 5, 64, 0.125, storage="int16" if target.word_dot else "float16")
    check_loops(PagedAttention(heads, attention_tilings(heads, target)[0]), target, PRODUCTS[name][2])
    heads = replace(heads, storage="rotated int8")
    instruction = "vpmaddwd" if target.byte_dot == "pairs" else PRODUCTS[name][0]
    check_loops(PagedAttention(heads, attention_tilings(heads, target)[0]), target, instruction)

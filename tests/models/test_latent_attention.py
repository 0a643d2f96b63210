"""Latent attention: its kernels at the released sizes, and the layouts in which checkpoints keep its matrices."""

import json

import ml_dtypes
import numpy as np
import pytest

from hotloop.device.cpu.device import CpuDevice
from hotloop.device.cuda.device import CudaDevice
from hotloop.graph.functions import Weights, attend_to_latent, embed, head_linear, rotation
from hotloop.graph.ops import Rope
from hotloop.graph.page import lay_out_pages
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.cpu.attention import attention_tilings
from hotloop.kernels.formats import Q8

from support.accuracy import error, logprobs, refusal
from support.checkpoints import TOKENS, family_logprobs, write_family
from support.definitions import evaluate
from support.emulator.install import gpu_for_tests
from support.families import LIMIT, edit_tensors
from support.ggufs import read_text_model, write_convertible, write_gguf
from support.gpu_engines import SMALL
from support.harness import Graph, in_chunks
from support.startup import compiled
from support.targets import OTHER_TARGETS

pytestmark = pytest.mark.long
NAME, EXPANSIONS = "deepseek_v3", [f"model.layers.{n}.self_attn.kv_b_proj." for n in (0, 1)]


def spec(count):
    return AttentionSpec(count, 1, 576, 0.04, unrotated_dim=512, norm_epsilon=1e-6, sides=1, is_latent=True)


def attention(heads):
    inputs = [embed(Weights(name), 50, width) for name, width in heads.latent_inputs.items() if name != "rotation"]
    return attend_to_latent(*inputs, rotation(Rope(tuple(1000.0 ** -np.linspace(0, 1, 32)))), heads, Weights("norm"))


def check_kernels(device, count, chunks):
    length, random = sum(chunks), np.random.default_rng(0)
    graph = Graph(device, attention(spec(count)), tokens=length, pages=20)
    tokens, pages = random.integers(50, size=length).tolist(), random.permutation(20).reshape(2, -1).tolist()
    whole = graph.step((tokens, 0, pages[0]))
    # A latent that lies between two halves may be rounded to the other one, which is a 1,024th away.
    np.testing.assert_allclose(whole, evaluate(graph.output, graph.weights, tokens), atol=2e-3)
    np.testing.assert_array_equal(in_chunks(graph, tokens, pages[1], chunks), whole)
    return whole


@pytest.mark.parametrize("count", [20, 128])
def test_it_matches_numpy_and_itself_however_it_is_cut(cpu, kernels, count):
    chunks = [1, 30, 1, 220, 5, 1, 40, 2]
    with CpuDevice(kernels, cpu.properties.target, threads=8) as many:
        assert attention_tilings(spec(count), many.properties.target, many.properties.threads)[0].parts == 4
        np.testing.assert_array_equal(check_kernels(many, count, chunks), check_kernels(cpu, count, chunks))


@pytest.mark.parametrize("target", OTHER_TARGETS, ids=lambda target: target.name)
def test_other_targets_agree(kernels, target):
    with CpuDevice(kernels, target, threads=2) as other:
        check_kernels(other, 3, [40, 1])


@pytest.mark.parametrize(("count", "length"), [(20, 19), (64, 3)])
def test_a_gpu_matches_numpy(kernels, count, length):
    with gpu_for_tests(), CudaDevice(kernels) as gpu:
        graph, tokens = Graph(gpu, attention(spec(count)), tokens=length, pages=1), list(range(length))
        found = in_chunks(graph, tokens, [0], [length - 1, 1])
    # Queries and weights are rounded to float16 too.
    np.testing.assert_allclose(found, evaluate(graph.output, graph.weights, tokens), atol=1e-2)


@pytest.mark.parametrize(("inputs", "outputs"), [(192, 512), (512, 128), (32, 96)])
def test_each_head_has_its_own_matrix(cpu, inputs, outputs):
    output = head_linear(embed(Weights("x"), 50, 3 * inputs), Weights("w"), 3, outputs)
    graph, tokens = Graph(cpu, output, tokens=50, pages=2), list(range(50))
    whole = graph.step((tokens, 0, [0, 1]))
    np.testing.assert_allclose(whole, evaluate(output, graph.weights, tokens), atol=1e-3)
    np.testing.assert_array_equal(in_chunks(graph, tokens, [0, 1], [1, 3, 9, 37]), whole)


def test_a_page_holds_each_latent_once():
    assert lay_out_pages(attention(spec(128))).sizes == (32 * 576 * 2,)


@pytest.mark.parametrize("quantization", ["q16", "q8", "q4"])
def test_the_cache_is_float16_whatever_is_asked(tmp_path, caplog, quantization):
    caplog.set_level("INFO", "hotloop")
    folder = write_family(NAME, tmp_path)
    found = logprobs(folder, quantization=quantization, kv_cache_dtype="int8")
    assert "float16 rather than int8" in caplog.text
    np.testing.assert_array_equal(found, logprobs(folder, quantization=quantization, kv_cache_dtype="float16"))
    # Quantising costs it no more than it does a model of the same size with ordinary attention.
    usual = error(logprobs(write_family("mixtral", tmp_path), quantization=quantization), family_logprobs("mixtral"))
    assert error(found, family_logprobs(NAME)) <= max(usual, LIMIT)


def test_ranks_give_the_same_bits_with_quantised_rows(tmp_path):
    folder = write_family(NAME, tmp_path)
    np.testing.assert_array_equal(
        logprobs(folder, TOKENS, "q4", tensor_parallel_size=2), logprobs(folder, TOKENS, "q4")
    )


def test_a_gpu_matches_transformers(tmp_path):
    with gpu_for_tests():
        found = logprobs(write_family(NAME, tmp_path), TOKENS[:70], device="cuda", **SMALL)
    assert error(found, family_logprobs(NAME)[:69]) < 0.02  # Its activations are bfloat16.


def fp8(matrix, random):
    quants, scales = matrix.astype(ml_dtypes.float8_e4m3fn), np.float32([[1], [0.5]])
    stored = {"weight": quants, "weight_scale_inv": scales}
    return stored, np.float32(quants) * scales.repeat(128, 0)[: len(matrix)]


def packed(fields, order=range(8)):
    eights = np.uint32(fields).reshape(len(fields), -1, 8)[..., list(order)]
    return np.bitwise_or.reduce(eights << np.arange(0, 32, 4, dtype=np.uint32), -1).view(np.int32)


def four_bits(matrix, random, groups):
    quants, zeros = random.integers(16, size=matrix.shape[::-1]), random.integers(7, 10, (2, len(matrix)))
    scales = np.float16(2.0 ** random.integers(-6, -4, zeros.shape))
    return quants, zeros, scales, np.float32((quants - zeros[groups]) * scales[groups]).T.copy()


def awq(matrix, random):
    (quants, zeros, scales, values), order = four_bits(matrix, random, np.arange(64) // 32), [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": packed(quants, order), "qzeros": packed(zeros, order), "scales": scales}, values


def gptq(matrix, random):
    quants, zeros, scales, values = four_bits(matrix, random, groups := np.int32(random.permutation(64) // 32))
    return {
        "qweight": packed(quants.T).T.copy(),
        "qzeros": packed(zeros - 1),
        "scales": scales,
        "g_idx": groups,
    }, values


SCHEMES = {
    fp8: {"weight_block_size": [128, 128], "activation_scheme": "dynamic"},
    awq: {"bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    gptq: {"bits": 4, "group_size": 32, "sym": False, "desc_act": True},
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_expansion_is_split_too(tmp_path, scheme):
    config = {"quant_method": scheme.__name__} | SCHEMES[scheme]
    quantised, floats = (
        write_family(NAME, tmp_path / "q", quantization_config=config),
        write_family(NAME, tmp_path / "f"),
    )
    random, tensors = np.random.default_rng(0), read_text_model(floats)
    made = {stem: scheme(tensors[stem + "weight"], random) for stem in EXPANSIONS}

    def quantise(tensors):
        for stem, (stored, _) in made.items():
            del tensors[stem + "weight"]
            tensors |= {stem + name: piece for name, piece in stored.items()}

    edit_tensors(floats, lambda tensors: tensors.update({stem + "weight": own[1] for stem, own in made.items()}))
    exact = logprobs(floats)
    assert error(logprobs(edit_tensors(quantised, quantise)), exact) <= error(
        logprobs(floats, quantization="q8"), exact
    )


@pytest.mark.long
def test_mlxs_matrices_for_each_head_are_the_two_halves(tmp_path):
    random, made = np.random.default_rng(0), {}
    quantised = write_family(NAME, tmp_path / "q", quantization={"bits": 4, "group_size": 32})
    floats = write_family(NAME, tmp_path / "f")
    for stem in EXPANSIONS:
        halves = []
        for name, shape in ("embed_q", (3, 64, 32)), ("unembed_out", (3, 32, 64)):
            quants = random.integers(16, size=shape)
            scales = np.float16(2.0 ** random.integers(-6, -4, (*shape[:2], shape[2] // 32)))
            words = packed(quants.reshape(-1, shape[2])).view(np.uint32).reshape(*shape[:2], -1)
            pieces = {"weight": words, "scales": scales, "biases": -8 * scales}
            made |= {stem.replace("kv_b_proj", name) + piece: values for piece, values in pieces.items()}
            halves.append(np.float32((quants - 8) * scales.repeat(32, -1)))
        whole = np.concatenate([halves[0].swapaxes(1, 2), halves[1]], 1).reshape(-1, 64)
        edit_tensors(floats, lambda tensors, own={stem + "weight": whole}: tensors.update(own))
        edit_tensors(quantised, lambda tensors, name=stem + "weight": tensors.pop(name))
    edit_tensors(quantised, lambda tensors: tensors.update(made))
    exact = logprobs(floats)
    assert error(logprobs(quantised), exact) <= error(logprobs(floats, quantization="q8"), exact)


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_an_older_gguf_file_has_the_expansion_whole(tmp_path, kind):
    folder = write_convertible(NAME, tmp_path / "original")
    stored, exact = read_text_model(folder), logprobs(folder)

    def join(tensors):
        for layer, stem in enumerate(EXPANSIONS):
            del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
            tensors[f"blk.{layer}.attn_kv_b.weight"] = stored[stem + "weight"]

    def types(name):
        return kind if name.endswith(("k_b.weight", "v_b.weight")) else "F32"

    keys = {"key_length_mla": None, "value_length_mla": None, "key_length": 38, "value_length": 32, "head_count_kv": 3}
    metadata = {f"deepseek2.attention.{key}": value for key, value in keys.items()}
    older, newer = write_gguf(folder, tmp_path / "old.gguf", types, 1, join, metadata), tmp_path / "new.gguf"
    limit = 1e-4 if kind == "F32" else error(logprobs(folder, quantization="q8"), exact)
    assert error(logprobs(older), exact) <= limit and error(logprobs(write_gguf(folder, newer, types)), exact) <= limit
    by_head = [entry for entry in compiled(newer).entries if entry.parameter.head_outputs]
    assert len(by_head) == 4 and all((entry.matrix.format == Q8) == (kind == "Q8_0") for entry in by_head)


def test_a_gguf_file_of_deepseek_v2_is_refused(tmp_path):
    def unbias(tensors):
        del tensors["blk.1.exp_probs_b.bias"]

    assert "DeepSeek V2" in refusal(write_gguf(write_convertible(NAME, tmp_path), tmp_path / "m.gguf", edit=unbias))


def test_kimi_k2_is_the_same_model(tmp_path):
    rope = json.loads((write_family(NAME, tmp_path) / "config.json").read_text())["rope_parameters"]
    released = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type")} | rope}
    released |= {"model_type": "kimi_k2", "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    folder = write_family(NAME, tmp_path, ["rope_parameters", "rope_interleave", "head_dim"], **released)
    assert error(logprobs(folder), family_logprobs(NAME)) <= LIMIT

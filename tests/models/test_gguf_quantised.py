"""Whole models whose quantised bits are kept: MXFP4 from either kind of file, and Qwen3.5's reordered matrices."""

import json
import os
import shutil
import subprocess

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hotloop import LLM, SamplingParams

from support.accuracy import error, logprobs, refusal
from support.checkpoints import MXFP4, TOKENS, family_logprobs, write_family
from support.emulator.install import gpu_for_tests
from support.families import LIMIT, edit_tensors
from support.ggufs import convert, read_text_model, write_convertible, write_gguf
from support.gpu_engines import SMALL
from support.ranks import answers, split
from support.startup import compiled
from support.suites import quick

long = pytest.mark.long
DOWN = "model.layers.1.mlp.experts.down_proj"


def formats(model, quantization=None):
    """Of the experts' matrices, and of the others."""
    matrices = compiled(model, quantization=quantization).matrices
    return [{str(m.format) for p, m in matrices.items() if bool(p.experts) == experts} for experts in (True, False)]


def test_mxfp4_matches_transformers(tmp_path):
    """The error is that of int8 activations, which move transformers itself by 0.017."""
    found = logprobs(write_family(MXFP4, tmp_path))
    assert error(found, family_logprobs(MXFP4)) <= 0.02
    assert error(found, family_logprobs(MXFP4, "int8")) <= error(family_logprobs(MXFP4), found) / 2


def test_the_tests_decode_it_as_transformers_does(tmp_path):
    save_file(read_text_model(write_family(MXFP4, tmp_path)), tmp_path / "model.safetensors")
    assert error(logprobs(tmp_path), family_logprobs(MXFP4)) <= LIMIT


def test_experts_stay_mxfp4_whatever_the_quantization(tmp_path):
    write_family(MXFP4, tmp_path)
    for quantization, others in ("none", {"bf16"}), ("q8", {"q8", "bf16"}), ("q4", {"rotated q4", "q8", "bf16"}):
        assert formats(tmp_path, quantization) == [{"mxfp4"}, others]
    mxfp4, plain = logprobs(tmp_path, quantization="q4"), tmp_path / "plain"
    save_file(read_text_model(write_family(MXFP4, plain)), plain / "model.safetensors")
    reference = family_logprobs(MXFP4)
    assert error(mxfp4, reference) < error(logprobs(plain, quantization="q4"), reference)


def test_a_gguf_file_and_shards_that_part_blocks_from_scales_give_the_same_bits(tmp_path):
    expected = logprobs(folder := write_convertible(MXFP4, tmp_path / "original"))
    path = write_gguf(folder, tmp_path / "m.gguf", lambda name: "MXFP4" if "_exps" in name else "F32")
    assert formats(path) == [{"mxfp4"}, {"f32"}] and np.array_equal(logprobs(path), expected)

    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: "scales.safetensors" if name.endswith("_scales") else "rest.safetensors" for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    assert np.array_equal(logprobs(folder), expected)
    (folder / "scales.safetensors").unlink()
    save_file({name: tensors[name] // 2 for name in files if "scales" in name}, folder / "scales.safetensors")
    assert not np.array_equal(logprobs(folder), expected)  # the packed weights have gone stale


FAULTY = {
    f"lacks tensor '{DOWN}_scales', which is half": lambda t: t.pop(f"{DOWN}_scales"),
    f"lacks tensor '{DOWN}_blocks', which is half": lambda t: t.pop(f"{DOWN}_blocks"),
    "has type 'I8', but MXFP4 is stored as U8": lambda t: t.update({f"{DOWN}_scales": np.ones((4, 64, 2), np.int8)}),
    "[4, 64, 2, 16] and its scales [4, 64]": lambda t: t.update({f"{DOWN}_scales": np.ones((4, 64), np.uint8)}),
    f"has both tensor {DOWN}.weight and": lambda t: t.update({f"{DOWN}.weight": np.ones(1, np.float32)}),
    f"{DOWN}_blocks holds fewer experts": lambda t: t.update(
        {n: t[n][:3] for n in t if f"{DOWN}_" in n and n[-2] != "a"}
    ),
    f"{DOWN}_blocks holds NaN, infinity or a value too large": lambda t: t[f"{DOWN}_scales"].fill(0xFF),
}


@pytest.mark.parametrize("message", FAULTY)
def test_faulty_mxfp4_is_named(tmp_path, message):
    assert message in refusal(edit_tensors(write_family(MXFP4, tmp_path), FAULTY[message]))


def wide_qwen3_5(folder):
    """With sizes that K-quants allow. As in the released models, one block of `out_proj` spans several heads."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "linear_value_head_dim": 64}
    config = json.loads((path := write_convertible("qwen3_5", folder) / "config.json").read_text())
    path.write_text(json.dumps(config | sizes | {"linear_key_head_dim": 64}))
    grown, random = {36: 256, 41: 256, 24: 128, 48: 256, 96: 512, 7: 64, 28: 256, 68: 512}, np.random.default_rng(0)

    def grow(tensors):
        for name, values in tensors.items():
            shape = [grown.get(size, size) for size in values.shape]
            if values.ndim == 2:
                tensors[name] = random.standard_normal(shape, np.float32) / 16
            else:
                tensors[name] = np.resize(values, shape)

    return edit_tensors(folder, grow)


def decoded(path, folder, target):
    """The same model with float32 weights, as the `gguf` library decodes them."""
    values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}

    def edit(tensors):
        tensors.clear()  # llama.cpp's converter may have fused some
        tensors |= values

    return write_gguf(folder, target, edit=edit)


def assert_only_activations_are_rounded(path, folder, tmp_path):
    """q8 of the decoded weights rounds the same activations, and the weights as well."""
    floats = decoded(path, folder, tmp_path / "floats.gguf")
    exact = logprobs(floats)
    assert error(logprobs(path), exact) <= error(logprobs(floats, quantization="q8"), exact) < 0.2


@long
def test_reordered_columns_keep_their_type(tmp_path):
    folder = wide_qwen3_5(tmp_path / "original")
    path = write_gguf(folder, tmp_path / "m.gguf", "Q4_1")
    assert all(entry.repacked for entry in compiled(path).entries if entry.matrix)
    assert_only_activations_are_rounded(path, folder, tmp_path)


@long
def test_llama_cpp_s_converter_keeps_mxfp4_s_bits(tmp_path):
    folder = write_convertible(MXFP4, tmp_path / "original")
    assert np.array_equal(logprobs(convert(folder, tmp_path / "real.gguf")), logprobs(folder))


WIDER = {  # the fields that make a hybrid's matrices whole blocks wide, and how the sizes of its tensors grow with them
    "lfm2_moe": (
        {"hidden_size": 192, "intermediate_size": 64, "moe_intermediate_size": 32},
        {36: 192, 108: 576, 12: 64, 6: 32, 41: 64, 9: 32},
    ),
    "granitemoehybrid": (
        {"hidden_size": 192, "intermediate_size": 32, "shared_intermediate_size": 64, "mamba_d_head": 64},
        {36: 192, 72: 384, 92: 404, 170: 794, 12: 64, 13: 32, 26: 64, 11: 64, 22: 128},
    ),
}


def wide_hybrid(name, folder):
    (sizes, grown), random = WIDER[name], np.random.default_rng(0)
    config = json.loads((path := write_convertible(name, folder) / "config.json").read_text())
    path.write_text(json.dumps(config | sizes))

    def grow(tensors):
        for own, values in tensors.items():
            shape = [grown.get(size, size) for size in values.shape]
            is_matrix = values.ndim > 1 and values.shape[1] > 1
            tensors[own] = random.standard_normal(shape, np.float32) / 16 if is_matrix else np.resize(values, shape)

    return edit_tensors(folder, grow)


@long
@pytest.mark.parametrize(
    ("name", "kind"),
    [("qwen3_5", "Q4_K_M"), (MXFP4, "MXFP4_MOE"), (MXFP4, "Q8_0"), *((name, "Q4_0") for name in WIDER)],
)
def test_what_llama_quantize_writes(tmp_path, name, kind):
    if not (tool := shutil.which(os.environ.get("LLAMA_QUANTIZE", "llama-quantize"))):
        pytest.skip("llama-quantize is not on the path, and LLAMA_QUANTIZE does not name it")
    folder, path = tmp_path / "original", tmp_path / "m.gguf"
    wide_qwen3_5(folder) if name == "qwen3_5" else (wide_hybrid if name in WIDER else write_convertible)(name, folder)
    command = [tool, "--allow-requantize", convert(folder, tmp_path / "real.gguf"), path, kind, "1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    entries = compiled(path).entries
    assert all(entry.repacked for entry in entries if entry.matrix and not entry.sources[0].dtype)
    assert_only_activations_are_rounded(path, folder, tmp_path)


def model_of(name, folder):
    if name == MXFP4:
        return write_family(name, folder)
    if name == "qwen3_5":
        return write_gguf(wide_qwen3_5(folder), folder / "m.gguf", "Q8_0")
    return write_gguf(write_convertible(name, folder), folder / "m.gguf")


MODELS = [MXFP4, "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4-moe", "gpt_oss"]  # all but the first as GGUF files
MODELS += ["ministral3", "muse_glimmer", "deepseek_v3", "glm4_moe_lite"]


@long
@pytest.mark.parametrize("name", MODELS)
def test_ranks_give_the_same_bits(tmp_path, name):
    def answer(**layout):
        with LLM(model, kv_swap_gb=0, **layout) as llm:
            return answers(llm.generate({"prompt_token_ids": TOKENS}, params))

    model, params = model_of(name, tmp_path), SamplingParams(max_tokens=8, temperature=0, logprobs=0, prompt_logprobs=0)
    expected = answer()
    for layout in split(2, 2, experts=name not in ("qwen3_5", "gemma4", "ministral3", "muse_glimmer")), split(3):
        assert answer(**layout) == expected


@pytest.mark.parametrize("name", quick(MODELS, MXFP4))
def test_a_gpu_is_as_close_as_q8_is(tmp_path, name):
    model, tokens = model_of(name, tmp_path), TOKENS[:70]
    if name == MXFP4:
        exact, limit = family_logprobs(name)[: len(tokens) - 1], 0.02
    else:
        exact = logprobs(floats := decoded(model, tmp_path, tmp_path / "floats.gguf"), tokens)
        limit = error(logprobs(floats, tokens, "q8"), exact)
    with gpu_for_tests():
        assert error(logprobs(model, tokens, device="cuda", **SMALL), exact) <= limit

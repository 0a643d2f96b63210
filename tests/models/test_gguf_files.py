import json
import math
import os
import random
import signal
import struct
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import gguf
import numpy as np
import pytest

from hotloop import LLM, HotloopError, SamplingParams
from hotloop.core.errors import CheckpointError
from hotloop.core.files import locked
from hotloop.tokenizer.tokenizer import Tokenizer
from hotloop.weights.gguf import header, opening
from hotloop.weights.gguf.opening import open_gguf

from support.accuracy import logprobs
from support.checkpoints import FAMILIES, MXFP4, TOKENS, VARIANTS, write_checkpoint, write_family
from support.commands import cache
from support.ggufs import FIXTURES, convert, write_convertible, write_gguf
from support.startup import compiled
from support.suites import quick

LLAMAS = {name: VARIANTS[name] for name in ("untied with biases", "linear", "llama3", "yarn")}
LLAMAS["yarn with options"] = {
    "rope_parameters": VARIANTS["yarn"]["rope_parameters"] | {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.5}
}
LLAMAS["yarn that is not rounded"] = {
    "rope_parameters": VARIANTS["yarn"]["rope_parameters"] | {"truncate": False, "attention_factor": 0.9}
}
RELEASED = [name for name in FAMILIES if not name.endswith(("-resaved", "-sparse"))]  # qwen3moe has no dense MLP
ALIKE = ["qwen2-window", *(name for name in FAMILIES if "multimodal" in name)]  # as GGUF files, the same as others
DISTINCT = [name for name in [*LLAMAS, *RELEASED] if name not in ALIKE]


def original(name, folder):
    return write_checkpoint(folder, **LLAMAS[name]) if name in LLAMAS else write_convertible(name, folder)


def assert_same_model(path, folder):
    """Only the rounding of RoPE's factors to 32 bits may differ, and through it that of the 16-bit KV."""
    assert np.abs(logprobs(path) - logprobs(folder)).mean() <= 1e-4


def config_of(path):
    return open_gguf(path).folder.document("config.json").values


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        compiled(path)
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.fixture
def model(tiny, tmp_path):
    return write_gguf(tiny, tmp_path / "m.gguf")


@pytest.mark.parametrize("name", quick(DISTINCT, *LLAMAS, "granitemoe", "gemma4"))
def test_a_gguf_gives_the_logprobs_of_its_checkpoint(tmp_path, name):
    folder = original(name, tmp_path / "original")
    assert_same_model(write_gguf(folder, tmp_path / "m.gguf"), folder)


CONVERTED = sorted(path.stem for path in FIXTURES.glob("*.gguf"))


@pytest.mark.parametrize("name", quick(CONVERTED, "smollm3", "qwen3_5", "gpt_oss"))
def test_so_does_a_fixture_that_llama_cpp_s_converter_wrote(tmp_path, name):
    assert_same_model(FIXTURES / f"{name}.gguf", write_convertible(name, tmp_path))


@pytest.mark.parametrize("name", CONVERTED)
def test_the_tests_own_converter_gives_the_same_config_and_tensors(tmp_path, name):
    def seen(path):
        checkpoint = compiled(path, quantization="none")
        sources = [source for entry in checkpoint.entries for source in entry.sources]
        values = [
            s.method.dequantize(s.row_reader()(0, s.shape[0])).ravel() if s.shape[1:] else s.vector() for s in sources
        ]
        return config_of(path), np.concatenate(values)

    config, values = seen(write_gguf(write_convertible(name, tmp_path), tmp_path / "m.gguf"))
    their_config, their_values = seen(FIXTURES / f"{name}.gguf")
    assert config == their_config
    np.testing.assert_allclose(values, their_values, rtol=0, atol=1e-6)  # some are stored as -exp(x)


def test_smollm3_has_rope_in_the_layers_that_its_file_names(tmp_path):
    folder = write_family("smollm3", tmp_path, no_rope_layers=[0, 1, 1, 1])
    assert_same_model(write_gguf(folder, tmp_path / "m.gguf"), folder)


# The converter misstates the width of gpt2-scaled's MLP, and takes gemma4_unified only as multimodal.
CONVERSIONS = [(name, []) for name in [*LLAMAS, *RELEASED] if name not in ("gpt2-scaled", "gemma4_unified")]
CONVERSIONS += [("granitemoe", ["--fuse-qkv"]), ("qwen2", ["--split-max-tensors", "9"])]
CONVERSIONS += [(name, ["--fuse-qkv", "--fuse-gate-up-exps"]) for name in ("qwen3_5_moe", "gemma4")]
CONVERSIONS += [("qwen3_5", ["--no-mtp"]), ("gpt_oss", ["--fuse-qkv"])]


@pytest.mark.long
@pytest.mark.parametrize(("name", "options"), CONVERSIONS, ids=[name + "".join(rest) for name, rest in CONVERSIONS])
def test_so_does_one_from_llama_cpp_s_own_converter(tmp_path, name, options):
    folder = original(name, tmp_path / "original")
    assert_same_model(convert(folder, tmp_path / "real.gguf", *options), folder)


def fuse_qkv(tensors):
    for name in [name for name in tensors if ".attn_q." in name and name.replace("_q.", "_v.") in tensors]:
        parts = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts)


def fuse_experts(tensors):
    for name in [name for name in tensors if "gate_exps" in name]:
        parts = [tensors.pop(name), tensors.pop(name.replace("gate", "up"))]
        tensors[name.replace("gate", "gate_up")] = np.concatenate(parts, axis=1)


def part_experts(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{n}"): expert for n, expert in enumerate(tensors.pop(name))}


def test_how_a_file_is_laid_out_changes_no_bit(tmp_path):
    folder = write_convertible("granitemoe", tmp_path / "original")
    expected = logprobs(plain := write_gguf(folder, tmp_path / "plain.gguf"))
    layouts = [{"edit": fuse_qkv}, {"edit": fuse_experts}, {"edit": part_experts}]
    layouts += [{"metadata": {"general.alignment": 256}}, {"splits": 3}]
    paths = [write_gguf(folder, tmp_path / f"m{n}.gguf", **layout) for n, layout in enumerate(layouts)]
    (tmp_path / "version2").write_bytes(b"GGUF\2" + plain.read_bytes()[5:])
    for path in *paths, tmp_path / "m4-00003-of-00003.gguf", tmp_path / "version2":
        assert np.array_equal(logprobs(path), expected), path.name


@pytest.mark.parametrize("name", ["qwen3_5_moe", pytest.param("gemma4", marks=pytest.mark.long)])
def test_nor_in_families_whose_layers_differ(tmp_path, name):
    def edit(tensors):
        fuse_qkv(tensors)
        fuse_experts(tensors)
        tensors |= {name: values[0] for name, values in tensors.items() if "inp_shexp" in name}

    folder = write_convertible(name, tmp_path / "original")
    fused, plain = write_gguf(folder, tmp_path / "fused.gguf", edit=edit), write_gguf(folder, tmp_path / "plain.gguf")
    assert np.array_equal(logprobs(fused), logprobs(plain))


def test_a_stored_head_is_kept_only_if_it_differs_from_the_embedding(tiny, tmp_path, model):
    def with_head(change):
        def edit(tensors):
            tensors["output.weight"] = tensors["token_embd.weight"].copy()
            tensors["output.weight"][100, 7] += change

        return compiled(write_gguf(tiny, tmp_path / f"{change}.gguf", edit=edit))

    assert with_head(0).matrices == compiled(model).matrices
    assert "lm_head.weight" in {parameter.name for parameter in with_head(1e-3).matrices}


def test_the_header_is_read_as_the_library_reads_it(tmp_path):
    folder = write_checkpoint(tmp_path, hidden_size=64, intermediate_size=96, head_dim=16)
    types = {"attn_q": "Q4_0", "attn_k": "Q5_1", "attn_v": "BF16", "ffn_up": "F16"}
    path = write_gguf(folder, tmp_path / "m.gguf", lambda name: types.get(name.split(".")[-2], "Q8_0"))
    ours, theirs = header.read_header(path), gguf.GGUFReader(path)
    assert ours.metadata.values == {key: f.contents() for key, f in theirs.fields.items() if key[:5] != "GGUF."}
    assert [(t.name, t.offset, t.size, t.type_name, t.shape) for t in ours.tensors] == [
        (t.name, t.data_offset, t.n_bytes, t.tensor_type.name, tuple(t.shape[::-1])) for t in theirs.tensors
    ]


def put(anchor, skip, layout, *values):
    """Overwrites what lies `skip` bytes after the end of the first `anchor`."""

    def harm(data):
        start = data.index(anchor) + len(anchor) + skip
        return data[:start] + struct.pack("<" + layout, *values) + data[start + struct.calcsize("<" + layout) :]

    return harm


# After a matrix's name: its rank at 0, dimensions at 4 and 12, type at 20 and offset at 24.
MATRIX, PIECES = b"blk.0.attn_q.weight", b"tokenizer.ggml.tokens"
DAMAGED = {
    "is not a GGUF file": lambda data: b"",
    "git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "old GGML or GGJT": lambda data: b"tjgg" + data[4:],
    "big-endian": put(b"GGUF", 0, "I", 3 << 24),
    "version 1": put(b"GGUF", 0, "I", 1),
    "version 4": put(b"GGUF", 0, "I", 4),
    "tensors, and the limit is": put(b"GGUF", 4, "Q", 2**63),
    "ends within its 65000 tensors": put(b"GGUF", 4, "Q", 65000),
    "keys, and the limit is": put(b"GGUF", 12, "Q", 2**40),
    "bytes in a key": put(b"GGUF", 20, "Q", 2**40),
    "a key is '\\neneral": put(b"GGUF", 28, "c", b"\n"),
    "ends within general.architecture": put(b"general.architecture", 4, "Q", 2**64 - 1),
    "block_count has the unknown value type 13": put(b"block_count", 0, "I", 13),
    "tokens is an array of arrays": put(PIECES, 4, "I", 9),
    "entries in tokenizer.ggml.tokens, and the limit": put(PIECES, 8, "Q", 2**32),
    "ends within its 1000000 entries": put(PIECES, 8, "Q", 10**6),
    "eos_token_id appears twice": lambda data: data.replace(b"bos_token_id", b"eos_token_id"),
    "attn_q.weight is twice in": lambda data: data.replace(b"blk.1.attn_q", b"blk.0.attn_q"),
    "attn_q.weight has 5 dimensions": put(MATRIX, 0, "I", 5),
    "attn_q.weight has a dimension of 0": put(MATRIX, 12, "Q", 0),
    "attn_q.weight ends at byte": put(MATRIX, 4, "2Q", 2**63, 2**63),
    "attn_q.weight has the unknown type 4": put(MATRIX, 20, "I", 4),
    "attn_q.weight has the unsupported type I32": put(MATRIX, 20, "I", 26),
    "rows of 72, which is no multiple of Q4_K's block of 256": put(MATRIX, 20, "I", 12),
    "attn_q.weight is not aligned to 32": put(MATRIX, 24, "Q", 4),
    "overlaps another": put(MATRIX, 24, "Q", 0),
    "119 rows, which do not make 6 heads": put(MATRIX, 12, "Q", 119),
    "is truncated: tensor": lambda data: data[:-100],
    "token_embd.weight is missing": lambda data: data.replace(b"token_embd", b"token_gone"),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named(model, message):
    model.write_bytes(DAMAGED[message](model.read_bytes()))
    assert message in refusal(model)


def test_limits_hold_even_where_the_file_is_large_enough(tiny, tmp_path, model, monkeypatch):
    aligned = write_gguf(tiny, tmp_path / "aligned.gguf", metadata={"general.alignment": 64})
    aligned.write_bytes(put(b"general.alignment", 4, "I", 48)(aligned.read_bytes()))
    assert "general.alignment must be a power of two, not 48" in refusal(aligned)
    monkeypatch.setattr(header, "MAX_ENTRIES", 1000)  # each array has fewer
    assert "entries in tokenizer.ggml.scores, and the limit" in refusal(model)
    monkeypatch.undo()
    model.write_bytes(put(b"general.architecture", 4, "Q", header.MAX_HEADER_BYTES)(model.read_bytes()))
    os.truncate(model, 2 * header.MAX_HEADER_BYTES)
    assert "passes the limit of 128 MiB within general.architecture" in refusal(model)


def test_splits_that_are_missing_misnamed_or_mixed(tiny, tmp_path):
    first = write_gguf(tiny, tmp_path / "m.gguf", splits=3)
    _, second, third = files = open_gguf(first).files
    assert files == sorted(tmp_path.glob("*.gguf")) and open_gguf(third).folder.path == first
    data = second.read_bytes()
    for harmed, message in [
        (third.read_bytes(), f"{second}: split.no is 2, not 1"),
        (put(b"split.count", 4, "H", 4)(data), f"{second}: split.count is 4, not 3"),
        (put(b"split.tensors.count", 4, "i", 99)(data), f"{second}: split.tensors.count is 99, not 20"),
        (put(b"GGUF", 4, "Q", 6)(data), "split.tensors.count is 20, not 19"),
        (data.replace(b"blk.1.attn_norm", b"blk.0.attn_norm"), "is in both"),
    ]:
        second.unlink()
        second.write_bytes(harmed)
        assert message in refusal(first)
    second.unlink()
    assert f"{second} is missing" in refusal(third)
    os.mkfifo(second)
    assert f"{second} is not a regular file" in refusal(first)
    assert "needs a name like NAME-00001-of-00003.gguf" in refusal(first.rename(tmp_path / "renamed.gguf"))


def test_a_merged_file_may_keep_a_split_s_name(tiny, tmp_path):
    merged = write_gguf(tiny, tmp_path / "m-00001-of-00002.gguf", metadata={"split.count": 0, "split.no": 0})
    other = write_gguf(tiny, tmp_path / "m-00002-of-00002.gguf")
    assert [open_gguf(path).files for path in (merged, other, merged)] == [[merged], [other], [merged]]


def add(name, values):
    return lambda tensors: tensors.update({name: np.array(values, np.float32)})


UNSUPPORTED = {
    "architecture 'mamba' is not supported; supported: bert, deepseek2, gemma-embedding": {
        "general.architecture": "mamba"
    },
    "a LoRA adapter": {"general.type": "adapter"},
    "a multimodal projector": {"general.architecture": "clip"},
    "llama.attention.causal is False": {"llama.attention.causal": False},
    "llama.attention.max_alibi_bias is 8.0": {"llama.attention.max_alibi_bias": 8.0},
    "llama.attention.clamp_kqv is 8.0": {"llama.attention.clamp_kqv": 8.0},
    "llama.expert_shared_feed_forward_length is 64": {"llama.expert_shared_feed_forward_length": 64},
    "llama.logit_scale is 2.0": {"llama.logit_scale": 2.0},
    "llama.rope.scaling.attn_factor is 2.0": {"llama.rope.scaling.attn_factor": 2.0},
    "prism.hadamard.version describes rotated weights": {"prism.hadamard.version": 1},
    "prism.hadamard.tied_output describes rotated weights": {"prism.hadamard.tied_output": True},
    "diffusion.shift_logits describes": {"diffusion.shift_logits": True},
    "general.quantization_version must be a whole number from 0 to 2": {"general.quantization_version": 3},
    "llama.attention.rope_pattern is [True, False]": {"llama.attention.rope_pattern": [True, False]},
    "tokenizer.ggml.not_invented_yet is 1": {"tokenizer.ggml.not_invented_yet": 1},
    "llama.not_invented_yet is 0": {"llama.not_invented_yet": 0},
    "llama.attention.value_length is 8": {"llama.attention.value_length": 8},
    "llama.attention.head_count_kv differs by layer": {"llama.attention.head_count_kv": [2, 1]},
    "llama.rope.scaling.type is 'ntk'": {"llama.rope.scaling.type": "ntk"},
    "rope_factors_short.weight is missing": {"llama.rope.scaling.type": "longrope"},
    "llama.block_count is missing": {"llama.block_count": None},
    "llama.block_count must be a whole number": {"llama.block_count": 2**31},
    "llama.rope.freq_base must be a positive number": {"llama.rope.freq_base": math.nan},
    "llama.expert_used_count must be a whole number from 1 to 2": {
        "llama.expert_count": 2,
        "llama.expert_used_count": 3,
    },
    "rope_freqs.weight has shape [3], not [10]": add("rope_freqs.weight", [1] * 3),
    "rope_freqs.weight must hold positive numbers": add("rope_freqs.weight", [0] * 10),
    "blk.0.attn_sinks.weight": add("blk.0.attn_sinks.weight", [1] * 6),
    "are both model.norm.weight": add("model.norm.weight", [1] * 72),
    "blk.0.attn_qkv.weight cannot be split": add("blk.0.attn_qkv.weight", [[1] * 72] * 3),
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_what_would_change_the_arithmetic_is_refused_by_name(tiny, tmp_path, message):
    change = {"edit" if callable(UNSUPPORTED[message]) else "metadata": UNSUPPORTED[message]}
    assert message in refusal(write_gguf(tiny, tmp_path / "m.gguf", **change))


UNUSUAL = {
    "feed_forward_length may only differ": ("gemma4", {"gemma4.feed_forward_length": [41, 41, 82, 82, 82]}),
    "head_count_kv must have 5 entries": ("gemma4", {"gemma4.attention.head_count_kv": [1, 1]}),
    "shared_kv_layers must be a whole number from 1 to 4": ("gemma4", {"gemma4.attention.shared_kv_layers": 5}),
    "must end with a global layer": ("gemma4", {"gemma4.attention.sliding_window_pattern": [True] * 5}),
    "dimension_count_swa is 10, and only 20": ("gemma4", {"gemma4.rope.dimension_count_swa": 10}),
    "rope_freqs.weight is missing": ("gemma4", lambda tensors: tensors.pop("rope_freqs.weight")),
    "must hold ones and then 1e30s": ("gemma4", add("rope_freqs.weight", [1] * 5 + [8] * 15)),
    "ssm.time_step_rank is 3 heads": ("qwen3_5", {"qwen35.ssm.time_step_rank": 3}),
    "recurrent_layers must be true or false": ("qwen3_5", {"qwen35.attention.recurrent_layers": [True]}),
    "nextn_predict_layers must be a whole number from 1 to 3": ("qwen3_5", {"qwen35.nextn_predict_layers": 4}),
    "ssm_conv1d.weight has shape [4], not [68, 4]": ("qwen3_5", add("blk.0.ssm_conv1d.weight", [1] * 4)),
    "ssm.norm_epsilon is 0.5": ("qwen3_5", {"qwen35.ssm.norm_epsilon": 0.5}),
    "ssm_beta_alpha.weight cannot be split": ("qwen3_5", add("blk.0.ssm_beta_alpha.weight", [[1] * 36] * 3)),
    "head_count_kv differs by layer": ("lfm2", {"lfm2.attention.head_count_kv": [0, 2, 1]}),
    "lfm2.attention.sliding_window is 9": ("lfm2", {"lfm2.attention.sliding_window": 9}),
    "expert_gating_func is 1, and only 2": ("lfm2_moe", {"lfm2moe.expert_gating_func": 1}),
    "is 5 heads, which do not divide": ("granitemoehybrid", {"granitehybrid.ssm.time_step_rank": 5}),
    "ssm_in.weight has shape [170, 36], but it": ("granitemoehybrid", {"granitehybrid.ssm.state_size": 11}),
    "ssm_conv1d.weight has shape [4, 1], but it": ("nemotron_h", add("blk.0.ssm_conv1d.weight", [1] * 4)),
    "rope_pattern must be true or false for each of 4": ("smollm3", {"smollm3.attention.rope_pattern": [True]}),
    "gpt-oss.expert_count is missing": ("gpt_oss", {"gpt-oss.expert_count": None}),
    "freq_base_swa is 9.0": ("gpt_oss", {"gpt-oss.rope.freq_base_swa": 9.0}),
}


@pytest.mark.parametrize("message", UNUSUAL)
def test_so_is_what_only_one_architecture_can_get_wrong(tmp_path, message):
    family, change = UNUSUAL[message]
    options = {"edit" if callable(change) else "metadata": change}
    assert message in refusal(write_gguf(write_convertible(family, tmp_path), tmp_path / "m.gguf", **options))


def test_keys_that_change_nothing_pass(tiny, tmp_path, model):
    keys = {"expert_count": 0, "expert_used_count": 0, "use_parallel_residual": True, "attention.causal": True}
    keys |= {"tensor_data_layout": "Meta AI original pth", "attention.head_count_kv": [2, 2], "vision.image_size": 8}
    keys |= {"rope.scaling.type": "none", "rope.scaling.factor": 4.0, "rope.scaling.finetuned": False}
    keys |= {"attention.max_alibi_bias": 0.0, "attention.layer_norm_epsilon": 0.1, "rope.freq_base": None}
    keys |= {"attention.rope_pattern": [True, True], "rope.scaling.yarn_truncate": False}
    metadata = {f"llama.{key}": value for key, value in keys.items()} | {"general.license": "mit", "other.key": 1}
    metadata |= {"quantize.imatrix.entries_count": 14, "general.quantization_version": 2}
    metadata |= {"tokenizer.ggml.clean_spaces": True, "tokenizer.ggml.remove_extra_whitespaces": False}
    assert config_of(write_gguf(tiny, tmp_path / "more.gguf", metadata=metadata)) == config_of(model)


SLIDING, FULL = "sliding_attention", "full_attention"
HYBRID = ["linear_attention"] * 3 + [FULL]
FIELDS = [
    ("gemma2", {"gemma2.block_count": 46}, {"query_pre_attn_scalar": 18, "layer_types": [SLIDING, FULL] * 23}),
    ("gemma2", {"gemma2.block_count": 62}, {"query_pre_attn_scalar": 20}),
    ("gemma2", {"gemma2.attention.sliding_window": None}, {"sliding_window": 4096}),
    ("gemma3", {"gemma3.block_count": 62}, {"query_pre_attn_scalar": 18}),
    ("gemma3", {"gemma3.rope.freq_base_swa": None}, {"rope_local_base_freq": 10000}),
    ("gemma3", {"gemma3.attention.sliding_window": None}, {"sliding_window": None, "layer_types": [FULL] * 6}),
    ("gemma3", {"gemma3.attention.sliding_window_pattern": 3}, {"layer_types": [SLIDING, SLIDING, FULL] * 2}),
    ("gemma3", {"gemma3.attention.sliding_window_pattern": [False, True] * 3}, {"layer_types": [FULL, SLIDING] * 3}),
    ("qwen3_5", {"qwen35.attention.recurrent_layers": None, "qwen35.block_count": 5}, {"layer_types": HYBRID}),
    ("mistral", {"llama.attention.sliding_window": 50}, {"model_type": "mistral", "sliding_window": 50}),
    ("mistral", {"llama.rope.scale_linear": 2.0}, {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
    ("smollm3", {"smollm3.attention.rope_pattern": None}, {"no_rope_layer_interval": 4}),
    ("granite", {"granite.ssm.state_size": 128, "granite.deepstack_mapping": [-1, 1]}, {"model_type": "granite"}),
    ("granite", {"granite.attention.scale": None}, {"attention_multiplier": 6**-0.5, "residual_multiplier": 0.6}),
    ("granite", {"granite.expert_shared_feed_forward_length": 41}, {"model_type": "granite"}),
]


@pytest.mark.parametrize(("family", "metadata", "fields"), FIELDS, ids=[next(iter(case[1])) for case in FIELDS])
def test_fields_that_the_tiny_checkpoints_do_not_reach(tmp_path, family, metadata, fields):
    config = config_of(write_gguf(write_convertible(family, tmp_path), tmp_path / "m.gguf", metadata=metadata))
    assert {name: config[name] for name in fields} == fields


def test_yarn_s_keys_that_have_two_meanings(tmp_path):
    def yarn(number, name, value):
        metadata = {f"gpt-oss.rope.scaling.{name}": value}
        return config_of(write_gguf(folder, tmp_path / f"{number}.gguf", metadata=metadata))["rope_scaling"]

    folder, usual = write_convertible("gpt_oss", tmp_path), 1 + 0.1 * math.log(8)
    assert yarn(0, "yarn_truncate", True)["truncate"] and not yarn(1, "yarn_truncate", None)["truncate"]
    assert yarn(2, "yarn_attn_factor", 1 / usual)["attention_factor"] == usual
    assert yarn(3, "yarn_attn_factor", 0.9)["attention_factor"] == 0.9


@pytest.fixture
def derived(tmp_path, monkeypatch):
    """The files that have been parsed, with a cache of the test's own."""
    paths, derive = [], opening._derive
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(opening, "_derive", lambda path: paths.append(path) or derive(path))
    return paths


def everything(contents):
    return vars(contents.folder), contents.tensors, contents.files


def test_what_was_found_is_reused_until_it_is_stale_or_damaged(tiny, tmp_path, derived):
    first = write_gguf(tiny, tmp_path / "m.gguf", splits=2, metadata={"tokenizer.chat_template": "é\n🦩"})
    expected = everything(contents := open_gguf(first))
    last = contents.files[1]
    assert everything(open_gguf(last)) == expected and derived == [first]
    (saved,) = tmp_path.glob("cache/weights/*.contents")
    for harm in [
        lambda: saved.write_bytes(saved.read_bytes().replace(b"hidden_size", b"hidden_gone")),
        lambda: saved.write_bytes(saved.read_bytes()[:-1]),
        lambda: saved.write_bytes(b""),
        lambda: saved.chmod(0o666),
        lambda: os.utime(last, (1, 1)),
    ]:
        harm()
        derived.clear()
        assert everything(open_gguf(first)) == everything(open_gguf(first)) == expected and derived == [first]
    assert saved.stat().st_mode & 0o777 == 0o600

    assert f"{first}, config and tokenizer" in cache(tmp_path / "cache", "list")
    cache(tmp_path / "cache", "clear", "weights")
    assert not any(saved.parent.iterdir())


def test_a_cache_that_is_busy_or_unwritable_is_done_without(tmp_path, model, derived, monkeypatch):
    expected = everything(open_gguf(model))
    (saved,) = tmp_path.glob("cache/weights/*.contents")
    saved.unlink()
    with locked(saved):
        assert everything(open_gguf(model)) == expected and not saved.exists()
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(model / "cache"))
    assert everything(open_gguf(model)) == expected


def test_paths_stay_as_they_were_given(tmp_path, model, derived):
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/link.gguf").symlink_to(model)
    (tmp_path / "alias").symlink_to(tmp_path / "snapshot")
    for path in model, tmp_path / "snapshot/link.gguf", tmp_path / "alias/link.gguf":
        assert {tensor.path for tensor in open_gguf(path).tensors.values()} == {path}


def test_a_second_start_does_not_import_the_library(model):
    logprobs(model)
    code = f"import sys, hotloop; hotloop.LLM({str(model)!r}).close(); assert 'gguf' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


HARMLESS = 6


def mutate(data, spans, rng):
    """Makes one change, within one of the spans."""
    data, place = bytearray(data), rng.randrange(*rng.choice(spans))
    kind = rng.choice(["bit", "byte", "digit", "count", "count", "cut", "gap"])
    if kind == "cut":
        return data[: rng.choice([place, rng.randrange(len(data))])]
    if kind == "gap":
        return data[:place] + data[place + rng.randint(1, 8) :]
    if kind in ("count", "digit"):  # the next place that looks like one
        looks = (
            (lambda n: data[n] and not any(data[n + 1 : n + 3])) if kind == "count" else lambda n: 48 <= data[n] < 58
        )
        place = next(filter(looks, range(place, spans[-1][1])), place)
    count = rng.choice([0, 1, 2, 3, data[place] - 1, data[place] + 1, 2 * data[place], 2**24, 2**31, 2**63, -1])
    new = {
        "bit": bytes([data[place] ^ 1 << rng.randrange(8)]),
        "byte": rng.randbytes(1),
        "digit": rng.choice("0123456789-").encode(),
        "count": (count % 2**64).to_bytes(8, "little")[: 8 if count == 2**63 else 4],
    }[kind]
    data[place : place + len(new)] = new
    return data


@contextmanager
def deadline(seconds):
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def rewrite_header(data, rng):
    """Writes a safetensors header in another way that means the same, so that the file must still load."""
    end = 8 + int.from_bytes(data[:8], "little")
    entries = list(json.loads(data[8:end]).items())
    rng.shuffle(entries)
    entries = {name: entry for name, entry in entries if name != "__metadata__"}
    entries |= rng.choice([{}, {"__metadata__": {}}, {"__metadata__": {"note": "é🦩"}}])
    text = json.dumps(entries, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5).encode()
    text += b" " * rng.randrange(8)  # which also moves the tensors off their alignment
    return len(text).to_bytes(8, "little") + text + data[end:]


def mutants(family, kind, folder, count):
    """Yields models with a changed header. Each GGUF file is new, since times are too coarse to tell them apart."""
    rng, path = random.Random(f"{family} {count}"), write_convertible(family, folder) / "model.safetensors"
    if kind == "gguf":
        data = (path := write_gguf(folder, folder / "m.gguf")).read_bytes()
        tokens, tensors = data.index(PIECES), data.index(b"add_bos_token")
        spans = [(0, tokens), (tokens, tensors), (tensors, header.read_header(path).tensors[0].offset)]
    else:
        data = path.read_bytes()
        spans = [(0, 8), *[(8, 8 + int.from_bytes(data[:8], "little"))] * 9]
    for number in range(count):
        path.unlink()
        path = folder / f"{number}.gguf" if kind == "gguf" else path
        path.write_bytes(mutate(data, spans, rng))
        yield str(path if kind == "gguf" else folder)
    for _ in range(HARMLESS if kind == "safetensors" else 0):  # chance alone makes almost none that are harmless
        path.unlink()
        path.write_bytes(rewrite_header(data, rng))
        yield str(folder)


def outcomes(models, use):
    counts = Counter()
    for model in models:
        try:
            with deadline(60):
                use(model)
            counts["used"] += 1
        except HotloopError as error:
            assert len(str(error).splitlines()) == 1, model
            counts["refused"] += 1
    return counts


def check(model):
    tokenizer = Tokenizer(compiled(model).checkpoint.folder)
    tokenizer.decode(tokenizer.encode("Hello, 🦩"))


def generate(model):
    with LLM(model, quantization="none") as llm:
        llm.generate(["Hello, 🦩", {"prompt_token_ids": TOKENS[:70]}], SamplingParams(max_tokens=3))


LATER = [
    pytest.param(name, marks=pytest.mark.long) for name in ("qwen3_5_moe", "gemma4", "gemma4-moe", "gpt_oss", MXFP4)
]


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
@pytest.mark.parametrize("family", ["gemma3", "gpt2", "granitemoe", "phi3-long", *LATER])
def test_a_mutated_file_is_read_or_refused_in_one_line(tmp_path, derived, family, kind):
    counts = outcomes(mutants(family, kind, tmp_path, 120 if kind == "gguf" else 60), check)
    assert counts["refused"] > 30 and counts["used"] >= (HARMLESS if kind == "safetensors" else 1)


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_mutated_file_runs_or_is_refused_in_one_line(tmp_path, kind):
    counts = outcomes(mutants("granitemoe", kind, tmp_path, 60 if kind == "gguf" else 20), generate)
    assert counts["refused"] and counts["used"] >= HARMLESS

"""Whole models from quantised GGUF files."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from hotloop import LLM, SamplingParams

from support.accuracy import error, logprobs, refusal
from support.checkpoints import TOKENS, write_checkpoint
from support.ggufs import write_gguf
from support.same_bits import alone, requests, uncached
from support.serving import CHAT, CHATML, Server, user

MIXED = {"attn_v": "Q8_0", "attn_k": "Q5_1", "ffn_up": "Q5_0", "ffn_down": "Q4_1", "attn_output": "F16"}


def mixed(name):
    return next((kind for part, kind in MIXED.items() if part in name), "Q4_0")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its widths are whole blocks of any type."""
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 24}
    folder = write_checkpoint(tmp_path_factory.mktemp("source"), attention_bias=True, **shape)
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder


@pytest.fixture(scope="module")
def mixed_file(source):
    return write_gguf(source, source / "mixed.gguf", mixed)


def decoded_copy(source, file, path, types="F32"):
    """With the values of the file's tensors."""
    values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(file).tensors}
    return write_gguf(source, path, types, edit=lambda tensors: tensors.update(values))


@pytest.mark.long
def test_each_tensor_runs_in_its_own_type(source, mixed_file, tmp_path):
    expected = logprobs(decoded_copy(source, mixed_file, tmp_path / "decoded.gguf"))
    # What is left is the activations' 8 bits, which q8 has too.
    assert error(logprobs(mixed_file, quantization=None), expected) <= error(
        logprobs(source, quantization="q8"), logprobs(source)
    )
    with LLM(mixed_file) as llm:
        formats = {str(matrix.format) for matrix in llm._engine.model.compiled.matrices.values()}
    assert formats == {"q4", "q4_1", "q5", "q5_1", "q8", "f16"}


def test_the_same_bits_in_any_batch(mixed_file):
    work = requests(TOKENS, [200, 31, 1, 7])
    with uncached(mixed_file) as llm, uncached(mixed_file, threads=3, max_num_batched_tokens=9, fusion=False) as other:
        assert other.generate(*work) == alone(llm, *work)


def test_another_type_is_converted_to_q8_with_a_notice(source, tmp_path, caplog):
    caplog.set_level("INFO")
    file = write_gguf(source, tmp_path / "ternary.gguf", lambda name: "TQ2_0" if "ffn_gate" in name else "Q8_0")
    expected = logprobs(decoded_copy(source, file, tmp_path / "decoded.gguf", "Q8_0"))
    assert "run as q8" not in caplog.text
    assert error(logprobs(file, quantization=None), expected) == 0  # both round three values alike
    assert "has TQ2_0 tensors, which run as q8" in caplog.text


def test_a_quantised_file_keeps_its_types_and_a_float_one_takes_the_option(source, mixed_file, tmp_path, caplog):
    caplog.set_level("INFO")
    np.testing.assert_array_equal(logprobs(mixed_file, quantization="q4"), logprobs(mixed_file, quantization=None))
    assert "runs as it is stored rather than as q4" in caplog.text
    floats = write_gguf(source, tmp_path / "floats.gguf", "BF16")
    for asked, like in (None, "none"), ("q8", "q8"):
        assert error(logprobs(floats, quantization=asked), logprobs(source, quantization=like)) == 0


def test_the_server_and_a_draft_model(source, mixed_file):
    with LLM(mixed_file, speculative="none") as llm:
        expected = llm.chat(user("hello"), SamplingParams(temperature=0, max_tokens=12))[0].outputs[0].text
    with Server(mixed_file, "--served-model-name", "*", "--speculative", source) as server:
        reply = server.ask(CHAT, messages=user("hello"), temperature=0, max_tokens=12)
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}}
        guided = server.ask(CHAT, messages=user("hello"), response_format=schema)
    assert reply["choices"][0]["message"]["content"] == expected != ""
    assert json.loads(guided["choices"][0]["message"]["content"]) in ("yes", "no")


def test_a_missing_tensor_has_its_gguf_name(source, tmp_path):
    for name in "output_norm.weight", "blk.1.ffn_up.weight":
        file = write_gguf(source, tmp_path / f"{name}.gguf", edit=lambda tensors, name=name: tensors.pop(name))
        assert f"lacks tensor {name}, which its header" in refusal(file)


@pytest.mark.long
def test_the_real_model_as_q4_0(real_folder, reference, tmp_path):
    file = write_gguf(real_folder, tmp_path / "real.gguf", lambda name: "Q8_0" if "embd" in name else "Q4_0")
    assert error(logprobs(file, reference["tokens"], None), reference["Q4_0"]) <= 0.08


@pytest.mark.long
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M", "Q8_0"])
def test_llama_cpps_files_match_transformers_on_the_same_file(reference, kind):
    if not (folder := os.environ.get("GGUF_FOLDER")) or not (python := os.environ.get("LLAMA_CPP_PYTHON")):
        pytest.skip("GGUF_FOLDER must hold SmolLM2-135M-Instruct's files, and LLAMA_CPP_PYTHON have transformers")
    file = Path(folder) / f"SmolLM2-135M-Instruct-{kind}.gguf"
    script = Path(__file__).parents[1] / "reference/make.py"
    expected = json.loads(subprocess.run([python, script, file], stdout=subprocess.PIPE, check=True).stdout)
    found = error(logprobs(file, reference["tokens"], None), expected)
    print(f"{kind}: {found:.4f}")
    assert found <= 0.08

"""Command lines and scripts of vLLM and llama.cpp run for real, and the tables cover those tools' sources."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hotloop.compat.arguments import engine_options
from hotloop.compat.tables import LLAMA_SERVER, VLLM

from support.checkpoints import REAL
from support.peer_flags import llama_server_flags, vllm_flags, vllm_keywords
from support.pooling import CLASSIFIER, EMBEDDER, RERANKER
from support.serving import CHAT, Server, user

pytestmark = pytest.mark.long


def folder_in(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


def disagreements(theirs, table):
    ours = {name: (flag, is_on) for flag in table for name, is_on in flag.spellings().items()}
    for flag in theirs:
        for name in *flag.names, *flag.negations:
            if name not in ours:
                yield f"{name} is missing"
                continue
            found, is_on = ours[name]
            # llama-server's flags may also go without a value, as some did in its earlier releases.
            arity = "X" if table is LLAMA_SERVER and found.arity == "[X]" else found.arity
            if (arity, is_on) != (flag.arity, name in flag.names):
                yield f"{name} is {arity, is_on}, not {flag.arity, name in flag.names}"
            if found != ours[flag.names[0]][0]:
                yield f"{name} is not a spelling of {flag.names[0]}"


def test_the_table_has_every_flag_of_vllm():
    theirs = list(vllm_flags(folder_in("VLLM")))
    assert len(theirs) > 300
    assert list(disagreements(theirs, VLLM)) == []


def test_every_keyword_of_vllm_is_known():
    keywords = vllm_keywords(folder_in("VLLM")) - {"model"}
    assert len(keywords) > 250
    assert engine_options(**dict.fromkeys(keywords)) == engine_options()


def test_the_table_has_every_flag_and_variable_of_llama_server():
    # The command itself answers --help and --version.
    theirs = [flag for flag in llama_server_flags(folder_in("LLAMA_CPP")) if flag.names[0] not in ("-h", "--version")]
    assert len(theirs) > 250
    assert list(disagreements(theirs, LLAMA_SERVER)) == []
    variables = {name: flag.variable for flag in LLAMA_SERVER for name in flag.names}
    # llama-server itself now refuses the two variables that are left out.
    expected = {flag.names[0]: flag.variable for flag in theirs if flag.names[0] not in ("--draft", "--draft-min")}
    assert {name: variables[name] for name in expected} == expected


def ask(server, key, **fields):
    body = {"messages": user("What is the capital of France?"), **fields}
    return server.send(CHAT, body, headers={"Authorization": f"Bearer {key}"})


def test_a_command_line_of_vllm_serves(tmp_path):
    (config := tmp_path / "config.yaml").write_text("max_model_len: 512\nenforce-eager: true\napi-key: 0123\n")
    flags = f"""--config {config} --max-model-len 1K -tp 1 -pp 1 --dtype auto --trust-remote-code --swap-space 0
        --served_model_name smol --gpu-memory-utilization 0.5 --override-generation-config.max_new_tokens 12
        --override-generation-config.temperature=0 --enable-auto-tool-choice --tool-call-parser hermes"""
    with Server(f"--model={REAL}", *flags.split()) as server:
        assert ask(server, "83").status == 401
        answer = ask(server, "0123", model="smol").json
        assert "Paris" in answer["choices"][0]["message"]["content"] and answer["usage"]["completion_tokens"] <= 12
        assert ask(server, "0123", max_tokens=40, ignore_eos=True).json["usage"]["completion_tokens"] == 12
        assert server.send("/v1/models", headers={"x-api-key": "0123"}).json["data"][0]["max_model_len"] == 1024
        [notice] = re.findall(r"ignoring .*", server.log)
        assert "--enforce-eager" in notice and "--trust-remote-code" in notice


def test_a_command_line_of_llama_server_serves(tmp_path):
    # Like a blob in Ollama's store, the file has no suffix.
    (model := tmp_path / "sha256-0a1b").symlink_to(folder_in("GGUF_FOLDER") / "SmolLM2-135M-Instruct-Q8_0.gguf")
    (keys := tmp_path / "keys").write_text("# the team\nfirst\nsecond\n")
    flags = "-c 2048 -ngl 99 -fa on -t -1 -ctk q8_0 -ctv q8_0 --jinja --temp 0 -n 3 -a smol --no-mmap -cram 0"
    variables = {"LLAMA_ARG_API_KEY_FILE": str(keys), "LLAMA_ARG_CTX_SIZE": "512"}
    with Server(f"-m={model}", *flags.split(), env=os.environ | variables) as server:
        assert ask(server, "# the team").status == 401
        assert ask(server, "first", model="smol").json["usage"]["completion_tokens"] == 3
        assert "Paris" in ask(server, "second", max_tokens=12, model="gpt-4o").json["choices"][0]["message"]["content"]
        assert server.send("/v1/models", headers={"x-api-key": "first"}).json["data"][0]["max_model_len"] == 2048
        assert re.findall(r"ignoring .*", server.log) == ["ignoring -fa, --no-mmap, which have no effect here"]


@pytest.mark.parametrize("example", ["generate", "chat"])
def test_an_example_of_vllm_runs_with_its_imports_changed(example, tmp_path):
    code = (folder_in("VLLM") / f"examples/basic/offline_inference/{example}.py").read_text()
    (script := tmp_path / "example.py").write_text(re.sub(r"from vllm[\w.]* import", "from hotloop import", code))
    flags = "--model", REAL, "--max_tokens=8", "--temperature=0", "--max-model-len", "1k", "--enforce-eager"
    done = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Generated text: ['\"].+", done.stdout) and "ignoring enforce_eager" in done.stderr


@pytest.mark.parametrize(
    ("example", "model", "printed"),
    [
        ("embed", EMBEDDER, "...] (size=384)"),
        ("score", RERANKER, "Brasilia.'] \nScore: -"),
        ("classify", CLASSIFIER, "(size=2)"),
    ],
)
def test_a_pooling_example_of_vllm_runs_with_its_imports_changed(example, model, printed, tmp_path):
    code = (folder_in("VLLM") / f"examples/basic/offline_inference/{example}.py").read_text()
    (script := tmp_path / "example.py").write_text(code.replace("from vllm", "from hotloop"))
    done = subprocess.run([sys.executable, script, "--model", model], capture_output=True, text=True)
    assert done.returncode == 0 and printed in done.stdout, done.stdout + done.stderr

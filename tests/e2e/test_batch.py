import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from hotloop import LLM, HotloopError, InputError, SamplingParams
from hotloop.batch import lines as batch_lines
from hotloop.batch import values as batch_values
from hotloop.cli.batch import run_batch
from hotloop.config import EngineOptions
from hotloop.engine.engine import Engine
from hotloop.weights.cache import fingerprint

from support.checkpoints import REAL
from support.serving import CHATML, COMPLETIONS, Server
from support.startup import fingerprint_of, sampled_fingerprint_of

RELEASED = (
    Path(__file__).parents[1] / "released"
)  # what hotloop 0.1.0 read and wrote, with `tiny` and --max-model-len 50
CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Is Köln\u2028a city?"}]


def line(custom_id, url="/v1/completions", **body):
    body = {"model": "any", "temperature": 0} | ({"prompt": "abc"} if url != CHAT else {"messages": QUESTION}) | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def read(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def answers(results):
    return [(result["custom_id"], result["error"] or result["response"]["body"]["choices"]) for result in results]


@pytest.fixture
def batch(tmp_path, tiny):
    def run(lines, model=tiny, output="out.jsonl", **options):
        (tmp_path / "in.jsonl").write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        status = run_batch(tmp_path / "in.jsonl", tmp_path / output, str(model), EngineOptions(**options))
        results = read(tmp_path / output)
        assert status == (3 if results and all(result["error"] for result in results) else 0)
        return results

    return run


def command(tmp_path, model):
    return [sys.executable, "-m", "hotloop", "batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--model", model]


def test_chat_answers_equal_the_python_apis_and_parse_with_the_sdk(batch, llm):
    rules = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}]
    sampling = {"temperature": 1, "seed": 4, "n": 2, "stop": ["."], "frequency_penalty": 0.5}
    extras = {"max_completion_tokens": 9, "logit_bias": {"30": -5}, "logprobs": True, "top_logprobs": 2}
    ignored = {"user": "u", "tools": None, "stream": False, "response_format": {"type": "text"}}
    (result,) = batch([line("a", CHAT, messages=rules + QUESTION, **sampling, **extras, **ignored)], REAL)
    params = SamplingParams(max_tokens=9, logit_bias={30: -5}, logprobs=2, **sampling)
    (expected,) = llm.chat([{"role": "system", "content": "Be brief."}, *QUESTION], params)

    assert (result["custom_id"], result["error"], result["response"]["status_code"]) == ("a", None, 200)
    body = ChatCompletion.model_validate(result["response"]["body"])
    assert body.model == REAL and body.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert body.usage.completion_tokens == sum(len(output.token_ids) for output in expected.outputs)
    for choice, output in zip(body.choices, expected.outputs, strict=True):
        assert (choice.index, choice.message.content) == (output.index, output.text)
        assert choice.finish_reason == output.finish_reason
        assert sum(entry.logprob for entry in choice.logprobs.content) == output.cumulative_logprob
        assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)


def test_completions_with_several_prompts_echo_and_logprobs(batch, tiny):
    several, scored = batch(
        [line("a", prompt=[[5, 6], [7]], n=2, logprobs=1), line(7, echo=True, logprobs=0, max_tokens=0)]
    )
    with LLM(tiny) as llm:
        params = SamplingParams(temperature=0, max_tokens=16, prompt_logprobs=0)
        *expected, echoed = llm.generate([{"prompt_token_ids": [5, 6]}, {"prompt_token_ids": [7]}, "abc"], params)
    choices = Completion.model_validate(several["response"]["body"]).choices
    assert [(c.index, c.text) for c in choices] == [(n, expected[n // 2].outputs[0].text) for n in range(4)]

    (choice,) = scored["response"]["body"]["choices"]
    logprobs = [
        entry and entry[token].logprob
        for entry, token in zip(echoed.prompt_logprobs, echoed.prompt_token_ids, strict=True)
    ]
    assert (scored["custom_id"], choice["text"], choice["logprobs"]["token_logprobs"]) == (7, "abc", logprobs)
    assert scored["response"]["body"]["usage"]["completion_tokens"] == 0


def test_structured_output_and_the_other_protocols(batch, chatty):
    picked, response = batch(
        [
            line("a", CHAT, guided_choice=["yes"], max_tokens=9.0),
            line("b", "/v1/responses", prompt=None, input="a", max_output_tokens=2),
        ],
        chatty,
    )
    assert picked["response"]["body"]["choices"][0]["message"]["content"] == "yes"
    assert response["response"]["body"]["usage"]["output_tokens"] == 2


BAD_LINES = [
    ("nonsense", "not one whole JSON object"),
    (line("cut")[:-9], "not one whole JSON object"),
    ("[1]", "must hold a JSON object"),
    ("[" * 5000, "nested deeper"),
    ('{"a":' * 70 + "1" + "}" * 70, "nested deeper"),
    ("9" * 5000, "cannot be read"),
    (line("long", prompt="a" * 20_000), "over the limit"),
    (line(None), "custom_id must be"),
    (line(["a"]), "custom_id must be"),
    (line("first"), "used twice"),
    (line("method").replace("POST", "GET"), "method must be POST"),
    (line("url", "/v1/moderations"), "url must be"),
    ('{"custom_id": "body", "url": "/v1/completions"}', "body must be"),
    (line("no prompt", prompt=None), "prompt: it is required"),
    (line("empty", prompt=[[]]), "prompt is empty"),
    (line("token", prompt=[5, -1]), "holds -1"),
    (line("surrogate", prompt="?").replace("?", "\\ud800"), "not valid Unicode"),
    (line("overflow", prompt=[5] * 2000), "maximum context length is 1024 tokens"),
    (line("temperature", temperature=float("nan")), "temperature must be"),
    (line("bias", logit_bias={"x": 1}), "logit_bias: expected `int`"),
    (line("priority", priority="high"), "priority: expected `int`"),
    (line("stream", stream=True), "stream of True is not supported"),
    (line("schema", CHAT, response_format={"type": "xml"}), "response_format"),
    (line("template", CHAT), "no chat template"),
    (line("banned", logit_bias=dict.fromkeys(range(347), float("-inf"))), "no token to choose"),
]


def test_each_bad_line_fails_alone(batch, monkeypatch):
    monkeypatch.setattr(batch_lines, "MAX_LINE_BYTES", 10_000)
    lines = [line("first"), *(text for text, _ in BAD_LINES), line("latin-1", prompt="é"), line("last")]
    first, *failed, last = batch("\n".join(lines).encode().replace("é".encode(), b"\xe9"))
    assert first["response"]["body"]["choices"] == last["response"]["body"]["choices"]
    messages = [message for _, message in BAD_LINES] + ["not valid UTF-8"]
    for number, (result, message) in enumerate(zip(failed, messages, strict=True), 2):
        assert result["error"]["message"].startswith(f"line {number}: ") and message in result["error"]["message"]
        assert result["response"]["status_code"] == 400
    assert [r["custom_id"] for r in failed if r["error"]["code"] == "context_length_exceeded"] == ["overflow"]
    assert failed[-1]["custom_id"] == "latin-1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_files_as_they_are_saved(batch, encoding):
    lines = [line("Köln 🦩"), line("a\u2028b\x85c", prompt="x")]
    expected = batch(lines, output="plain.jsonl")
    assert [(r["custom_id"], r["error"]) for r in expected] == [("Köln 🦩", None), ("a\u2028b\x85c", None)]
    for number, ending in enumerate(["\r\n", "\r", "\n \t\n\n", "\n\ufeff"]):
        data = ("\n" + ending.join([*lines, ""])).encode(encoding)
        assert answers(batch(data, output=f"{number}.jsonl")) == answers(expected)
        assert (
            batch(data, output="plain.jsonl", device="cuda") == expected
        )  # nothing is left to do, so no engine starts


def test_a_killed_run_resumes_with_nothing_lost_or_doubled(batch, tiny, tmp_path):
    lines = [line(f"r{n}", prompt=[5, n + 3], max_tokens=1 + n * 37 % 200, ignore_eos=True) for n in range(150)]
    lines[3:3] = ["bad", "bad"]
    expected, output, kept = batch(lines, output="whole.jsonl"), tmp_path / "out.jsonl", []
    for count in 10, 50:
        with subprocess.Popen([*command(tmp_path, tiny), "--max-num-seqs=2"]) as process:
            while not output.exists() or output.read_bytes().count(b"\n") < count:
                assert process.poll() is None
                time.sleep(0.002)
            with pytest.raises(InputError, match="another run is writing"):
                batch(lines)
            process.kill()
        kept = output.read_bytes().splitlines(keepends=True)[:-1]
        output.write_bytes(output.read_bytes()[:-20])  # as if the kill had come in the midst of a write
    assert len(kept) < 151 and answers(batch(lines)) == answers(expected)
    assert set(kept) < set(output.read_bytes().splitlines(keepends=True))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl", "whole.jsonl"]


def test_a_full_disk_stops_the_run_and_loses_nothing(batch, tiny, tmp_path):
    lines = [line(f"r{n}", prompt=[5, n + 3]) for n in range(20)]
    expected = batch(lines, output="whole.jsonl")
    done = subprocess.run(
        [*command(tmp_path, tiny), "--kv-swap-gb=0"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "error: cannot write to" in done.stderr and "Traceback" not in done.stderr
    assert answers(batch(lines)) == answers(expected)


def test_mended_and_added_lines_are_answered_and_their_errors_dropped(batch):
    before = batch([line("a"), line("b", n=0), line("c", prompt=[5] * 60)], max_model_len=50)
    after = batch([line("new"), line("a"), line("b"), line("c", prompt=[5] * 60)])
    assert [bool(result["error"]) for result in before] == [False, True, True]
    assert [(result["custom_id"], result["error"]) for result in after] == [(name, None) for name in ("new", *"abc")]
    assert after[1] == before[0]
    for limit in 16, 40:
        (failed,) = batch([line("c", prompt=[5] * 60)], output="again.jsonl", max_model_len=limit)
        assert f"is {limit} tokens" in failed["error"]["message"]


def test_a_model_is_known_by_its_content(batch, tiny, tmp_path):
    (first,) = batch([line("a")])
    assert batch([line("a"), line("b")], shutil.copytree(tiny, tmp_path / "moved"))[0] == first
    # Stored results could not be resumed if this changed.
    assert first["response"]["body"]["system_fingerprint"] == "fp_4a72e79427f18d98_q8"


def edit_one_weight(folder):
    """One that lies between the samples of 0.1.0's fingerprint. The file keeps its size and modification time."""
    before = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(before.st_size * 40 // 64 - 2)
        file.write(bytes([os.pread(file.fileno(), 1, file.tell())[0] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def add_to(name, **fields):
    def change(folder):
        path = folder / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))

    return change


CHANGES = {
    "weight": edit_one_weight,
    "template": lambda folder: (folder / "chat_template.jinja").write_text(CHATML),
    "template in the tokenizer's config": add_to("tokenizer_config.json", chat_template=CHATML),
    "tokenizer": add_to("tokenizer.json", normalizer=None),
    "special tokens": add_to("special_tokens_map.json", eos_token="<s>"),
    "config": add_to("config.json", rms_norm_eps=1e-3),
    "generation config": add_to("generation_config.json", top_k=2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_of_the_model_is_refused(batch, tiny, tmp_path, change):
    batch([line("a")], model := shutil.copytree(tiny, tmp_path / "model"))
    before = (tmp_path / "out.jsonl").read_bytes()
    CHANGES[change](model)
    with pytest.raises(InputError, match="its answers are from"):
        batch([line("a"), line("b")], model)
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_the_weights_are_hashed_once_while_they_are_packed(tiny, tmp_path, cache_folder, monkeypatch):
    def hashed_by_a_new_process():
        fingerprint._files_digest.cache_clear()
        hashed.clear()
        assert fingerprint_of(model) == expected
        return model / "model.safetensors" in hashed

    expected, model = fingerprint_of(tiny), shutil.copytree(tiny, tmp_path / "model")
    hashed, digest, known = [], fingerprint._file_digest, set(cache_folder.glob("weights/*.digest"))
    monkeypatch.setattr(fingerprint, "_file_digest", lambda path: hashed.append(path) or digest(path))
    LLM(model).close()
    assert not hashed_by_a_new_process()
    (saved,) = set(cache_folder.glob("weights/*.digest")) - known
    saved.write_bytes(saved.read_bytes()[:-16] + bytes(16))
    assert hashed_by_a_new_process() and not hashed_by_a_new_process()


@pytest.mark.long
def test_a_servers_own_template_is_part_of_its_fingerprint(tiny, tmp_path):
    seen = [fingerprint_of(tiny)]
    for template in CHATML, CHATML + ".":
        (tmp_path / "template").write_text(template)
        with Server(tiny, "--chat-template", tmp_path / "template") as server:
            seen.append(server.send(COMPLETIONS, {"prompt": "a", "max_tokens": 1}).json["system_fingerprint"])
    assert len(set(seen)) == 3


@pytest.mark.parametrize("answered_now", [0, 1])
def test_results_of_the_first_release_resume_and_then_keep_to_their_model(batch, tiny, tmp_path, answered_now):
    lines, model = (RELEASED / "batch-input.jsonl").read_text().splitlines(), shutil.copytree(tiny, tmp_path / "model")
    output = shutil.copy(RELEASED / "batch-results-0.1.0.jsonl", tmp_path / "out.jsonl")
    theirs = output.read_bytes().splitlines(keepends=True)[:2]
    with pytest.raises(InputError, match="its answers are from"):
        batch(lines, model, quantization="none")

    for _ in range(2):
        results = batch(lines[: 2 + answered_now], model)
        assert [result["error"] for result in results] == [None] * (2 + answered_now)
        assert (resumed := output.read_bytes()).splitlines(keepends=True)[:2] == theirs
    assert (tmp_path / ".out.jsonl.model").exists() != answered_now

    sampled = sampled_fingerprint_of(model)
    CHANGES["template"](model)
    assert sampled_fingerprint_of(model) == sampled
    with pytest.raises(InputError, match="its answers are from"):
        batch([*lines, line("new")], model)
    assert output.read_bytes() == resumed
    output.unlink()
    assert len(batch(lines, model)) == 3 and not (tmp_path / ".out.jsonl.model").exists()


def test_a_batch_whose_lines_all_fail_has_status_3(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text(line("a", n=0))
    assert subprocess.run(command(tmp_path, tiny)).returncode == 3


AWKWARD = [line("a", prompt='], {"[ \\"\\'), line("Köln 🦩", prompt=[[5, 6], [7]])]


@pytest.mark.parametrize("chunk", [3, 4, 1000])
def test_an_array_or_pretty_printed_objects_run_as_their_lines_would(batch, monkeypatch, chunk):
    monkeypatch.setattr(batch_values, "_CHUNK_CHARS", chunk)
    expected, requests = batch(AWKWARD), [json.loads(text) for text in AWKWARD]
    assert not any(result["error"] for result in expected)
    for data in [
        json.dumps(requests).encode(),
        json.dumps(requests, indent=2).encode(),
        json.dumps(requests, indent="\t", ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
        ("\n[\n" + "".join(f"{text},\n" for text in AWKWARD) + "]\n").encode("utf-8-sig"),
        "".join(json.dumps([request], indent=1) for request in requests).encode(),
        "\n".join(json.dumps(request, indent=2) for request in requests).encode(),
        f"```json\n# [a, b\n{json.dumps(requests, indent=2)}\n```\n".encode(),
        "".join(f"{text},\n# {text}\n" for text in AWKWARD).encode(),
    ]:
        assert batch(data) == expected  # which resumes, so each request has the id of its line
    assert answers(batch(data, output="anew.jsonl")) == answers(expected)
    assert batch(b" [ ]\n", output="empty.jsonl") == []


def test_each_bad_element_of_an_array_fails_alone(batch, monkeypatch):
    monkeypatch.setattr(batch_lines, "MAX_LINE_BYTES", 10_000)
    bad = ["7", '"a, b"', "[1]", '{"a":\n oops}', line("long", prompt="a" * 20_000), line("first")]
    first, *failed, last, cut = batch(["[", *(f"{text}," for text in [line("first"), *bad, line("last")])])
    assert first["error"] is last["error"] is None
    messages = ["3: it must hold", "4: it must hold", "5: it must hold", "6: it is not one", "8: it is over", "9: cus"]
    for result, message in zip([*failed, cut], [*messages, "1: the array that opens here is never"], strict=True):
        assert result["error"]["message"].startswith(f"line {message}")
    assert "at line 7" in failed[3]["error"]["message"]


def test_an_input_that_changes_meanwhile_is_answered_as_it_was(batch, tmp_path, monkeypatch):
    def start(*arguments):
        (tmp_path / "in.jsonl").write_text(line("other"))
        return Engine(*arguments)

    monkeypatch.setattr("hotloop.cli.batch.Engine", start)
    assert [result["custom_id"] for result in batch([line("a"), line("b")])] == ["a", "b"]


def test_a_model_that_changes_while_it_loads_is_refused(batch, tiny, tmp_path, monkeypatch):
    model = shutil.copytree(tiny, tmp_path / "model")
    monkeypatch.setattr("hotloop.cli.batch.Engine", lambda *arguments: edit_one_weight(model) or Engine(*arguments))
    with pytest.raises(HotloopError, match="changed while"):
        batch([line("a")], model)


def test_an_output_that_holds_something_else_is_left_untouched(batch, tmp_path):
    batch([line("a"), line("b")])
    (tmp_path / "notes.txt").write_text("my notes")
    (tmp_path / "image").write_bytes(bytes(5000) + b"my data")
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.name != "in.jsonl"}
    for message, lines, options in [
        ("does not hold .custom_id 'b'", [line("a"), line("b", prompt="x")], {}),
        ("its answers are from", [line("a"), line("b")], {"model": REAL}),
        ("its answers are from", [line("a"), line("b")], {"quantization": "q4"}),
        ("line 1 is not from hotloop batch", [line("a")], {"output": "image"}),
        ("line 1 is not from hotloop batch", [line("a")], {"output": "notes.txt"}),
        ("is the input too", [line("a")], {"output": "in.jsonl"}),
        ("cannot write to", [line("a")], {"output": "absent/out.jsonl"}),
    ]:
        with pytest.raises(InputError, match=message):
            batch(lines, **options)
    assert all(path.read_bytes() == data for path, data in before.items())


def test_an_empty_file_and_pipes(batch, tiny, tmp_path):
    assert batch([]) == []
    piped = subprocess.run(
        [sys.executable, "-m", "hotloop", "batch", "-", "-", "--model", tiny],
        input=line("a").encode(),
        capture_output=True,
    )
    assert answers([json.loads(piped.stdout)]) == answers(batch([line("a")]))
    assert b"1 answered and 0 failed" in piped.stderr
    with (tmp_path / "log").open("w") as log:
        subprocess.run(piped.args, input=line("a").encode(), stdout=log, stderr=log)
    (result,) = (json.loads(text) for text in (tmp_path / "log").open() if not text.startswith("hotloop: "))
    assert answers([result]) == answers([json.loads(piped.stdout)])

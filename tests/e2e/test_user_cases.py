"""Faults that users of other engines met, over HTTP."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hotloop import LLM, SamplingParams

from support.checkpoints import REAL, TOKENS, VARIANTS, write_checkpoint
from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, eventually, user
from support.suites import quick

DAYS = "Monday, Tuesday, Wednesday,"


def texts(server, **body):
    """By choice. Streamed and plain must agree, in logprobs and reasons too."""
    plain, streamed = server.ask(COMPLETIONS, **body)["choices"], {}
    for event in server.ask(COMPLETIONS, stream=True, **body):
        streamed.setdefault(event["choices"][0]["index"], []).extend(event["choices"])
    for choice in plain:
        chunks = streamed.pop(choice["index"])
        assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
        assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [choice["finish_reason"]]
        for name, values in (choice["logprobs"] or {}).items():
            assert [value for chunk in chunks for value in chunk["logprobs"][name]] == values
    assert not streamed
    return [choice["text"] for choice in plain]


def test_a_character_is_never_sent_in_halves(server):
    (text,) = texts(server, prompt="🦩 🦩 🦩 🦩 🦩", max_tokens=12, logprobs=1)
    assert "🦩" in text and "\ufffd" not in text[:-1]
    for limit in range(1, 5):
        assert text.startswith(texts(server, prompt="🦩 🦩 🦩 🦩 🦩", max_tokens=limit)[0].rstrip("\ufffd"))


def test_stop_strings(server):
    assert texts(server, prompt=DAYS, stop="day, Fri", logprobs=0) == [" Thurs"]
    assert texts(server, prompt=DAYS, stop=["Thursday night"], max_tokens=1) == [" Thursday"]


def test_random_bytes_agree_wherever_they_are_cut(tiny_server):
    for seed in range(12):
        options = {"temperature": 3, "seed": seed, "n": 3, "max_tokens": 5 + 9 * seed, "echo": seed % 2 == 1}
        assert len(texts(tiny_server, prompt=["é", "ab"], stop=["ab", "\ufffda"], logprobs=2, **options)) == 6


def test_content_parts_and_the_developer_role(server):
    def said(role, content):
        messages = [{"role": role, "content": "Be brief."}, *user(content)]
        return server.ask(CHAT, messages=messages, max_completion_tokens=8, user=None, unknown=1)["choices"]

    assert said("developer", [{"type": "text", "text": "Hi"}]) == said("system", "Hi")


def test_half_an_emoji_is_replaced(tiny_server):
    echoed = tiny_server.ask(COMPLETIONS, prompt="\ud83e 🦩\udda9 \\ud83e\\\ud83e", echo=True, max_tokens=0)
    assert echoed["choices"][0]["text"] == "\ufffd 🦩\ufffd \\ud83e\\\ufffd"


def test_tiny_temperatures_are_greedy(server):
    greedy = server.ask(COMPLETIONS, prompt=DAYS, max_tokens=6)["choices"]
    for settings in {"temperature": 1e-7}, {"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-9}:
        assert server.ask(COMPLETIONS, prompt=DAYS, max_tokens=6, **settings)["choices"] == greedy


def test_bad_tokens_and_empty_prompts_fail_alone(server):
    good = {"prompt": DAYS, "max_tokens": 30, "temperature": 0, "stream": True}
    bad = [{"prompt": prompt} for prompt in ("", [], [[]], [""])]
    for token in 49152, -1:
        bad += [{"logit_bias": {token: 1}}, {"prompt": [5, token]}, {"stop_token_ids": [token]}]
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(server.send, COMPLETIONS, good)
        for change in bad:
            reply = server.send(COMPLETIONS, good | change)
            assert (reply.status, reply.json["error"]["param"]) == (400, *change)
    assert [e["choices"] for e in beside.result().events] == [e["choices"] for e in server.ask(COMPLETIONS, **good)]


def test_choices_differ_and_repeat(server):
    assert len(set(texts(server, prompt="Once", n=4, seed=7, temperature=1, max_tokens=10))) == 4


def test_overflow_is_refused_in_the_words_that_agents_match(server):
    error = server.send(COMPLETIONS, {"prompt": [5] * 9000}).json["error"]
    assert error["code"] == "context_length_exceeded" and "has 9000 tokens" in error["message"]
    for path in CHAT, RESPONSES, MESSAGES:
        # A stream of Responses reports it in an event, which is the only place where Codex looks for it.
        reply = server.send(path, {"messages": user("a " * 9000), "input": "a " * 9000, "stream": path != RESPONSES})
        assert reply.status == 400 and "maximum context length is 8192 tokens" in reply.json["error"]["message"]
    assert reply.json["error"]["message"].startswith("prompt is too long: 9031 tokens > 8192 maximum")


@pytest.fixture(scope="module")
def cramped(tiny):
    with Server(tiny, "--kv-cache-tokens=512", "--kv-swap-gb=0.00006") as running:
        yield running


def choices(server, prompt, **options):
    return server.ask(COMPLETIONS, prompt=prompt, logprobs=1, ignore_eos=True, **options)["choices"]


def test_max_tokens_is_clamped(cramped):
    answer = cramped.ask(COMPLETIONS, prompt=[5, 6], max_tokens=32000, ignore_eos=True)
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (512, "length")


def test_block_boundaries_cold_cached_and_in_company(cramped):
    for length in 31, 32, 33:
        prompt = TOKENS[length : 2 * length]
        cold, cached = choices(cramped, prompt), choices(cramped, prompt)
        crowd = choices(cramped, [prompt, *(TOKENS[n : n + 20] for n in range(7))], cache_salt=str(length))
        assert cold == cached == crowd[:1]


def test_small_pools(cramped, tiny_server):
    sampled = {"n": 8, "seed": 1, "temperature": 1, "max_tokens": 300}
    assert choices(cramped, TOKENS[:40], **sampled) == choices(tiny_server, TOKENS[:40], **sampled)
    assert cramped.metric("vllm:num_preemptions_total") > 0
    prompts = [TOKENS[n : n + 200] for n in range(32)]
    alone = [choices(tiny_server, prompt) for prompt in prompts]
    with ThreadPoolExecutor(32) as pool:
        for _ in range(3):
            assert list(pool.map(lambda prompt: choices(cramped, prompt), prompts)) == alone
    cramped.wait_until_idle()


@pytest.mark.parametrize("stream", quick([True, False], True))
def test_a_client_that_leaves_ends_its_work(chatty, stream):
    def start(prompt):
        return closing(
            server.open(COMPLETIONS, {"prompt": prompt, "max_tokens": 32000, "ignore_eos": True, "stream": stream})
        )

    with Server(chatty, "--max-num-seqs=1", "--max-num-batched-tokens=1", "--kv-swap-gb=0") as server:
        with start([5] * 32000):
            eventually(lambda: server.metric("vllm:num_requests_running"))
            with start([6]):
                eventually(lambda: server.metric("vllm:num_requests_waiting"))
            eventually(lambda: not server.metric("vllm:num_requests_waiting"))
        server.wait_until_idle()
        assert server.metric("vllm:generation_tokens_total") == 0
        with start([7]):
            eventually(lambda: server.metric("vllm:generation_tokens_total"))
        server.wait_until_idle()
        assert server.metric("vllm:request_success_total", finished_reason="abort") == 3
        assert server.metric("hotloop:kv_blocks", state="cached") < 900  # either would have left a thousand


def test_chat_has_one_bos(real_folder, tmp_path):
    copy = shutil.copytree(real_folder, tmp_path / "copy", copy_function=os.symlink)
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    single = [{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": special,
    }
    (copy / "tokenizer.json").unlink()
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Server(copy) as server:
        tokens = server.ask("/tokenize", messages=user("Hi"))["tokens"]
        assert tokens[0] == 1 != tokens[1] and server.ask("/tokenize", prompt="Hi")["tokens"][0] == 1
        assert server.ask(CHAT, messages=user("Hi"), max_tokens=1)["usage"]["prompt_tokens"] == len(tokens)
        echoed = server.ask(COMPLETIONS, prompt="Hi you", echo=True, logprobs=0, max_tokens=0)["choices"][0]
        assert echoed["logprobs"]["text_offset"] == [0, 0, 2]


@pytest.mark.parametrize("variant", quick(["theta in rope_parameters", "yarn", "large activation"], "yarn"))
def test_checkpoints_give_what_the_python_api_does_also_after_a_restart(variant, tmp_path, no_saved_kv):
    """Which other tests compare with transformers. There are more threads than cores, too."""
    model = write_checkpoint(tmp_path, **VARIANTS[variant])
    with LLM(model, quantization="none", kv_swap_gb=0) as llm:
        (result,) = llm.generate({"prompt_token_ids": TOKENS}, SamplingParams(temperature=0, max_tokens=4, logprobs=0))
    for cached in (0, 288) if variant == "yarn" else (0,):
        with Server(model, "--quantization=none", "--threads=8") as server:
            answer = server.ask(COMPLETIONS, prompt=TOKENS, max_tokens=4, logprobs=0)
        assert sum(answer["choices"][0]["logprobs"]["token_logprobs"]) == result.outputs[0].cumulative_logprob
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached


def test_a_checkpoint_that_is_refused_stops_the_server_with_one_line(tmp_path):
    lacking = write_checkpoint(tmp_path / "a", tie_word_embeddings=False, edit=lambda t: t.pop("lm_head.weight"))
    for model, cause in (lacking, "lm_head"), (write_checkpoint(tmp_path / "b", rope_scaling={"type": "odd"}), "odd"):
        with Server(model, wait=False) as server:
            assert server.process.wait(60) == 1 and cause in server.log and server.log.count("\n") == 1


@pytest.mark.long
@pytest.mark.parametrize("model", ["tiny", REAL])
def test_two_starts_at_once_after_a_killed_one(model, tiny, tmp_path, monkeypatch):
    model = tiny if model == "tiny" else model
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(tmp_path))
    with Server(model, wait=False) as first:
        eventually(lambda: list(tmp_path.glob("kernels/*.kernel")))
        first.process.kill()
    with Server(model, wait=False) as one, Server(model, wait=False) as other:
        one.wait()
        other.wait()
        assert choices(one, [5, 6]) == choices(other, [5, 6])

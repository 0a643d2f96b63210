"""llama-server's own routes, and fill-in-the-middle."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from hotloop import InputError, __version__
from hotloop.core.json_config import Folder
from hotloop.frontend.infill import Infill, InfillFormat
from hotloop.tokenizer.tokenizer import Tokenizer

from support.checkpoints import VOCABULARY, _tokenizer
from support.serving import CHAT, COMPLETIONS, Server, eventually, user

FRANCE = {"prompt": "The capital of France is", "n_predict": 12}
QWEN = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"


def test_a_completion_in_llama_servers_form(server):
    expected = server.ask(COMPLETIONS, **FRANCE, return_token_ids=True)["choices"][0]
    answer = server.ask("/completion", **FRANCE, return_tokens=True, n_probs=2)
    assert (answer["content"], answer["tokens"]) == (expected["text"], expected["token_ids"])
    assert (answer["stop_type"], answer["tokens_predicted"], answer["tokens_evaluated"]) == ("limit", 12, 5)
    assert "".join(own["token"] for own in answer["completion_probabilities"]) == answer["content"]
    assert answer["timings"]["predicted_n"] == 12 and answer["timings"]["predicted_per_second"] > 0
    *events, last = server.ask("/completions", **FRANCE, stream=True)
    assert "".join(event["content"] for event in events) == answer["content"] and not any(e["stop"] for e in events)
    assert last["stop"] and last["content"] == "" and last["tokens_predicted"] == 12
    chosen = ["content", "stopping_word", "generation_settings/n_predict", "absent"]
    stopped = server.ask("/completion", **FRANCE, stop=["."], response_fields=chosen)
    assert stopped == {"content": " Paris", "stopping_word": ".", "generation_settings/n_predict": 12}
    several = server.ask("/completion", prompt=["a", [5, 6]], n_predict=0, n_cmpl=2)
    assert [(own["index"], own["content"], own["tokens_evaluated"]) for own in several] == [
        (index, "", 1 + index // 2) for index in range(4)
    ]


def test_the_routes_that_generate_nothing(server, llm):
    prompt = server.ask("/apply-template", messages=user("Hi"))["prompt"]
    assert prompt == llm.get_tokenizer().apply_chat_template(user("Hi"), tokenize=False, add_generation_prompt=True)
    pieces = [token["piece"] for token in server.ask("/tokenize", content="Hi 🦙", with_pieces=True)["tokens"]]
    assert pieces[0] == "Hi" and b"".join(map(bytes, pieces[1:])).decode() == " 🦙"
    properties = server.send("/props").json
    assert properties["default_generation_settings"]["n_ctx"] == 8192 and "<|im_start|>" in properties["chat_template"]
    assert server.send("/health").json == {"status": "ok"}
    assert server.send("/version").json == {"version": __version__}
    assert server.send("/models").json["data"][0]["id"] == "smol" and server.send("/v1/health").status == 200


def test_chat_has_timings_with_or_without_v1(tiny_server):
    asked = {"messages": user("a" * 70), "max_tokens": 5, "ignore_eos": True}
    whole, last = tiny_server.ask("/chat/completions", **asked), tiny_server.ask(CHAT, **asked, stream=True)[-1]
    for timings in whole["timings"], last["timings"]:
        assert timings["cache_n"] + timings["prompt_n"] == whole["usage"]["prompt_tokens"]
        assert timings["predicted_n"] == 5
    assert last["timings"]["cache_n"] == 64


def infill_tokens(folder, markers, infill):
    """Returns the prompt's pieces, with the text between two markers joined."""
    document = _tokenizer()
    for token, text in enumerate(markers, VOCABULARY):
        document["added_tokens"].append(document["added_tokens"][0] | {"id": token, "content": text, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(document))
    tokenizer, pieces = Tokenizer(Folder(folder)), [[]]
    for token in tokenizer.encode(InfillFormat(tokenizer).prompt(infill)):
        pieces += [[token], []] if token >= VOCABULARY or token < 3 else [[*pieces.pop(), token]]
    return [tokenizer.decode(piece, False) for piece in pieces if piece]


def test_code_that_spells_a_marker_stays_text(tmp_path):
    spelled = Infill("a<|fim_middle|>b", "c</s>", [("x.py", "d<|file_sep|>")])
    repository = ["<|repo_name|>", "project\n", "<|file_sep|>", "x.py\nd<|file_sep|>", "<|file_sep|>", "file\n"]
    gap = ["<|fim_prefix|>", "a<|fim_middle|>b", "<|fim_suffix|>", "c</s>", "<|fim_middle|>"]
    assert infill_tokens(tmp_path, QWEN, spelled) == repository + gap
    assert infill_tokens(tmp_path, ["[PREFIX]", "[SUFFIX]"], Infill("a", "b")) == ["[SUFFIX]", "b", "[PREFIX]", "a"]
    with pytest.raises(InputError, match="suffix needs a model that was trained to fill in the middle"):
        infill_tokens(tmp_path, [], spelled)


@pytest.mark.long
def test_both_routes_write_a_real_models_markers_and_stop_at_them():
    """This model takes no notice of the suffix, so the test cannot ask for an answer that fits it."""
    before, after = "def area(width, height):\n    product =", "\n    return product\n"
    with Server("ibm-granite/granite-3.3-2b-instruct", "--max-model-len=512") as server:
        (choice,) = server.ask(COMPLETIONS, prompt=before, suffix=after, max_tokens=4, return_token_ids=True)["choices"]
        spelled = server.ask("/tokenize", prompt=f"<fim_prefix>{before}<fim_suffix>{after}<fim_middle>")["tokens"]
        asked = {"input_prefix": before[:9], "prompt": before[9:], "input_suffix": after, "n_predict": 4}
        native, ended = server.ask("/infill", **asked), server.ask("/infill", **asked, allowed_token_ids=spelled[:1])
    assert choice["prompt_token_ids"] == spelled
    assert native["content"] == choice["text"] and choice["text"].startswith(" width * height")
    assert (ended["content"], ended["stop_type"]) == ("", "eos")


@pytest.mark.long
def test_answers_have_the_fields_of_the_real_llama_servers(server):
    program, folder = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server"), os.environ.get("GGUF_FOLDER")
    if not (program and folder):
        pytest.skip("it needs llama-server and GGUF_FOLDER")
    peer = Server.__new__(Server)
    with socket.create_server(("127.0.0.1", 0)) as free:
        peer.port = free.getsockname()[1]

    def is_up():
        with suppress(OSError):
            return peer.send("/health").status == 200

    command = [program, "-m", Path(folder) / "SmolLM2-135M-Instruct-Q8_0.gguf", "--port", str(peer.port), "-c", "512"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_up)
            asked = FRANCE | {"stop": ["."], "n_probs": 2}
            theirs, ours = (own.ask("/completion", **asked) for own in (peer, server))
            assert theirs.keys() <= ours.keys() and theirs["timings"].keys() == ours["timings"].keys()
            assert theirs["completion_probabilities"][0].keys() == ours["completion_probabilities"][0].keys()
            for name in "content", "stop_type", "stopping_word", "tokens_evaluated", "tokens_predicted", "prompt":
                assert theirs[name] == ours[name]
            for path, body in [
                ("/apply-template", {"messages": user("Hi")}),
                ("/tokenize", {"content": "Hi 🦙", "with_pieces": True}),
                ("/detokenize", {"tokens": [504, 2240]}),
            ]:
                assert peer.ask(path, **body).items() <= server.ask(path, **body).items()
            assert peer.send("/health").json == server.send("/health").json
            order = peer.send("/props").json["default_generation_settings"]["params"]["samplers"]
            assert server.ask("/completion", **asked, samplers=order, t_max_prompt_ms=500)["content"] == ours["content"]
        finally:
            process.terminate()

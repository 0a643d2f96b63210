"""Logprobs add up to the text that they come with: in tokens and in bytes, chunk by chunk, streamed and plain."""

import json

import pytest

from hotloop.core.json_config import Folder
from hotloop.server.protocols.chat import ChatProtocol
from hotloop.tokenizer.tokenizer import Tokenizer

from support.scripted import CALLS, SCHEMA, THOUGHTS, scripted
from support.serving import CHAT, COMPLETIONS, user

TEXT = "🦔 Köln 日本語\ufffd!"


@pytest.fixture(params=["server", "tiny_server"], ids=["byte-level", "byte-fallback"])
def either(request):
    return request.getfixturevalue(request.param)


def data_of(entries):
    return b"".join(bytes(entry["bytes"]) for entry in entries)


def checked(plain, events):
    """The text and the logprobs of each choice of a chat completion."""
    results = []
    for choice in plain["choices"]:
        chunks = [chunk for event in events for chunk in event["choices"] if chunk["index"] == choice["index"]]
        pairs = [
            (chunk["delta"].get("content") or "", (chunk["logprobs"] or {}).get("content", [])) for chunk in chunks
        ]
        whole = choice["message"]["content"] or "", choice["logprobs"]["content"]
        for text, entries in *pairs, whole:
            assert text == "".join(entry["token"] for entry in entries) == data_of(entries).decode(errors="replace")
        assert ("".join(text for text, _ in pairs), [entry for _, entries in pairs for entry in entries]) == whole
        results.append(whole)
    assert sum(len(entries) for _, entries in results) == plain["usage"]["completion_tokens"]
    return results


def chat(server, **options):
    body = {"messages": user("Go"), "logprobs": True, "top_logprobs": 3, "seed": 1, "max_tokens": 60} | options
    return checked(server.ask(CHAT, **body), server.ask(CHAT, **body, stream=True))


def test_the_bytes_of_tokens_are_those_of_their_text(real_folder, tiny):
    for folder in real_folder, tiny:
        tokenizer = Tokenizer(Folder(folder))
        tokens = tokenizer.encode("a" + TEXT + "".join(map(chr, range(1, 0x2100, 7))), add_special_tokens=False)
        data = b"".join(tokenizer.token_bytes(token) for token in tokens)
        assert data.decode().lstrip(" ") == tokenizer.decode(tokens)


def test_split_characters_and_the_stop_token(either):
    ((text, entries),) = chat(either, guided_choice=[TEXT])
    assert text == TEXT and data_of(entries) == TEXT.encode() and 0 < len(entries[0]["bytes"]) < 4
    assert entries[-1]["bytes"] == [] and all(top["bytes"] for top in entries[0]["top_logprobs"])
    ((text, cut),) = chat(either, guided_choice=[TEXT], max_tokens=1)
    assert (text, cut[0]["bytes"]) == ("\ufffd", entries[0]["bytes"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "ln 日"}, "🦔 Kö"),
        ({"stop": "ln 日", "include_stop_str_in_output": True}, "🦔 Köln 日"),
        ({"stop": ["🦔 Kölner", "\ufffd!?"]}, TEXT),
    ],
)
def test_stop_strings_that_are_met_or_only_begun(either, options, expected):
    assert chat(either, guided_choice=[TEXT], **options)[0][0] == expected


def test_a_token_that_a_stop_string_cuts(server):
    ((text, entries),) = chat(server, messages=user("Name the capital of France."), stop="ital of Fr")
    assert (text, [entry["token"] for entry in entries]) == ("The cap", ["The", " cap", "", ""])


@pytest.mark.parametrize("skip", [True, False])
def test_random_bytes_and_special_tokens(tiny_server, skip):
    options = {"temperature": 5, "n": 6, "stop": ["ab", "\ufffda"], "skip_special_tokens": skip, "seed": 3}
    options |= {"logit_bias": {1: 15}, "max_tokens": 40}
    assert any("\ufffd" in text for text, _ in chat(tiny_server, **options))
    body = options | {"prompt": TEXT, "echo": True, "logprobs": 1}
    chunks = [event["choices"][0] for event in tiny_server.ask(COMPLETIONS, **body, stream=True)]
    for chunk in chunks:
        assert "".join(chunk["logprobs"]["tokens"]) == chunk["text"]
    unscored = tiny_server.ask(COMPLETIONS, **body | {"logprobs": None})["choices"]
    for choice, same in zip(tiny_server.ask(COMPLETIONS, **body)["choices"], unscored, strict=True):
        tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
        assert "".join(tokens) == choice["text"] == same["text"]
        assert offsets == [len("".join(tokens[:count])) for count in range(len(tokens))]


def test_reasoning_and_calls_have_no_share_of_the_content(family):
    tools = [{"function": {"name": "f", "parameters": SCHEMA}}]
    body = {"messages": user("Go"), "tools": tools, "logprobs": True, "reasoning_effort": "high"}
    _, _, events = family.answer(ChatProtocol, body, THOUGHTS[family.format] + CALLS[family.format])
    call = ChatProtocol(family.model, body | {"temperature": 0})
    for output in family.engine.stream(
        scripted(call.requests[0], family.format, THOUGHTS[family.format] + CALLS[family.format])
    ):
        list(call.take(0, output))
    ((text, entries),) = checked(call.response(), events)
    assert text == "Köln?"
    for entry in entries:
        assert bytes(entry["bytes"]) in (b"", family.model.tokenizer.token_bytes(entry["id"]))
    deltas = [json.dumps(event["choices"][0]["delta"]) for event in events]
    assert max(n for n, delta in enumerate(deltas) if "?" in delta) <= min(
        n for n, d in enumerate(deltas) if "call_" in d
    )

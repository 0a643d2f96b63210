"""vLLM's fields for token ids, prompt logprobs, allowed and banned tokens, truncation and grammars, over HTTP."""

import re

import pytest

from hotloop import SamplingParams

from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, user

FRANCE = "The capital of France is"
GBNF = 'root ::= "col_" [1-2] " = " ("yes" | "no")'
LARK = 'start: "col_" /[1-2]/ " = " ("yes" | "no")'


def text(server, **fields):
    return server.ask(COMPLETIONS, **{"prompt": FRANCE, "max_tokens": 8} | fields)["choices"][0]["text"]


def test_token_ids_and_prompt_logprobs_are_those_of_python(server, llm):
    params = SamplingParams(max_tokens=5, temperature=0, prompt_logprobs=2)
    asked = {"max_tokens": 5, "return_token_ids": True}
    for path, prompt, expected in [
        (COMPLETIONS, {"prompt": FRANCE}, llm.generate(FRANCE, params)[0]),
        (CHAT, {"messages": user("Hi")}, llm.chat(user("Hi"), params)[0]),
    ]:
        answer = server.ask(path, **prompt, **asked, prompt_logprobs=2)
        details = answer if path == CHAT else answer["choices"][0]
        assert details["prompt_token_ids"] == expected.prompt_token_ids
        assert answer["choices"][0]["token_ids"] == expected.outputs[0].token_ids
        assert details["prompt_logprobs"][0] is None
        for entry, own in zip(details["prompt_logprobs"][1:], expected.prompt_logprobs[1:], strict=True):
            assert {int(id): tuple(value.values()) for id, value in entry.items()} == {
                id: (value.logprob, value.rank, value.decoded_token) for id, value in own.items()
            }
        events = server.ask(path, **prompt, **asked, stream=True)
        assert (events[0] if path == CHAT else events[0]["choices"][0])["prompt_token_ids"] == details[
            "prompt_token_ids"
        ]
        assert [id for e in events for id in e["choices"][0].get("token_ids", ())] == expected.outputs[0].token_ids
        assert server.send(path, prompt | {"prompt_logprobs": 1, "stream": True}).status == 400


def test_echo_and_prompt_logprobs_each_get_their_own_count(tiny_server):
    for logprobs, prompt_logprobs in (1, 4), (4, 1):
        asked = {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs, "return_tokens_as_token_ids": True}
        (choice,) = tiny_server.ask(COMPLETIONS, prompt=[7, 8, 9], max_tokens=0, echo=True, **asked)["choices"]
        assert choice["logprobs"]["tokens"] == ["token_id:7", "token_id:8", "token_id:9"]
        assert len(choice["logprobs"]["top_logprobs"][1].keys() - {"token_id:8"}) in (logprobs - 1, logprobs)
        assert len(choice["prompt_logprobs"][1].keys() - {"8"}) in (prompt_logprobs - 1, prompt_logprobs)


def test_only_allowed_tokens_are_drawn(tiny_server):
    def drawn(**fields):
        asked = {"prompt": [5, 6] * 9, "max_tokens": 40, "temperature": 5, "seed": 1, "return_token_ids": True}
        return [own["token_ids"] for own in tiny_server.ask(COMPLETIONS, **asked | fields)["choices"]]

    assert [set(own) for own in drawn(allowed_token_ids=[5, 6, 346], n=3)] == [{5, 6, 346}] * 3
    assert set(drawn(allowed_token_ids=[4, 6, 30], regex="[a-c]{50}")[0]) == {4, 6}  # These are a and c.
    for fields in {"allowed_token_ids": []}, {"allowed_token_ids": [347]}, {"allowed_token_ids": [4], "regex": "b"}:
        reply = tiny_server.send(COMPLETIONS, {"prompt": "a"} | fields)
        assert reply.status == 400 and "allowed_token_ids" in reply.json["error"]["message"]


def test_bad_words_never_come(server):
    assert "Paris" in text(server) and "Paris" not in text(server, bad_words=["Paris"])
    repeated = {"prompt": "Say Zanzibar. " * 6, "max_tokens": 12}  # Drafts propose the word too.
    assert re.search(r"Zanzibar\b", text(server, **repeated))
    said = text(server, **repeated, bad_words=["Zanzibar"])
    assert not re.search(r"Zanzibar\b", said) and "Zanzib" in said  # Only the word's last token is banned.
    for words in [""], ["a" * 257], ["a"] * 257:
        assert server.send(COMPLETIONS, {"prompt": "a", "bad_words": words}).json["error"]["param"] == "bad_words"


def test_a_prompt_is_cut_only_when_asked(tiny_server):
    def kept(**fields):
        asked = {"prompt": [*range(10, 20)], "max_tokens": 1, "return_token_ids": True} | fields
        return tiny_server.ask(COMPLETIONS, **asked)["choices"][0]["prompt_token_ids"]

    assert kept(truncate_prompt_tokens=3) == [17, 18, 19] and len(kept(truncate_prompt_tokens=99)) == 10
    assert kept(truncate_prompt_tokens=3, truncation_side="right") == [10, 11, 12]
    assert kept(truncate_prompt_tokens=-1, max_tokens=32764, stop_token_ids=[4], allowed_token_ids=[4]) == [
        16,
        17,
        18,
        19,
    ]
    usage = tiny_server.ask(CHAT, messages=user("a" * 40000), max_tokens=1, truncate_prompt_tokens=5)["usage"]
    assert usage["prompt_tokens"] == 5


@pytest.mark.parametrize("grammar", [GBNF, LARK], ids=["GBNF", "Lark"])
def test_grammars_work_under_each_name_and_on_each_route(tiny_server, grammar):
    expected = text(tiny_server, grammar=grammar, max_tokens=-1)
    assert expected in {f"col_{n} = {word}" for n in "12" for word in ("yes", "no")}
    for asked in {"structured_outputs": {"grammar": grammar}}, {"guided_grammar": grammar}, {"ebnf": grammar}:
        assert text(tiny_server, max_tokens=-1, **asked) == expected
    for path in CHAT, RESPONSES, MESSAGES:
        assert b"col_" in tiny_server.send(path, {"messages": user("a"), "input": "a", "grammar": grammar}).data
    assert tiny_server.send(COMPLETIONS, {"prompt": "a", "grammar": grammar[:-1]}).json["error"]["param"] == "grammar"


def test_max_tokens_of_minus_one_lifts_the_limit(tiny_server):
    assert text(tiny_server, max_tokens=-1, regex="a{30}") == "a" * 30


def test_the_tokenizer_is_described_as_vllm_does(server):
    answer = server.ask("/tokenize", prompt="Hello world", return_token_strs=True)
    assert answer["token_strs"] == ["Hello", "Ġworld"]
    assert server.send("/tokenizer_info").json["tokenizer_class"] == "GPT2Tokenizer"

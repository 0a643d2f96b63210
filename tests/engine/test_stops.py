"""Where an answer ends: stop strings beside special tokens and reasoning, budgets, and the generation config."""

import itertools
import json
import math
import random
from array import array

import jsonschema
import pytest

from hotloop import LLM, HotloopError, SamplingParams
from hotloop.chat.generation_config import GenerationDefaults
from hotloop.chat.reasoning import CHANNELS, THINK_TAGS, THOUGHT_CHANNEL, Reasoning
from hotloop.core.json_config import Folder
from hotloop.engine.stop_strings import StopStrings
from hotloop.tokenizer.token_rules import TokenRules
from hotloop.tokenizer.tokenizer import Tokenizer

from support.checkpoints import TOKENS, write_checkpoint
from support.serving import CHAT, COMPLETIONS, MESSAGES, Server, user

SPECIALS = frozenset(["<|im_start|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|channel>", "<channel|>"])
MAYBE, BEGUN = Reasoning(THINK_TAGS), Reasoning(THINK_TAGS, begun=True)
HARMONY = "|<|channel|>|analysis|<|message|>|a|<|end|>|<|start|>|assistant|<|channel|>|final|<|message|>|b a c"


def pieces_of(written, dice):
    """Special tokens stand between bars, and the rest is cut at random."""
    for text in written.replace("<|", "<\0").replace("|>", "\0>").split("|"):
        if (text := text.replace("\0", "|")) in SPECIALS:
            yield "", text
        else:
            cuts = sorted({0, len(text), *dice.choices(range(len(text) + 1), k=3)})
            yield from ((text[start:end], "") for start, end in itertools.pairwise(cuts))


@pytest.mark.parametrize(
    ("reasoning", "written", "stop", "given", "stopped"),
    [
        (None, "a|<|im_start|>|b", "<|im_start|>", "a", True),
        (None, "a\n|<|im_start|>|user b", "\n<|im_start|>user", "a", True),
        (None, "a\n|<|im_start|>|system", "\n<|im_start|>user", "a\nsystem", False),
        (None, "a|<|im_start|>|b", "<|", "a", True),
        (None, "a|<|im_start|>|b", "im_start|>", "a", True),
        (None, "a|<|im_start|>|b", "m_s", "a", True),
        (None, "a|<|im_start|>|user b", "start|>user", "a", True),
        (None, "a\n|<|im_start|>|b", "\n<|im", "a", True),
        (BEGUN, "m_s</think>a m_s", "m_s", "m_s</think>a ", True),
        (None, "a|<|im_start|>|b", "start", "ab", False),
        (None, "xa|<|im_start|>|b", "ab", "x", True),
        (BEGUN, "1.\n2.</think>\n\nYes\nNo", "\n", "1.\n2.</think>\n\nYes", True),
        (BEGUN, "so Ye</think>s", "Yes", "so Ye</think>s", False),
        (BEGUN, "a</think>b", "</think>", "a", True),
        (BEGUN, "a|<|im_start|>|b", "<|im_start|>", "a", True),
        (MAYBE, "\n<think>t</think>a t", "t", "\n<think>t</think>a ", True),
        (MAYBE, "<thing>", "<", "", True),
        (Reasoning(THOUGHT_CHANNEL), "a|<|channel>|thought\nt|<channel|>|b t", "t", "athought\ntb ", True),
        (Reasoning(CHANNELS, in_header=True), HARMONY, "a", "analysisaassistantfinalb ", True),
    ],
)
def test_what_a_stop_string_matches(reasoning, written, stop, given, stopped):
    for seed in range(30):
        for include in False, True:
            stops, text = StopStrings([stop], include, SPECIALS, reasoning), ""
            for index, piece in enumerate(pieces := list(pieces_of(written, random.Random(seed))), 1):
                text += "" if stops.found else stops.push(*piece, armed=True, last=index == len(pieces))
            assert (text, stops.found) == (given + stop * (stopped and include), stop if stopped else None)


def test_a_special_token_as_a_stop_string(server, llm):
    asked = {"stop": ["<|im_start|>"], "logit_bias": {1: 100}, "max_tokens": 5}
    (output,) = llm.generate("Snow is", SamplingParams(**asked))[0].outputs
    assert (output.text, output.token_ids, output.stop_reason) == ("", [1], "<|im_start|>")
    for path, given in (CHAT, {"messages": user("Hi")}), (COMPLETIONS, {"prompt": "Snow is"}):
        answer = server.ask(path, **given, **asked)
        assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == ("stop", 1)


@pytest.fixture(scope="module")
def thinker(real_folder, tmp_path_factory):
    """The real model, with a template that opens its reasoning."""
    folder = tmp_path_factory.mktemp("thinker")
    for path in real_folder.iterdir():
        (folder / path.name).symlink_to(path)
    source = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(source + "{{ '<think>\n' if add_generation_prompt }}{# </think> #}")
    with Server(folder) as running:
        yield running


def test_a_budget_ends_reasoning_and_stops_apply_to_the_answer(thinker):
    asked = {
        "messages": user("Why is the sky blue?"),
        "max_tokens": 40,
        "thinking_token_budget": 12,
        "ignore_eos": True,
    }
    whole = thinker.ask(CHAT, **asked)["choices"][0]["message"]
    thought = thinker.ask(CHAT, **asked | {"max_tokens": 12})["choices"][0]["message"]
    assert whole["reasoning"] == thought["reasoning"].rstrip() and not thought["content"]
    assert " " in whole["reasoning"] and " " in whole["content"]
    cut = thinker.ask(CHAT, **asked, stop=" ")["choices"][0]["message"]
    assert (cut["reasoning"], cut["content"]) == (whole["reasoning"], whole["content"].partition(" ")[0])

    del asked["thinking_token_budget"]
    blocks = thinker.ask(MESSAGES, **asked, thinking={"type": "enabled", "budget_tokens": 12})["content"]
    assert [blocks[0]["thinking"], blocks[1]["text"]] == [whole["reasoning"], whole["content"]]


def test_a_stop_string_does_not_end_reasoning_in_python(tmp_path):
    folder = write_checkpoint(tmp_path)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ '<think>' if think }}{# </think> #}")
    with LLM(folder) as llm:
        letter = llm._engine.model.tokenizer.token_id("q")
        params = SamplingParams(stop="q", logit_bias={letter: 100}, max_tokens=3)
        results = [llm.chat(user("Hi"), params, chat_template_kwargs={"think": think}) for think in (True, False)]
    assert [result.outputs[0].text for (result,) in results] == ["qqq", ""]


def answer_with(folder, config, prompt=TOKENS[:8], options=None, **params):
    (folder / "generation_config.json").write_text(json.dumps(config))
    with LLM(folder, **options or {}) as llm:
        asked = SamplingParams(**{"temperature": 0, "max_tokens": 30} | params)
        return llm.generate({"prompt_token_ids": prompt}, asked)[0].outputs[0]


def test_the_generation_config_is_obeyed(tmp_path):
    folder, bias = write_checkpoint(tmp_path), {5: 100, 6: 80, 7: 60, 8: 40}

    def tokens(config, **params):
        return answer_with(folder, config, **{"logit_bias": bias, "max_tokens": 6} | params).token_ids

    assert tokens({"suppress_tokens": [5, 10**6], "begin_suppress_tokens": [6]}) == [7, 6, 6, 6, 6, 6]
    assert tokens({"suppress_tokens": [5], "num_beams": 4}, options={"generation_config": "vllm"}) == [6] * 6
    assert tokens({"bad_words_ids": [[5, 5], [6]], "sequence_bias": [[[5, 7, 8], 100.0]]}) == [5, 7, 8, 5, 7, 8]
    # The prompt makes the next tokens easy to guess, and a guess must meet the same rules.
    assert tokens({"no_repeat_ngram_size": 3}, prompt=[5] * 9) == [6, 5, 5, 7, 5, 5]
    assert tokens({"eos_token_id": 5, "min_new_tokens": 2}) == [6, 6, 5]
    assert tokens({"eos_token_id": 5, "min_length": 11}) == [6, 6, 6, 5]
    assert tokens({"stop_strings": ["bb"], "num_beams": 1, "typical_p": 1.0}) == [5, 5]
    for config in {"num_beams": 4}, {"typical_p": 0.9}, {"suppress_tokens": ["a"]}, {"sequence_bias": [[5]]}:
        with pytest.raises(HotloopError, match=f"generation_config.json: {next(iter(config))}"):
            tokens(config)


@pytest.mark.parametrize("fields", [{"suppress_tokens": [5]}, {"text_config": {"suppress_tokens": [5]}}])
def test_config_json_stands_in_for_a_missing_generation_config(tmp_path, fields):
    def read():
        defaults = GenerationDefaults.read(folder, Tokenizer(folder), 100)
        return defaults.token_rules and defaults.token_rules.constant(), defaults.sampling

    folder = Folder(write_checkpoint(tmp_path, top_k=7, **fields))
    assert read() == ([(5, -math.inf)], {"top_k": 7})
    (tmp_path / "generation_config.json").write_text("{}")
    assert read() == (None, {})


def test_no_repeated_ngram():
    def banned(size, tokens):
        return sorted(token for token, _ in TokenRules([], [], size).after(array("i", tokens), is_first=False))

    assert [banned(size, [1, 2, 3, 1, 2, 4, 1, 2]) for size in (1, 2, 3, 4, 9)] == [
        [1, 2, 3, 4],
        [3, 4],
        [3, 4],
        [],
        [],
    ]


SCHEMA = {"type": "object", "properties": {"fruit": {"type": "string", "maxLength": 12}, "n": {"enum": [1, 12]}}}


@pytest.mark.parametrize(
    "start", ['{"fruit":', '{\n  "fruit" : "a <|im_end', '{"fruit": "fig",\n "n": 1', '{"fruit":"a"} ']
)
def test_a_continued_message_and_its_answer_fit_the_schema_together(server, start):
    schema = SCHEMA | {"required": ["fruit"]}
    messages = [*user("Name a fruit."), {"role": "assistant", "content": start}]
    answer = server.ask(CHAT, messages=messages, continue_final_message=True, guided_json=schema, max_tokens=60)
    jsonschema.validate(json.loads(start + answer["choices"][0]["message"]["content"]), schema)


def test_a_continued_message_under_other_formats(server):
    def ask(start, path=CHAT, **shape):
        messages = [*user("Well?"), {"role": "assistant", "content": start}]
        more = {"continue_final_message": True} if path == CHAT else {}
        return server.send(path, {"messages": messages, "max_tokens": 30, "temperature": 0} | more | shape)

    assert ask("ye", guided_choice=["yes", "no"]).json["choices"][0]["message"]["content"] == "s"
    output = {"format": {"type": "json_schema", "schema": {"const": {"a": True}}}}
    assert json.loads('{"a":' + ask('{"a":', MESSAGES, output_config=output).json["content"][0]["text"]) == {"a": True}
    for start in "Sure: {", '{"n": 1 ':
        refused = ask(start, guided_json=SCHEMA)
        assert refused.status == 400 and "does not fit the output format" in refused.json["error"]["message"]

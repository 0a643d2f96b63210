import json
import os
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from llguidance import LLTokenizer

from hotloop.chat.generation_config import GenerationDefaults
from hotloop.chat.template import ChatTemplate
from hotloop.core.errors import CheckpointError
from hotloop.core.json_config import Folder
from hotloop.tokenizer.tokenizer import Tokenizer
from hotloop.weights.gguf.header import read_header
from hotloop.weights.gguf.splitting import SPLITTINGS
from hotloop.weights.gguf.vocabulary import CONTROL, NORMAL, UNUSED, USER_DEFINED

from support.ggufs import convert
from support.vocabularies import (
    TEXTS,
    byte_level_metadata,
    folder_of,
    mixtures,
    sentencepiece_metadata,
    tokenizer_keys,
    train_sentencepiece,
)

TOKENS = "tokenizer.ggml.tokens"
NEXT_TEXT = "\n__ggml_vocab_test__\n"
TURNS = ["<|user|>", "<|end|>"]
BYTES = [chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 324)]]


@cache
def trained():
    return train_sentencepiece(control_symbols=TURNS)


def small(extra=(), **fields):
    """A byte-level vocabulary: <s> and </s>, the bytes, "ab" and "bc" by merges, "abc" by none, then the extra ones."""
    rows = [("<s>", CONTROL), ("</s>", CONTROL), *((piece, NORMAL) for piece in [*BYTES, "ab", "bc", "abc"]), *extra]
    tokens, types = map(list, zip(*rows, strict=True))
    usual = {"model": "gpt2", "pre": "gpt-2", "merges": ["a b", "b c"], "bos_token_id": 0, "eos_token_id": 1}
    return tokenizer_keys(**{**usual, "tokens": tokens, "token_type": types, **fields})


def pieces(metadata, text):
    return [metadata[TOKENS][token] for token in Tokenizer(folder_of(metadata)).encode(text)]


def assert_grammars_see_the_bytes(folder, size, texts, prefix=""):
    tokenizer, theirs = Tokenizer(folder), LLTokenizer(folder.text("tokenizer.json"), n_vocab=size, eos_token=[0])
    for text in filter(None, texts):
        assert theirs.decode_bytes(tokenizer.encode(text, add_special_tokens=False)) == (prefix + text).encode()
        assert theirs.decode_bytes(theirs.tokenize_str(text)) == text.encode()


def template_of(metadata):
    return ChatTemplate(folder := folder_of(metadata), Tokenizer(folder))


@pytest.mark.parametrize(
    ("model", "architecture", "pre"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", "smollm"),
        ("openai-community/gpt2", "gpt2", "gpt-2"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "granitemoe", "refact"),
        pytest.param("HuggingFaceTB/SmolLM3-3B", "smollm3", "smaug-bpe", marks=pytest.mark.long),
    ],
)
def test_a_byte_level_vocabulary_gives_the_originals_ids(model, architecture, pre):
    source = Path(hf_hub_download(model, "tokenizer.json")).read_text()
    metadata = {**byte_level_metadata(source, pre, padding=5), "general.architecture": architecture}
    folder = folder_of(metadata)
    ours, original = Tokenizer(folder), Tokenizer(Folder(Path(model), {"tokenizer.json": source}))
    assert ours.vocabulary() == original.vocabulary()
    # Llama 3's merges do not lead to its piece " Việt", so only a tokenizer that looks words up first finds that.
    for text in mixtures([" Việt", *(added["content"] for added in json.loads(source)["added_tokens"])]):
        ids = original.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == original.decode(ids)
        assert ours.decode(ids, skip_special_tokens=False) == text
    assert_grammars_see_the_bytes(folder, len(metadata[TOKENS]), TEXTS)


def test_a_sentencepiece_vocabulary_gives_the_originals_ids():
    original, folder = trained(), folder_of(sentencepiece_metadata(trained()))
    ours = Tokenizer(folder)
    for text in mixtures():
        assert ours.encode(text) == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text
    assert_grammars_see_the_bytes(folder, original.vocab_size(), TEXTS, prefix=" ")


def test_user_defined_pieces_and_no_space_prefix_as_in_gemma():
    defined = ["\n", "\n\n", "<table>", *("▁" * count for count in range(2, 9))]
    original = train_sentencepiece(add_dummy_prefix=False, user_defined_symbols=defined)
    folder = folder_of(sentencepiece_metadata(original, defined, add_space_prefix=False, add_bos_token=False))
    ours = Tokenizer(folder)
    for text in mixtures(["<table>", "   "]):
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text)) == text
    assert_grammars_see_the_bytes(folder, original.vocab_size(), TEXTS)


@pytest.mark.parametrize(
    ("family", "text", "after"),
    [
        ({}, "<|user|>\nthe end", "\nthe end"),
        ({"general.architecture": "phi3"}, "<|user|>\nthe end", "the end"),
        ({"tokenizer.chat_template": "{{ ' [INST] ' }}"}, "<|user|> the end", "the end"),
    ],
    ids=["llama", "phi3", "mistral"],
)
def test_spaces_after_a_special_token(family, text, after):
    original, ours = trained(), Tokenizer(folder_of({**sentencepiece_metadata(trained()), **family}))
    expected = [*original.encode("so", add_bos=True), original.piece_to_id("<|user|>"), *original.encode(after)]
    assert ours.encode("so" + text) == expected


@pytest.mark.parametrize(
    ("fields", "before", "after"),
    [
        ({"metaspace.prepend_scheme": "first"}, " ", ""),
        ({"metaspace.prepend_scheme": "always", "add_space_prefix": True}, " ", " "),
        ({"metaspace.prepend_scheme": "never"}, "", ""),
        ({"metaspace.prepend_scheme": "first", "add_space_prefix": False}, "", ""),
    ],
)
def test_a_file_may_say_where_spaces_are_prepended(fields, before, after):
    found = pieces(sentencepiece_metadata(trained(), add_bos_token=False, **fields), "so<|user|>the end")
    assert "".join(found).replace("▁", " ") == f"{before}so<|user|>{after}the end"


@pytest.mark.parametrize(
    ("architecture", "pre", "kept"),
    [("phi3", "dbrx", "a<|im_sep|>b"), ("phi3", "gpt-4o", "aĠ<|im_sep|>b"), ("llama", "gpt-4o", "aĠ<|im_sep|>Ċb")],
    ids=["phi-4", "phi-4-mini", "another"],
)
def test_phi4_s_tokens_swallow_white_space(architecture, pre, kept):
    metadata = small([("<|im_sep|>", CONTROL)], pre=pre) | {"general.architecture": architecture}
    assert "".join(pieces(metadata, "a <|im_sep|>\nb")) == kept


def test_a_vocabulary_converted_without_scores_merges_in_the_order_of_its_ids():
    original = trained()
    metadata = sentencepiece_metadata(original) | tokenizer_keys(scores=[-1000.0] * original.vocab_size())
    ours = Tokenizer(folder_of(metadata))
    for text in mixtures():
        text = " ".join(text.split())  # runs of spaces go last, as in Llama's and Mistral's and unlike in this one
        assert ours.encode(text) == original.encode(text, add_bos=True)


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_every_splitting_keeps_the_text(pre):
    folder, texts = folder_of(small(pre=pre)), [text for text in TEXTS if "\u0301" not in text]
    tokenizer = Tokenizer(folder)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts
    assert_grammars_see_the_bytes(folder, 261, texts)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "getURL|'s| 12345|.|Ok|!/|\n|/"),
        ("smollm", "getURL|'s| |1|2|3|4|5|.|Ok|!/|\n|/"),
        ("dbrx", "getURL|'s| |123|45|.Ok|!/\n|/"),
        ("qwen2", "getURL|'s| |1|2|3|4|5|.Ok|!/\n|/"),
        ("tekken", "get|URL|'s| |1|2|3|4|5|.Ok|!/\n/"),
        ("pixtral", "get|User|Name| |1|2"),
        ("tekken-num3", "get|URL| |12|345| |1|234|567| |123"),
        ("gpt-4o", "get|URL's| |123|45|.Ok|!/\n/"),
        ("llama4", "get|URL's| |123|45|.Ok|!/\n/"),
        ("lfm2", "getURL|'s| |123|45|.Ok|!/\n|/"),
        ("glm4", "getURL|'s| |123|45|.Ok|!/\n|/"),
        ("kimi-k2", "get|URL's| |123|45|.Ok|!/\n|/|中文|aの"),
        ("deepseek-v3", "getURL|'s| |123|45|.Ok|é|!/\n|/|中の|a"),
        ("falcon3", "getURL|'|s| |1|2|3|4|5|.|Ok|!/|\n|/"),
    ],
)
def test_where_words_end(pre, words):
    """Every stretch of the text is a piece, so merging stops only where the text was split."""
    text = words.replace("|", "")
    spelled = "".join(pieces(small(), words))  # with a character for each byte
    expected, spelled = spelled.split("|"), spelled.replace("|", "")
    stretches = sorted({spelled[a:b] for b in range(len(spelled) + 1) for a in range(b - 1)})
    merges = [f"{piece[:n]} {piece[n:]}" for piece in stretches for n in range(1, len(piece))]
    metadata = small([(piece, NORMAL) for piece in stretches], pre=pre, merges=merges, add_bos_token=False)
    assert pieces(metadata, text) == expected


def test_what_a_family_implies_and_a_file_overrides():
    assert pieces(small(), "abc") == ["ab", "c"]
    assert pieces(small(pre="llama-bpe"), "abc") == ["<s>", "abc"]
    assert pieces(small(pre="pixtral"), "abc") == ["<s>", "abc"]
    assert pieces(small(pre="lfm2"), "abc") == ["<s>", "abc"]
    for pre in "smaug-bpe", "glm4", "kimi-k2", "llama4":
        assert pieces(small(pre=pre), "abc") == ["abc"]
    assert pieces(small(pre="llama-bpe", bos_token_id=None), "abc") == ["abc"]
    assert pieces(small(pre="llama-bpe", add_bos_token=False, add_eos_token=True), "abc") == ["abc", "</s>"]
    assert pieces(small(add_bos_token=True, add_eos_token=True, bos_token_id=1), "a") == ["</s>", "a", "</s>"]
    assert pieces(small(pre="qwen2"), "e\u0301") == pieces(small(), "é") != pieces(small(), "e\u0301")


def test_a_file_s_normalizer_and_space_prefix():
    composed, apart = pieces(small(), "é"), pieces(small(), "e\u0301")
    assert pieces(small(**{"normalizer.nfc": True}), "e\u0301") == composed
    assert pieces(small(pre="qwen2", **{"normalizer.nfc": False}), "e\u0301") == apart
    assert pieces(small(pre="qwen2", **{"normalizer.lowercase": True}), "E\u0301") == composed
    both = sentencepiece_metadata(trained(), **{"normalizer.nfc": True, "normalizer.lowercase": True})
    assert Tokenizer(folder_of(both)).encode("The Cafe\u0301") == trained().encode("the café", add_bos=True)
    assert pieces(small(add_space_prefix=True), "ab") == ["Ġ", "ab"]
    assert pieces(small(add_space_prefix=True, pre="dbrx"), "ab") == ["ab"]


def test_a_file_that_holds_its_original_tokenizer_uses_that():
    original = folder_of(small(merges=["b c", "a b"])).text("tokenizer.json")
    assert pieces(small() | {"tokenizer.huggingface.json": original}, "abc") == ["a", "bc"]


def test_token_types_and_duplicates():
    extra = [("<think>", USER_DEFINED), ("ab", NORMAL), ("", CONTROL), ("<x>", NORMAL), ("<x>", CONTROL)]
    tokenizer = Tokenizer(folder_of(small([*extra, ("<y>", UNUSED), ("[PAD267]", USER_DEFINED)])))
    assert tokenizer.encode("<think>ab<x>") == [261, 258, 265]
    assert tokenizer.decode([261, 258, 265, 266, 267]) == "<think>ab"
    assert len(tokenizer.encode("<y>[PAD267]")) == len("<y>[PAD267]")


def test_a_line_break_that_the_converter_decoded_still_merges():
    metadata = small([("ĊĊ", NORMAL)], merges=["Ċ Ċ"])
    token = metadata[TOKENS].index("Ċ")
    metadata[TOKENS][token], metadata["tokenizer.ggml.token_type"][token] = "\n", USER_DEFINED
    assert Tokenizer(folder_of(metadata)).encode("\n\n\n") == [261, token]


def test_end_tokens_and_sampling_defaults():
    extra = [("<|im_end|>", NORMAL), ("<|im_start|>", CONTROL), ("<eos>", USER_DEFINED), ("<stop>", CONTROL)]
    sampling = {"temp": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125, "penalty_repeat": 1.25}
    folder = folder_of(small(extra, eom_token_id=264) | {f"general.sampling.{k}": v for k, v in sampling.items()})
    assert GenerationDefaults.read(folder, Tokenizer(folder), 265) == GenerationDefaults(
        frozenset({1, 261, 264}),
        {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25},
    )


def test_every_generation_setting_is_in_generation_config():
    sampling = {"temp": float(np.float32(0.6)), "top_k": 64, "penalty_repeat": 1.5, "mirostat": 2, "sequence": "top_k"}
    metadata = small(suppress_tokens=[260, 7, 261, -1], eos_token_ids=[1, 9])
    folder = folder_of(metadata | {f"general.sampling.{name}": value for name, value in sampling.items()})
    assert folder.document("generation_config.json").values == {
        "temperature": 0.6,
        "top_k": 64,
        "repetition_penalty": 1.5,
        "mirostat": 2,
        "sequence": "top_k",
        "suppress_tokens": [260, 7],
        "eos_token_id": [1, 9],
    }


def test_chat_templates():
    user, default = [{"role": "user", "content": "hi"}], {"tokenizer.chat_template": "{{ bos_token + eos_token }}"}
    assert not template_of(small())
    assert template_of(small() | default).render(user) == "<s></s>"
    named = {"tokenizer.chat_template.tool_use": "{{ tools | length }}", "tokenizer.chat_templates": ["tool_use"]}
    template = template_of(small() | default | named)
    assert (template.render(user), template.render(user, tools=[{}])) == ("<s></s>", "1")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "rwkv"}, "'rwkv' is not supported; the supported ones are gpt2, llama"),
        ({"pre": "new\n" * 1000}, "'new.* is not supported; the supported ones are .*qwen2"),
        ({"pre": None}, "pre is missing"),
        ({"tokens": []}, "tokens must have pieces"),
        ({"tokens": ["a" * 100_000]}, "at most 1024 characters"),
        ({"tokens": [1]}, "tokens must be a list of strings"),
        ({"token_type": [1]}, "1 entries for 261 tokens"),
        ({"token_type": [9] * 261}, "numbers from 1 to 6"),
        ({"tokens": list(map(str, range(40_000))), "token_type": [CONTROL] * 40_000}, "more than 32768 tokens"),
        ({"eos_token_id": 261}, "eos_token_id must be a token id below 261, not 261"),
        ({"bos_token_id": None, "add_bos_token": True}, "bos_token_id is missing"),
        ({"suppress_tokens": [0.5]}, "suppress_tokens must be a list of token ids"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces is True, which is not supported"),
        ({"precompiled_charsmap": [0] * 1000}, "precompiled_charsmap is"),
        ({"normalizer.strip_accents": True}, "strip_accents is True"),
        ({"metaspace.prepend_scheme": "first"}, "not supported for a byte-level vocabulary"),
        ({"model": "gemma4", "metaspace.prepend_scheme": "last"}, "is 'last'; supported: never"),
        ({"merges": ["a c"]}, "'a c', which does not join"),
        ({"merges": ["ab"]}, "'ab', which does not join"),
        ({"model": "llama"}, "scores is missing"),
        ({"model": "llama", "scores": [float("nan")] * 261}, "scores must be a list of numbers"),
        (
            {"model": "llama", "tokens": ["a" * n for n in range(1000)], "token_type": None, "scores": [0] * 1000},
            "too many long pieces",
        ),
    ],
)
def test_a_refusal_names_its_cause(fields, message):
    with pytest.raises(CheckpointError, match=f"^model.gguf: .*{message}") as caught:
        folder_of({key: value for key, value in small(**fields).items() if value is not None})
    assert len(str(caught.value).splitlines()) == 1 and len(str(caught.value)) < 400


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_damaged_metadata_is_refused_or_works(model):
    byte_pieces = [(f"<0x{byte:02X}>", 6) for byte in range(256)] if model == "llama" else []
    sound = small(byte_pieces, model=model, unknown_token_id=0, add_bos_token=True, add_space_prefix=True)
    sound |= {"tokenizer.chat_template": "", "tokenizer.chat_template.rag": "", "general.sampling.temp": 1.0}
    sound["tokenizer.ggml.scores"] = [float(-n) for n in range(261 + len(byte_pieces))]
    junk = [-1, 0, 2, 5, 2**64 - 1, 0.5, float("inf"), True, "", " ", "▁", "a", "<s>", "a b", "\0", [], [[1]], ["a"]]
    rng, refused = random.Random(0), 0
    for _ in range(300):
        metadata, key = dict(sound), rng.choice(list(sound))
        if isinstance(sound[key], list) and rng.random() < 0.8:
            metadata[key] = sound[key].copy()
            metadata[key][rng.choice([0, rng.randrange(len(sound[key]))])] = rng.choice(junk)
        else:
            metadata[key] = rng.choice(junk)
        try:
            tokenizer = Tokenizer(folder_of(metadata))
        except CheckpointError as error:
            assert len(str(error).splitlines()) == 1
            refused += 1
        else:
            assert "🦩" in tokenizer.decode(tokenizer.encode(" <s> abc\0 🦩"))
    assert 0 < refused < 300


def ends_of(metadata):
    ids = folder_of(metadata).document("generation_config.json").values["eos_token_id"]
    return {metadata[TOKENS][token] for token in ids}


def test_gpt_oss_goes_on_after_the_end_of_a_message():
    harmony = [(piece, CONTROL) for piece in ("<|end|>", "<|return|>", "<|call|>", "<|start|>")]
    assert ends_of(small(harmony, pre="gpt-4o", eot_token_id=261)) == {"</s>", "<|return|>", "<|call|>"}
    assert ends_of(small(harmony[:1], pre="gpt-4o")) == {"</s>", "<|end|>"}  # as in Phi-4


def test_gpt_oss_takes_a_word_that_is_a_piece_as_it_stands():
    metadata = small(pre="gpt-4o")
    assert pieces(metadata | {"general.architecture": "gpt-oss"}, "abc") == ["abc"] != pieces(metadata, "abc")


def test_qwen35_keeps_marks_within_their_words():
    def words(pre):
        return pieces(small([("aÌ", NORMAL)], pre=pre, merges=["a Ì"]), "a\u0332")

    assert (words("qwen35"), words("qwen2")) == (["aÌ", "²"], ["a", "Ì", "²"])


def test_gemma4_merges_as_listed_and_stops_at_its_markers():
    extra = [("<turn|>", CONTROL), ("<|tool_response>", USER_DEFINED), ("<|channel>", USER_DEFINED), ("▁", NORMAL)]
    metadata = small(extra + [(f"<0x{byte:02X}>", 6) for byte in range(256)], model="gemma4", merges=["b c", "a b"])
    assert pieces(metadata, "abc ab\n<|channel>") == ["<s>", "a", "bc", "▁", "ab", "<0x0A>", "<|channel>"]
    assert pieces(metadata | tokenizer_keys(add_bos_token=False), "a") == ["<s>", "a"]  # as the first files have it
    assert ends_of(metadata) == {"</s>", "<turn|>", "<|tool_response>"}
    tokenizer = Tokenizer(folder_of(metadata))
    assert tokenizer.decode(tokenizer.encode(" a\n<|channel>")) == " a\n"


@pytest.mark.long
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"])
def test_a_real_vocabulary_through_llama_cpp_s_converter(tmp_path, model):
    original = tmp_path / "original"
    for name in "config.json", "tokenizer.json", "tokenizer_config.json":
        hf_hub_download(model, name, local_dir=original)
    metadata = read_header(convert(original, tmp_path / "m.gguf", "--vocab-only")).metadata.values
    ours, theirs = Tokenizer(folder_of(metadata)), Tokenizer(Folder(original))
    for text in mixtures([" Việt", "getUserName", "<|im_end|>", "<think>"]):
        assert ours.encode(text) == theirs.encode(text)


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "phi-3", "llama-bpe", "qwen2", "gpt-2", "refact", "starcoder"),
        *("deepseek-coder", "deepseek-llm", "falcon", "mpt", "command-r", "qwen35", "gemma-4", "bert-bge"),
    ],
)
def test_the_vocabularies_that_come_with_llama_cpp(name, monkeypatch):
    """Each has texts beside it, and the ids that the original tokenizer gave them."""
    if "LLAMA_CPP" not in os.environ:
        pytest.skip("LLAMA_CPP does not name llama.cpp's source tree")
    if name == "qwen35":  # These ids are for accents that were left apart, which the original would compose.
        monkeypatch.setitem(SPLITTINGS, name, replace(SPLITTINGS[name], composes=False))
    path = Path(os.environ["LLAMA_CPP"]) / f"models/ggml-vocab-{name}.gguf"
    metadata = read_header(path).metadata.values
    folder = folder_of(metadata)
    tokenizer = Tokenizer(folder)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(NEXT_TEXT).split(NEXT_TEXT)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        ids = list(map(int, line.split()))
        assert tokenizer.encode(text, add_special_tokens=False) == ids
        assert name == "bert-bge" or tokenizer.decode(ids) == text
    if name == "bert-bge":  # It forgets case and white space, and no grammar is used with it.
        return
    if name == "gemma-4":
        assert ends_of(metadata) == {"<eos>", "<turn|>", "<|tool_response>"}
    prefix = " " if metadata["tokenizer.ggml.model"] == "llama" else ""
    if prefix:
        scoreless = Tokenizer(folder_of(metadata | tokenizer_keys(scores=[-1000.0] * len(metadata[TOKENS]))))
        assert list(map(scoreless.encode, texts)) == list(map(tokenizer.encode, texts))
    assert_grammars_see_the_bytes(folder, len(metadata[TOKENS]), texts, prefix)

"""Checkpoints that have vocab.txt, or vocab.json and merges.txt, and no tokenizer.json."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from hotloop import LLM, SamplingParams
from hotloop.config import EngineOptions
from hotloop.core.errors import CheckpointError
from hotloop.core.json_config import Folder
from hotloop.loader.overrides import overlaid
from hotloop.structured_output.matcher import GrammarBackend
from hotloop.tokenizer.tokenizer import Tokenizer
from hotloop.weights.cache.fingerprint import model_fingerprint
from hotloop.weights.hub import resolve

from support.checkpoints import GPT2
from support.vocabularies import mixtures

PIECES = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n\u2028\ncafe\nCafé\n##s\n"
NUMBERED = {"added_tokens_decoder": {"0": {"content": "new word", "normalized": True, "special": False}}}
ORACLE = """
import json, sys
from transformers import AutoTokenizer
folders, texts = json.load(sys.stdin)
found = []
for tokenizer in map(AutoTokenizer.from_pretrained, folders):
    found.append([tokenizer(texts).input_ids, tokenizer("a b", "c").input_ids])
print(json.dumps(found))
"""


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return Folder(folder)


def bert(folder, **settings):
    files = {"vocab.txt": PIECES, "config.json": {"model_type": "distilbert"}, "tokenizer_config.json": settings}
    return write(folder, files)


def byte_level_files():
    model = json.loads(Path(hf_hub_download(GPT2, "tokenizer.json")).read_text())["model"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    return {"vocab.json": model["vocab"], "merges.txt": "\n".join(["#version: 0.2", *merges, ""])}


def test_the_settings_apply(tmp_path):
    assert Tokenizer(bert(tmp_path)).encode_pair("Cafés", "[MASK]?") == ([2, 6, 8, 3, 4, 1, 3], [0] * 4 + [1] * 3)
    assert Tokenizer(bert(tmp_path, do_lower_case=False, cls_token="[PAD]")).encode("Cafés") == [0, 7, 8, 3]
    write(tmp_path, {"vocab.txt": PIECES.replace("\n", "\r\n"), "added_tokens.json": {"b c": 10, "a b": 9}})
    assert Tokenizer(Folder(tmp_path)).encode("b c Café a b") == [0, 10, 7, 9, 3]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}}, "Tokenizer' is not supported; write"),
        ({"config.json": {"model_type": "llama"}}, "no file names a tokenizer class"),
        ({"config.json": {"model_type": "gpt2"}, "vocab.json": {"a": 0}}, "merges.txt is missing"),
        ({"config.json": {"model_type": "gpt2"}, "vocab.json": {"a": "b"}, "merges.txt": ""}, "not a usable tokenizer"),
        ({"vocab.txt": ""}, r"vocab.txt lacks '\[UNK\]'"),
        ({"tokenizer_config.json": {"sep_token": 3}}, "content must be a string"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"x": {}}}}, "keys must be token ids"),
    ],
)
def test_what_cannot_be_built_is_refused(files, problem, tmp_path):
    bert(tmp_path)
    with pytest.raises(CheckpointError, match=problem):
        Tokenizer(write(tmp_path, files))


def test_the_fingerprint_covers_the_vocabulary_only_where_it_is_used(tmp_path):
    def with_each():
        return {model_fingerprint(write(tmp_path, {"vocab.txt": text}), [], "q8") for text in "ab"}

    assert len(with_each()) == 2
    write(tmp_path, {"tokenizer.json": "{}"})
    assert len(with_each()) == 1


def test_another_folder_s_vocabulary_replaces_a_tokenizer(tmp_path):
    own = write(tmp_path / "model", {"tokenizer.json": "{}", "vocab.txt": "", "config.json": {"model_type": "bert"}})
    options = EngineOptions(tokenizer=str(bert(tmp_path / "other").path))
    assert Tokenizer(overlaid(own, options)).encode("cafe") == [2, 6, 3]


@pytest.mark.long
def test_each_class_gives_transformers_ids(tmp_path):
    if not (python := os.environ.get("LLAMA_CPP_PYTHON")):
        pytest.skip("set LLAMA_CPP_PYTHON to a Python that has transformers")
    models = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
    uncased, mpnet = ({"vocab.txt": Path(hf_hub_download(model, "vocab.txt")).read_text()} for model in models)
    gpt2 = byte_level_files()
    angled = {piece: 50257 + n for n, piece in enumerate(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])}
    roberta = gpt2 | {"vocab.json": gpt2["vocab.json"] | angled}
    legacy = {"added_tokens.json": {"new word": 30522, "<x>": 30523}}
    legacy["special_tokens_map.json"] = {"additional_special_tokens": ["<x>"], "cls_token": "[unused5]"}
    cases = [
        ("bert", uncased, {}),
        ("bert", uncased | legacy, {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}),
        ("distilbert", uncased, {"strip_accents": False, **NUMBERED}),
        ("mpnet", mpnet, {}),
        ("roberta", roberta, {}),
        ("roberta", roberta, {"add_prefix_space": True}),
        ("gpt2", gpt2, {}),
        ("gpt2", gpt2, {"add_bos_token": True, "pad_token": "<x>"}),
        ("qwen2", gpt2, NUMBERED),
    ]
    folders = [
        write(tmp_path / str(n), {**files, "config.json": {"model_type": family}, "tokenizer_config.json": settings})
        for n, (family, files, settings) in enumerate(cases)
    ]
    texts = mixtures([*angled, " <mask>", "[MASK]", "[SEP]", "<|endoftext|>", "<x>", "New word", "new word"])
    job, env = json.dumps([[str(own.path) for own in folders], texts]), os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([python, "-c", ORACLE], input=job, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    for folder, (singles, pair) in zip(folders, json.loads(done.stdout), strict=True):
        tokenizer = Tokenizer(folder)
        for text, ids in zip(texts, singles, strict=True):
            assert tokenizer.encode(text) == ids, (folder.path.name, text)
        assert tokenizer.encode_pair("a b", "c")[0] == pair, folder.path.name


@pytest.mark.long
def test_a_language_model_generates_as_with_its_tokenizer_json(tmp_path):
    folder = write(tmp_path, byte_level_files())
    for name in "config.json", "model.safetensors":
        (tmp_path / name).symlink_to(resolve(GPT2, print) / name)

    def answer(model):
        with LLM(model, quantization="none") as llm:
            return llm.generate("Déjà vu is", SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].text

    assert answer(tmp_path) == answer(GPT2)
    assert GrammarBackend(folder, 50257, 50257, [50256]).tokenizer.tokenize_str("Hello world") == [15496, 995]


@pytest.mark.long
def test_a_real_classifier_has_only_vocab_txt():
    with LLM("distilbert/distilbert-base-uncased-finetuned-sst-2-english") as llm:
        liked, disliked = llm.classify(["I loved it.", "It was awful."])
    assert liked.outputs.probs[1] > 0.99 and disliked.outputs.probs[0] > 0.99

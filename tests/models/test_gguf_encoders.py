"""GGUF files of embedders, rerankers and classifiers, against the checkpoints that they were converted from."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hotloop import LLM
from hotloop.chat.template import ChatTemplate
from hotloop.core.errors import CheckpointError, InputError
from hotloop.core.json_config import Folder, JsonConfig
from hotloop.loader.checkpoint import open_checkpoint
from hotloop.loader.pooling_files import read_pooling
from hotloop.tokenizer.tokenizer import Tokenizer
from hotloop.weights.gguf.architectures import registry
from hotloop.weights.gguf.header import read_header
from hotloop.weights.gguf.vocabulary import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from hotloop.weights.hub import resolve
from hotloop.weights.quant.ggml import ggml_method
from hotloop.weights.tensors import StoredTensor

from support.encoders import QUERY, TEXTS, write_encoder
from support.ggufs import convert
from support.vocabularies import TEXTS as SCRIPTS
from support.vocabularies import folder_of, mixtures, tokenizer_keys

MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
GRANITE = "ibm-granite/granite-embedding-small-english-r2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The converter knows a unigram vocabulary only in XLM-RoBERTa, and with no padding token it keeps all positions.
CHANGES = {MULTILINGUAL: {"architectures": ["XLMRobertaModel"], "pad_token_id": None}}
SENTENCES = [*SCRIPTS[2:-1], "It rained all day. " * 18]
NOMIC_RELEASE = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
NOMIC_RELEASE |= dict.fromkeys(["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"], False)
NOMIC_RELEASE |= {"rotary_emb_interleaved": False, "rotary_emb_scale_base": None}
TINY = {  # with what a GGUF file has no key for, or the converter insists on
    "bert": {},
    "roberta": {"architectures": ["RobertaModel"]},
    "xlm-roberta": {},
    "xlm-roberta-reranker": {},
    "distilbert-classifier": {"problem_type": None},
    "nomic_bert": NOMIC_RELEASE,
    "modernbert-classifier": {"global_attn_every_n_layers": 2},
    "qwen3": {},
    "gemma3": {"query_pre_attn_scalar": 20, "layer_types": ["sliding_attention"] * 2},
}
QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
    "{{ messages[0].content }}\n<Query>: {{ messages[1].content }}\n<Document>: {{ messages[2].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def rows(results):
    return np.array([own.outputs.data for own in results])


def edit_tensors(folder, change):
    """`change` gives each tensor's new name, or None to drop it."""
    tensors = load_file(path := folder / "model.safetensors")
    path.unlink()
    save_file({change(name): values for name, values in tensors.items() if change(name)}, path)


def tiny_gguf(folder, *options):
    """The converter knows only published tokenizers, so the file carries the checkpoint's own."""
    text = (folder / "tokenizer.json").read_text()
    pieces = list(json.loads(text)["model"]["vocab"])
    keys = tokenizer_keys(model="llama", tokens=pieces, scores=[0.0] * len(pieces))
    copy = shutil.copytree(folder, folder.with_name("copy"))
    if "nomic" in (folder / "config.json").read_text():
        (copy / "tokenizer.json").write_text('{"model": {"type": "WordPiece"}}')
    return convert(copy, folder.with_name("m.gguf"), *options, vocabulary=keys | {"tokenizer.huggingface.json": text})


def real_copy(model, folder):
    shutil.copytree(resolve(model, print), folder, copy_function=lambda old, new: Path(new).symlink_to(old))
    config = json.loads((path := folder / "config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(config | CHANGES.get(model, {})))
    return folder


def quantised(path):
    if not (tool := os.environ.get("LLAMA_QUANTIZE")):
        pytest.skip("set LLAMA_QUANTIZE to llama.cpp's llama-quantize")
    subprocess.run([tool, path, other := path.with_name("q8.gguf"), "Q8_0", "1"], check=True, capture_output=True)
    return other


@pytest.mark.long
@pytest.mark.parametrize("name", TINY)
def test_the_converter_s_file_is_the_same_model(name, tmp_path):
    folder = write_encoder(name, tmp_path / "original", **TINY[name])
    if name == "roberta":
        edit_tensors(folder, lambda name: None if name.startswith("lm_head") else name)
    options = ["--sentence-transformers-dense-modules"] * (name == "gemma3")
    path = tiny_gguf(folder, *options)
    if "xlm" in name:  # The file has no prompts.
        (folder / "config_sentence_transformers.json").unlink()

    def answers(model):
        with LLM(model, quantization="none") as llm:
            if "reranker" in name:
                return rows(llm.score(QUERY, TEXTS, use_activation=False))
            return rows(llm.classify(TEXTS) if "classifier" in name else llm.embed(TEXTS, use_activation=True))

    assert np.array_equal(answers(path), answers(folder))
    assert open_checkpoint(str(path)).pooling.labels == open_checkpoint(str(folder)).pooling.labels


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3-reranker", "qwen3-untied-reranker"])
def test_qwen3_s_reranker_uses_the_template_in_its_file(name, tmp_path):
    folder = write_encoder(name, tmp_path / "original", max_position_embeddings=1024)
    (folder / "README.md").write_text("# Qwen3-Reranker")
    (folder / "1_LogitScore/config.json").write_text('{"true_token_id": 4, "false_token_id": 5}')
    documents = [*TEXTS, "{query} {{ 1 }} </s>"]
    options = {"quantization": "none", "max_model_len": 1024}
    with pytest.raises(InputError, match="lacks the head that generates"):
        LLM(path := tiny_gguf(folder), pooling="none")
    with LLM(path, **options) as llm, LLM(folder, chat_template=QWEN3_TEMPLATE, **options) as original:
        for asked in {}, {"instruction": "judge it."}:
            found = llm.score(QUERY, documents, **asked)
            expected = original.score(QUERY, documents, **{"instruction": QWEN3_INSTRUCTION} | asked)
            assert found == expected and len(np.unique(rows(found))) == len(documents)


@pytest.mark.long
@pytest.mark.parametrize("model", [MINILM, MULTILINGUAL, GRANITE, DISTILBERT])
def test_a_real_vocabulary_gives_the_original_s_ids(model, tmp_path):
    path = convert(real_copy(model, tmp_path / "original"), tmp_path / "m.gguf", "--vocab-only")
    ours, original = Tokenizer(folder_of(read_header(path).metadata.values)), Tokenizer(Folder(resolve(model, print)))
    assert ours.vocabulary() == original.vocabulary()
    added = [token.content for token in original.added_tokens().values()]
    for text in mixtures([*added[:40], "   " + added[-1], "##ing", "▁", "x" * 101], count=1000):
        assert ours.encode(text) == original.encode(text), text
    ids, segments = ours.encode_pair(QUERY, TEXTS[0])
    assert ids == original.encode_pair(QUERY, TEXTS[0])[0] and any(segments) == (model == MINILM)


@pytest.mark.long
@pytest.mark.parametrize("model", [MINILM, MULTILINGUAL, GRANITE])
def test_a_real_embedder_gives_the_original_s_vectors(model, tmp_path):
    path = convert(real_copy(model, tmp_path / "original"), tmp_path / "m.gguf", "--outtype", "f16", vocabulary={})
    with LLM(model, quantization="none") as llm:
        expected = rows(llm.embed(SENTENCES, use_activation=True))
    for file, least in {path: 0.99999, quantised(path): 0.999}.items():
        with LLM(file) as llm:
            cosines = (rows(llm.embed(SENTENCES)) * expected).sum(1)
        assert cosines.min() >= least


@pytest.mark.long
def test_a_real_reranker_needs_the_layer_that_the_converter_drops(tmp_path):
    folder = real_copy(MARCO, tmp_path / "original")
    with pytest.raises(CheckpointError, match="only one of its two layers"):
        open_checkpoint(str(convert(folder, tmp_path / "cut.gguf", vocabulary={})))
    edit_tensors(folder, lambda name: name.replace("bert.pooler", "classifier"))
    path = convert(folder, tmp_path / "m.gguf", "--outtype", "f16", vocabulary={})
    with LLM(MARCO, quantization="none") as llm:
        expected = rows(llm.score("Did it rain?", SENTENCES))
    for file, most in {path: 0.005, quantised(path): 0.1}.items():  # These logits span 13.
        with LLM(file) as llm:
            errors = np.abs(rows(llm.score("Did it rain?", SENTENCES, use_activation=False)) - expected)
        assert errors.max() <= most


def opened(architecture, keys=(), shapes=(), others=()):
    """Returns the virtual files of a header that has those keys and tensors."""
    usual = {"embedding_length": 8, "attention.head_count": 2, "feed_forward_length": 8, "block_count": 4}
    usual |= {"context_length": 64, "attention.layer_norm_epsilon": 1e-12, "attention.layer_norm_rms_epsilon": 1e-6}
    values = {f"{architecture}.{key}": value for key, value in (usual | dict(keys)).items()}
    metadata = JsonConfig({"general.architecture": architecture, **values, **dict(others)}, "m.gguf")
    shapes = {"token_embd.weight": (5, 8), **dict(shapes)}
    tensors = {name: StoredTensor(name, Path("m.gguf"), 0, 0, ggml_method("F32"), own) for name, own in shapes.items()}
    return Folder(Path("m.gguf"), registry.convert(metadata, tensors)[0])


HEAD, YES_NO = {"cls.weight": (8, 8), "cls.output.weight": (2, 8)}, {"cls.output.weight": (2, 8)}
RANK = {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]}


@pytest.mark.parametrize(
    ("architecture", "keys", "modes"),
    [
        ("bert", {}, ("mean",)),
        ("nomic-bert", {"pooling_type": 2}, ("cls",)),
        ("gemma-embedding", {}, ("mean",)),
        ("llama", {"pooling_type": 3}, ("last",)),
    ],
)
def test_the_pooling_comes_from_the_file(architecture, keys, modes):
    pooling = read_pooling(opened(architecture, keys))
    assert pooling.modes == modes and pooling.normalize


def test_a_decoder_with_no_pooling_generates():
    assert read_pooling(opened("qwen3", {"pooling_type": 0})) is None


def test_a_head_makes_a_classifier_whatever_the_pooling():
    assert read_pooling(opened("bert", {"classifier.output_labels": ["a", "b"]}, HEAD)).labels == ("a", "b")
    assert read_pooling(opened("bert", {"pooling_type": 2}, HEAD | {"cls.output.weight": (8,)})).labels == ("LABEL_0",)


@pytest.mark.parametrize(
    ("architecture", "keys", "shapes", "problem"),
    [
        ("bert", {"attention.causal": True}, {}, "bert.attention.causal is true"),
        ("bert", {"pooling_type": 5}, {}, "bert.pooling_type must be"),
        ("bert", {"pooling_type": 4}, {}, "tensor cls.output.weight is missing"),
        ("bert", {"classifier.output_labels": ["a"]}, HEAD, "must name each of the 2 rows"),
        ("bert", {"classifier.activation": "silu"}, HEAD, "only tanh"),
        ("bert", {}, YES_NO, "only one of its two layers"),
        ("nomic-bert", {"moe_every_n_layers": 2}, {}, "moe_every_n_layers is 2"),
        ("modern-bert", {"decision.block_count": 2}, {}, "decision.block_count is 2"),
        ("qwen3", {"pooling_type": 1, "attention.causal": False}, {}, "attention.causal is False"),
        ("qwen3", RANK | {"classifier.output_labels": ["no", "yes"]}, YES_NO, "must be yes and no"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(architecture, keys, shapes, problem):
    with pytest.raises(CheckpointError, match=problem):
        opened(architecture, keys, shapes)


def wordpiece(**fields):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁cafe", "▁Café", "▁Cafe", "s", "▁new word"]
    usual = {"model": "bert", "tokens": tokens, "token_type": [NORMAL] * 8 + [USER_DEFINED], "unknown_token_id": 1}
    return tokenizer_keys(**usual | fields)


def test_a_rerank_template_is_text_and_never_jinja():
    template = '{{ 1 }} "\\n {% x %}\n🦩{document}|{query}\n'
    files = opened("qwen3", RANK, YES_NO, {"tokenizer.chat_template.rerank": template})
    messages = [{"role": "query", "content": "{document}"}, {"role": "document", "content": ""}]
    rendered = ChatTemplate(files, Tokenizer(folder_of(wordpiece()))).render(messages)
    assert rendered == '{{ 1 }} "\\n {% x %}\n🦩|{document}\n'


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({}, 4),
        ({"normalizer.lowercase": False}, 5),
        ({"normalizer.lowercase": False, "normalizer.strip_accents": True}, 6),
    ],
)
def test_wordpiece_follows_the_file_s_normaliser(fields, word):
    assert Tokenizer(folder_of(wordpiece(**fields))).encode("Cafés new word ?") == [2, word, 7, 8, 1, 3]


def test_only_a_model_with_two_segments_gets_the_second():
    for count, second in (1, 0), (2, 1):
        pair = Tokenizer(folder_of(wordpiece(token_type_count=count))).encode_pair("cafe", "cafe")
        assert pair == ([2, 4, 3, 4, 3], [0, 0, 0, second, second])


def unigram(**fields):
    tokens, types = ["<s>", "</s>", "<unk>", "▁", "a", "▁a"], [CONTROL, CONTROL, UNKNOWN, *[NORMAL] * 3]
    usual = {"model": "t5", "tokens": tokens, "token_type": types, "scores": [-1.0] * 6}
    return tokenizer_keys(**usual | fields, bos_token_id=0, eos_token_id=1) | {"general.architecture": "bert"}


@pytest.mark.parametrize(
    ("prefix", "removes", "ids"),
    [(True, True, [5, 5]), (False, True, [4, 5]), (True, False, [5, 3, 5, 3])],
)
def test_unigram_treats_spaces_as_the_file_says(prefix, removes, ids):
    tokenizer = Tokenizer(folder_of(unigram(add_space_prefix=prefix, remove_extra_whitespaces=removes)))
    assert tokenizer.encode(" a  a ") == [0, *ids, 1]


def test_a_pair_has_roberta_s_two_separators_unless_the_file_says_otherwise():
    assert Tokenizer(folder_of(unigram())).encode_pair("a", "a") == ([0, 5, 1, 1, 5, 1], [0] * 6)
    assert Tokenizer(folder_of(unigram(add_sep_token=False))).encode_pair("a", "a")[0] == [0, 5, 1, 5, 1]


@pytest.mark.parametrize("table", [[0] * 1000, [0, 4, 0, 0, 1], "text", []])
def test_a_damaged_normaliser_is_refused(table):
    with pytest.raises(CheckpointError, match="precompiled_charsmap is damaged"):
        folder_of(unigram(precompiled_charsmap=table))

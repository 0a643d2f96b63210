"""Embedders, rerankers and classifiers, on tiny checkpoints that sentence-transformers and transformers wrote."""

import json

import numpy as np
import pytest

from hotloop import LLM, SamplingParams
from hotloop.core.errors import InputError
from hotloop.models import registry

from support.accuracy import refusal
from support.checkpoints import TOKENS, write_family
from support.encoders import ENCODERS, TEXTS, WRITTEN, answers, outputs_of, write_encoder
from support.families import edit_tensors
from support.suites import quick

POOLING, SETTINGS, WHOLE = "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"
TOP = SamplingParams(max_tokens=1, temperature=0, logprobs=5)


def check(folder, expected, **options):
    """Float16 KV rounds to 11 bits. Each result may be off by two such steps of the largest number in it."""
    with LLM(folder, quantization="none", **options) as llm:
        for call, values in expected.items():
            size = 1 if call in ("score", "classify") else np.abs(values).max(1, keepdims=True)
            assert (np.abs(answers(llm, call) - values) / size).max() <= 2 * 2.0**-11, call


def test_every_family_has_a_checkpoint():
    types = {json.loads((WRITTEN / name / "config.json").read_text())["model_type"] for name in ENCODERS}
    assert types >= registry.ENCODERS.keys()


@pytest.mark.parametrize("name", quick(ENCODERS, "bert-reranker"))
def test_each_model_matches_its_reference(name):
    check(WRITTEN / name, outputs_of(name))


@pytest.mark.long
@pytest.mark.parametrize("name", ENCODERS)
def test_the_default_format_is_within_a_hundredth(name):
    with LLM(WRITTEN / name) as llm:
        for call, values in outputs_of(name).items():
            np.testing.assert_allclose(answers(llm, call), values, atol=0.01 * np.abs(values).max())


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("bert-modes", "q8"),
        ("mpnet", "q16"),
        ("mpnet", "q4"),
        ("modernbert-classifier", "q8"),
        ("qwen3-reranker", "q4"),
        ("gemma3", "q8"),
    ],
)
def test_batches_threads_and_fusion_change_no_bit(name, quantization):
    call = next(iter(outputs_of(name)))
    with LLM(WRITTEN / name, quantization=quantization, threads=3) as llm:
        together = answers(llm, call, TEXTS * 3)[-len(TEXTS) :]
    with LLM(WRITTEN / name, quantization=quantization, threads=1, fusion=False) as llm:
        np.testing.assert_array_equal(np.concatenate([answers(llm, call, [text]) for text in TEXTS]), together)


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    ["gpt2", "phi3-long", "mixtral", "qwen3_5", "gemma4", "gemma3-multimodal", "gpt_oss", "granitemoehybrid-mamba"],
)
def test_any_decoder_pools_the_rows_that_its_logits_come_from(tmp_path, name):
    """The vector of the last token, times the vocabulary's matrix, must rank the next tokens as generating does."""
    texts, tables = [TOKENS[:length] for length in (5, 100, 40)], {}
    folder = edit_tensors(write_family(name, tmp_path), tables.update)
    head = min(own for own in tables if own.endswith(("lm_head.weight", "embed_tokens.weight", "wte.weight")))
    with LLM(folder, quantization="none", pooling="last") as llm:
        logits = answers(llm, "embed", texts) @ np.float32(tables[head]).T
    with LLM(folder, quantization="none") as llm:
        for own, result in zip(logits, llm.generate([{"prompt_token_ids": own} for own in texts], TOP), strict=True):
            (likeliest,) = result.outputs[0].logprobs
            assert sorted(likeliest, key=lambda token: likeliest[token].rank) == np.argsort(-own)[:5].tolist()


def with_modules(folder, edit):
    edit(modules := json.loads((folder / "modules.json").read_text()))
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


@pytest.mark.long
def test_the_files_of_older_releases_of_sentence_transformers(tmp_path):
    modes = "lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token"
    switches = {f"pooling_mode_{mode}": True for mode in modes} | {"word_embedding_dimension": 36}
    folder = write_encoder("bert-modes", tmp_path, POOLING, ["pooling_mode", "embedding_dimension"], **switches)
    (folder / SETTINGS).write_text('{"max_seq_length": 300, "do_lower_case": true}')

    def older(modules):
        for module in modules:
            module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
        modules.append({"path": "2_Dropout", "type": "sentence_transformers.models.Dropout"})

    def older_tensors(tensors):
        for name in list(tensors):
            renamed = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
            tensors[renamed] = tensors.pop(name)
        tensors["embeddings.position_ids"] = np.arange(330)[None]

    check(edit_tensors(with_modules(folder, older), older_tensors), outputs_of("bert-modes"))
    with LLM(folder, quantization="none") as llm:
        np.testing.assert_array_equal(*answers(llm, "embed", ["YES, Very.", "yes, very."]))
        with pytest.raises(InputError, match="maximum context length is 300"):
            llm.embed("a" * 299)


NOMIC = {"n_embd": 36, "n_head": 3, "n_layer": 2, "n_inner": 21, "n_positions": 8192, "max_trained_positions": 330}
NOMIC |= {"layer_norm_epsilon": 1e-12, "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "prenorm": False}
NOMIC |= {"activation_function": "swiglu", "rotary_emb_scale_base": None, "rotary_scaling_factor": 2}
NEW_FIELDS = ["hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size", "rope_parameters"]
MODERNBERT = {"global_rope_theta": 900.0, "local_rope_theta": 50.0, "global_attn_every_n_layers": 2, "is_causal": False}
OLDER_CONFIGS = {
    "nomic_bert": ([*NEW_FIELDS, "head_dim", "hidden_act", "layer_norm_eps", "max_position_embeddings"], NOMIC),
    "modernbert": (["layer_types", "rope_parameters"], MODERNBERT),
    "gemma3": (["rope_parameters"], {"rope_theta": 9000.0, "rope_local_base_freq": 50.0, "is_causal": False}),
    "qwen3": ([], {"architectures": ["Qwen3ForCausalLM"]}),
}


@pytest.mark.long
@pytest.mark.parametrize("name", OLDER_CONFIGS)
def test_configs_as_the_models_were_released(tmp_path, name):
    without, changes = OLDER_CONFIGS[name]
    check(write_encoder(name, tmp_path, without=without, **changes), outputs_of(name))


@pytest.mark.long
def test_the_option_overrides_the_files(tmp_path):
    check(write_encoder("bert", tmp_path / "max", POOLING, pooling_mode="max"), outputs_of("bert"), pooling="mean")
    asking = write_encoder("qwen3-reranker", tmp_path / "rank")
    (asking / "modules.json").unlink()
    check(asking, outputs_of("qwen3-reranker"), pooling="rank")
    for name in "modernbert-reranker", "bert-reranker":  # The layers that make a score are left out.
        with LLM(WRITTEN / name, pooling="cls", quantization="none") as llm:
            vectors = answers(llm, "embed")
        assert vectors.shape == (len(TEXTS), 36)
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-6)


TEXT_OUTPUT = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
BAD_FIELDS = [
    ("bert", "config.json", {"position_embedding_type": "alibi"}, "position_embedding_type 'alibi' is not supported"),
    ("bert", "config.json", {"is_decoder": True}, "is_decoder is not supported"),
    ("bert", "config.json", {"is_causal": True}, "is_causal must be false"),
    ("bert", "config.json", {"num_attention_heads": 5}, "the hidden size (36) must be num_attention_heads (5) times"),
    ("bert", "config.json", {"hidden_act": "mish"}, "hidden_act 'mish' is not supported"),
    ("bert", "config.json", {"num_hidden_layers": 1}, "has no place"),
    ("bert", "config.json", {"type_vocab_size": 1}, "has shape"),
    ("bert-classifier", "config.json", {"id2label": {"0": "a", "1": "b"}}, "has shape [3, 36]"),
    ("roberta", "config.json", {"pad_token_id": 400}, "max_position_embeddings must be"),
    ("roberta", "config.json", {"architectures": ["RobertaForSequenceClassification"]}, "lacks tensor classifier"),
    ("mpnet", "config.json", {"relative_attention_num_buckets": 8}, "relative_attention_num_buckets must be"),
    ("nomic_bert", "config.json", {"moe_every_n_layers": 2}, "moe_every_n_layers of 2 is not supported"),
    ("nomic_bert", "config.json", {"rotary_emb_scale_base": 512}, "rotary_emb_scale_base of 512 is not supported"),
    ("modernbert-classifier", "config.json", {"classifier_pooling": "max"}, "classifier_pooling must be cls or mean"),
    ("qwen3", "config.json", {"is_causal": False}, "is_causal must be true"),
    ("bert", POOLING, {"pooling_mode": "median"}, "pooling_mode 'median' is not supported"),
    ("bert", POOLING, {"pooling_mode": []}, "pooling_mode [] is not supported"),
    ("bert", POOLING, {"pooling_mode_cls": True}, "'pooling_mode_cls' is not a field of a Pooling module"),
    ("bert", POOLING, {"include_prompt": "false"}, "include_prompt must be true or false"),
    ("bert", "2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name must be"),
    ("gemma3", "2_Dense/config.json", {"module_output_name": "other"}, "must be sentence_embedding or scores"),
    ("gemma3", "2_Dense/config.json", {"use_residual": True}, "use_residual is not supported"),
    ("gemma3", "2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "'torch.nn.Mish' is not supported"),
    ("gemma3", "2_Dense/config.json", {"out_features": 44}, "has shape [45, 36]"),
    ("qwen3-reranker", "1_LogitScore/config.json", {"true_token_id": 999}, "with the tokens (999, 5)"),
    ("bert", SETTINGS, {"max_seq_length": "128"}, "max_seq_length must be a whole number"),
    ("bert", SETTINGS, {"query_length": 32}, "query_length is not supported"),
    ("bert", SETTINGS, {"config_args": {"num_hidden_layers": 1}}, "move its fields into config.json"),
    ("bert", SETTINGS, {"transformer_task": "fill-mask"}, "transformer_task 'fill-mask' is not supported"),
    ("bert", SETTINGS, {"modality_config": TEXT_OUTPUT}, "method_output_name must be last_hidden_state"),
    ("bert", WHOLE, {"default_prompt_name": "title"}, "default_prompt_name is 'title', but prompts lacks it"),
    ("bert", WHOLE, {"prompts": {"query": 1}}, "query must be a string"),
    ("bert-reranker", WHOLE, {"activation_fn": "torch.nn.Tanh"}, "'torch.nn.Tanh' is not supported"),
]


@pytest.mark.parametrize(("name", "file", "changes", "message"), BAD_FIELDS, ids=[own[-1] for own in BAD_FIELDS])
def test_a_field_that_cannot_be_honoured_is_refused(tmp_path, name, file, changes, message):
    assert message in refusal(write_encoder(name, tmp_path, file, **changes))


BAD_MODULES = {
    "lists no Pooling module": lambda modules: modules.__delitem__(slice(1, None)),
    "must hold a list of modules": lambda modules: modules.append("Normalize"),
    "its first module must be a Transformer": lambda modules: modules.reverse(),
    "'Dense' is not supported there": lambda modules: modules.insert(2, modules.pop()),
    "'Router' is not supported": lambda modules: modules[1].update(type="sentence_transformers.Router", path="1_R"),
    "'custom.Pooling' is not supported": lambda modules: modules[1].update(type="custom.Pooling"),
    "is not the name of a folder": lambda modules: modules[1].update(path="../1_Pooling"),
    "1_Lost/config.json is missing": lambda modules: modules[1].update(path="1_Lost"),
}


@pytest.mark.parametrize("message", BAD_MODULES)
def test_a_list_of_modules_that_cannot_be_run_is_refused(tmp_path, message):
    assert message in refusal(with_modules(write_encoder("gemma3", tmp_path), BAD_MODULES[message]))


def test_a_dense_layer_with_pickled_weights_is_refused(tmp_path):
    dense = write_encoder("gemma3", tmp_path) / "2_Dense"
    (dense / "model.safetensors").rename(dense / "pytorch_model.bin")
    assert "convert them to safetensors" in refusal(tmp_path)


def test_a_model_that_looks_ahead_cannot_generate():
    assert "this one is an encoder" in refusal(WRITTEN / "bert", pooling="none")
    assert "use_bidirectional_attention must be false" in refusal(WRITTEN / "gemma3", pooling="none")
    assert "needs a classifier" in refusal(WRITTEN / "bert", pooling="rank")

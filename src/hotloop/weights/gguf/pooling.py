"""Turns what a GGUF file says of pooling, labels and reranking into the files that sentence-transformers would have."""

import json
import re
from dataclasses import replace
from typing import Any

from hotloop.weights.gguf.architecture import Config, Tensors
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.views import Strided

CLASSIFIER, _LABELS = "cls.output.weight", "classifier.output_labels"
_MODES, _RANK = {1: "mean", 2: "cls", 3: "lasttoken"}, 4  # by pooling_type, in which 0 stands for none
_RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
# These are the two places for texts in a rerank template, and the default instruction that Qwen3's spells out.
_PLACES = re.compile(r"(\{query\}|\{document\}|(?<=<Instruct>: )[^\n{]+)")


def classifier_fields(keys: Keys, tensors: Tensors) -> Config:
    """Returns the fields of config.json that make a model a classifier, or none if the file has no such head."""
    stated = keys.take(_LABELS)  # The converter copies labels even from a model that has no use for them.
    if CLASSIFIER not in tensors:
        return {}
    if len((weight := tensors[CLASSIFIER]).shape) == 1:  # llama-quantize writes a matrix of one row as a vector.
        tensors[CLASSIFIER] = replace(weight, shape=(1, *weight.shape))
    count = tensors[CLASSIFIER].shape[0]
    if stated is not None and (not isinstance(stated, list) or len(stated) != count):
        keys.fail(f"{_LABELS} must name each of the {count} rows of tensor {CLASSIFIER}")
    labels = {"id2label": dict(enumerate(stated))} if stated else {"num_labels": count}
    return {"architectures": ["ModelForSequenceClassification"], **labels}


def pooling_files(keys: Keys, tensors: Tensors, config: Config) -> dict[str, str]:
    """Returns the texts of modules.json and its companions, or none for a model that generates or classifies.

    The tensors of the modules get the names that the graph has for them.
    """
    kind = keys.get_int("pooling_type", 0, minimum=0, maximum=_RANK)
    if "architectures" in config:
        return {}
    if kind == _RANK:
        return _reranker_files(keys, tensors, config)
    if not kind and not config.get("use_bidirectional_attention"):
        return {}
    modules: list[tuple[str, Config]] = [("Pooling", {"pooling_mode": _MODES.get(kind, "mean")})]
    for stem in "dense_2", "dense_3":
        for key in f"{stem}_feat_in", f"{stem}_feat_out", "embedding_length_out":
            keys.take(key)  # The tensors' shapes decide.
        if weight := tensors.get(f"{stem}.weight"):
            fields = {"out_features": weight.shape[0], "bias": f"{stem}.bias" in tensors}
            modules.append(("Dense", fields | {"activation_function": "Identity"}))
            for ending in ("weight", "bias")[: 1 + fields["bias"]]:
                tensors[f"{len(modules)}_Dense.linear.{ending}"] = tensors.pop(f"{stem}.{ending}")
    return _module_files([*modules, ("Normalize", {})])  # No key says whether to, and llama.cpp's server always does.


def _reranker_files(keys: Keys, tensors: Tensors, config: Config) -> dict[str, str]:
    """Describes a decoder that scores by its logits for yes and no, which are all that a file keeps of its head."""
    if CLASSIFIER not in tensors:
        keys.fail(f"pooling_type is rank, but tensor {CLASSIFIER} is missing; convert the model again")
    if keys.take(_LABELS) != ["yes", "no"] or tensors[CLASSIFIER].shape != (2, config.get("hidden_size")):
        keys.fail(f"{_LABELS} must be yes and no, with a row of tensor {CLASSIFIER} for each")
    # A language model's head has a row for each token, so the two rows repeat. Only the first two are read.
    shape = tensors["token_embd.weight"].shape
    tensors["output.weight"] = tensors.pop(CLASSIFIER).viewed(Strided(2, 0, 2, 0), shape)
    files = _module_files([("LogitScore", {"true_token_id": 0, "false_token_id": 1})])
    if _RERANK_TEMPLATE in keys.metadata:
        files["chat_template.jinja"] = _as_jinja(keys.metadata.get_str(_RERANK_TEMPLATE))
        files["sentence_bert_config.json"] = json.dumps({"modality_config": {"message": {}}})
    return files


def _module_files(modules: list[tuple[str, Config]]) -> dict[str, str]:
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    files: dict[str, Any] = {"modules.json": listed}
    for number, (kind, fields) in enumerate(modules, 1):
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": f"{number}_{kind}"})
        files[f"{number}_{kind}/config.json"] = fields
    return {name: json.dumps(values) for name, values in files.items()}


def _as_jinja(template: str) -> str:
    """Rewrites a rerank template as a chat template for messages with the roles system, query and document."""
    expressions = []
    for number, part in enumerate(_PLACES.split(template)):
        literal = json.dumps(part, ensure_ascii=False)
        role = part[1:-1] if part.startswith("{") else "system"
        content = f"messages | selectattr('role', 'eq', '{role}') | map(attribute='content') | first"
        expressions.append(f"{content} | default({literal})" if number % 2 else literal)
    return "".join("{{ " + expression + " }}" for expression in expressions)

"""Reads how a model turns a text into one vector or a few scores, from the files that sentence-transformers writes."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hotloop.core.errors import CheckpointError, InputError, brief, reason
from hotloop.core.json_config import Folder, JsonConfig
from hotloop.kernels.epilogue import Activation
from hotloop.kernels.pool import PoolMode
from hotloop.models.layers.model import is_classifier, read_labels
from hotloop.models.pooling_config import Head, PoolingConfig, ScoreActivation
from hotloop.models.registry import ENCODERS
from hotloop.weights.snapshots import MODULES, is_module_folder

# These are in the order in which sentence-transformers joins them, each with the switch that its older files use.
_MODES: dict[str, tuple[PoolMode, str]] = {
    "cls": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("sqrt mean", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
_ACTIVATIONS: dict[str, Activation | None] = {"Identity": None, "Tanh": "tanh", "GELU": "gelu", "ReLU": "relu"}
_ACTIVATIONS["SiLU"] = "silu"
_SCORE_ACTIVATIONS: dict[str, ScoreActivation] = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_BY_PROBLEM: dict[str, ScoreActivation] = {"regression": "none", "multi_label_classification": "sigmoid"}
_UNSUPPORTED = "processing_kwargs", "query_length", "document_length", "query_expansion"
_POOLING_FIELDS = ["pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"]
_POOLING_FIELDS += [f"pooling_mode_{switch}" for _, switch in _MODES.values()]
_TASKS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits", "text-generation": "logits"}
_VECTOR = "sentence_embedding"  # Modules pass the pooled vector on under this name.


def read_pooling(folder: Folder, asked: str | None = None) -> PoolingConfig | None:
    """Returns None for a model that generates. `asked` is the option `pooling`, which overrides the files."""
    config = folder.document("config.json")
    is_encoder = config.get_str("model_type") in ENCODERS
    if asked == "none" and is_encoder:
        raise InputError("pooling of none is for a model that can generate, and this one is an encoder", "pooling")
    if asked == "none" or not (asked or is_encoder or MODULES in folder or is_classifier(config)):
        return None
    pooling = _with_modules(PoolingConfig(), folder)
    if asked == "rank":
        pooling = pooling if pooling.labels else _as_reranker(pooling, folder, config)
    elif asked:
        kept = pooling if pooling.modes and not pooling.labels else PoolingConfig(normalize=True)
        pooling = replace(kept, modes=(_MODES[asked.replace("last", "lasttoken")][0],))
    elif not (pooling.modes or pooling.labels):
        if MODULES in folder and not is_classifier(config):
            raise CheckpointError(f"{folder.source(MODULES)} lists no Pooling module; set pooling, to mean for example")
        pooling = _as_classifier(config) if is_classifier(config) else PoolingConfig(("mean",), normalize=True)
    return _with_settings(pooling, folder, config)


def _as_classifier(config: JsonConfig) -> PoolingConfig:
    padding = config.get_object("text_config").values.get("pad_token_id", config.values.get("pad_token_id"))
    return PoolingConfig(labels=read_labels(config), padding_token=padding if type(padding) is int else None)


def _as_reranker(pooling: PoolingConfig, folder: Folder, config: JsonConfig) -> PoolingConfig:
    """Reads a classifier as it is, and a language model by its answer of yes or no."""
    if is_classifier(config):
        return _as_classifier(config)
    from hotloop.tokenizer.tokenizer import Tokenizer

    tokenizer = Tokenizer(folder)
    yes, no = map(tokenizer.token_id, ("yes", "no"))
    if yes is None or no is None or config.get_str("model_type") in ENCODERS:
        raise InputError("pooling of rank needs a classifier, or a language model that can say yes or no", "pooling")
    return PoolingConfig(labels=("score",), answer_tokens=(yes, no), uses_template=True)


def _modules(folder: Folder) -> list[tuple[str, JsonConfig, str]]:
    """Lists each module after the transformer: its class, its config and its folder."""
    source, found = folder.source(MODULES), []
    try:
        listed: Any = json.loads(folder.text(MODULES)) if MODULES in folder else []
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{source} is not valid JSON: {reason(error)}") from error
    if not (isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)):
        raise CheckpointError(f"{source} must hold a list of modules")
    for index, entry in enumerate(JsonConfig(own, source) for own in listed):
        kind, path = entry.get_str("type"), entry.get_str("path", "")
        name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        if not index:
            if name != "Transformer" or path:
                entry.fail(f"its first module must be a Transformer in this folder, not {brief(kind)} in {brief(path)}")
        elif not is_module_folder(path):
            entry.fail(f"{brief(path)} is not the name of a folder in this one")
        else:
            is_needed = name in ("Pooling", "LogitScore", "Dense")
            found.append((name, folder.document(f"{path}/config.json", optional=not is_needed), path))
    return found


def _with_modules(pooling: PoolingConfig, folder: Folder) -> PoolingConfig:
    for name, config, path in _modules(folder):
        is_first = pooling == PoolingConfig()
        may_follow = bool(pooling.modes) and not (pooling.normalize or pooling.labels)
        if name == "Pooling" and is_first:
            pooling = PoolingConfig(_read_modes(config), config.get_bool("include_prompt", True))
        elif name == "LogitScore" and is_first:
            names = ["true_token_id", *(["false_token_id"] if "false_token_id" in config else [])]
            pooling = PoolingConfig(labels=("score",), answer_tokens=tuple(config.get_int(n, minimum=0) for n in names))
        elif name == "Dense" and may_follow:
            pooling = replace(pooling, heads=(*pooling.heads, head := _read_dense(config, path)))
            if _output_name(config, "scores") == "scores":
                pooling = replace(pooling, labels=tuple(f"LABEL_{n}" for n in range(head.outputs)))
        elif name == "LayerNorm" and may_follow:
            pooling = replace(pooling, heads=(*pooling.heads, Head(path)))
        elif name == "Normalize" and pooling.modes and not pooling.labels:
            _output_name(config)
            pooling = replace(pooling, normalize=True)
        elif name != "Dropout":
            supported = "Pooling, then Dense and LayerNorm, then Normalize; or LogitScore"
            raise CheckpointError(
                f"{folder.source(MODULES)}: {brief(name)} is not supported there; supported: {supported}"
            )
    return pooling


def _read_modes(config: JsonConfig) -> tuple[PoolMode, ...]:
    if unknown := [name for name in config.values if name not in _POOLING_FIELDS]:
        config.fail(f"{brief(unknown[0])} is not a field of a Pooling module; it has {', '.join(_POOLING_FIELDS)}")
    switched = [name for name, (_, switch) in _MODES.items() if config.get_bool(f"pooling_mode_{switch}", False)]
    given = config.values["pooling_mode"] if "pooling_mode" in config else switched or "mean"
    names = given if isinstance(given, list) else [given]
    if not 0 < len(names) <= len(_MODES) or not all(isinstance(name, str) and name in _MODES for name in names):
        config.fail(f"pooling_mode {brief(given)} is not supported; supported: {', '.join(_MODES)}")
    return tuple(_MODES[name][0] for name in names)


def _output_name(config: JsonConfig, *others: str) -> str:
    """Returns what a module calls its result. It must read the pooled vector, and replace it or give `others`."""
    for name, allowed in ("module_input_name", [_VECTOR]), ("module_output_name", [_VECTOR, *others]):
        if (stated := config.get_str(name, _VECTOR)) not in allowed:
            config.fail(f"{name} must be {' or '.join(allowed)}, not {brief(stated)}")
    return stated


def _read_dense(config: JsonConfig, path: str) -> Head:
    if config.get_bool("use_residual", False):
        config.fail("use_residual is not supported")
    activation = _torch_class(config, config.get_str("activation_function", "Tanh"), _ACTIVATIONS)
    return Head(path, config.get_int("out_features"), config.get_bool("bias", True), activation)


def _torch_class(config: JsonConfig, path: str, known: Mapping[str, Any]) -> Any:
    if (name := path.rpartition(".")[2]) not in known:
        config.fail(f"the activation {brief(path)} is not supported; supported: {', '.join(known)}")
    return known[name]


def _with_settings(pooling: PoolingConfig, folder: Folder, config: JsonConfig) -> PoolingConfig:
    """Adds the limit on length, the prompts, and what is done to scores."""
    own, whole = (
        folder.document(name, optional=True)
        for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    _check_transformer(own)
    stated = folder.document("tokenizer_config.json", optional=True).values.get("model_max_length")
    length = stated if type(stated) is int and 2 <= stated <= 2**24 else None  # A huge one stands for no limit.
    listed = whole.get_object("prompts")
    prompts = {name: listed.get_str(name, "") for name in listed.values}
    if (default := whole.get_str("default_prompt_name", "")) and default not in prompts:
        whole.fail(f"default_prompt_name is {brief(default)}, but prompts lacks it")
    return replace(
        pooling,
        activation=_score_activation(whole, config, len(pooling.labels)),
        max_length=own.get_int("max_seq_length", minimum=2) if "max_seq_length" in own else length,
        lowercase=own.get_bool("do_lower_case", False),
        uses_template=pooling.uses_template or "message" in own.get_object("modality_config"),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        dimensions=whole.get_int("truncate_dim") if "truncate_dim" in whole else None,
    )


def _check_transformer(own: JsonConfig) -> None:
    """Refuses the settings with which sentence-transformers would run the model in another way."""
    for name in _UNSUPPORTED:
        if own.values.get(name):
            own.fail(f"{name} is not supported")
    for name in "config_args", "config_kwargs":
        if own.get_object(name).values.keys() - {"trust_remote_code"}:
            own.fail(f"{name} is not supported; move its fields into config.json")
    if (task := own.get_str("transformer_task", "feature-extraction")) not in _TASKS:
        own.fail(f"transformer_task {brief(task)} is not supported; supported: {', '.join(_TASKS)}")
    for modality in map(own.get_object("modality_config").get_object, ("text", "message")):
        for name, usual in ("method", "forward"), ("method_output_name", _TASKS[task]):
            if name in modality and modality.values[name] != usual:
                modality.fail(f"{name} must be {usual}, not {brief(modality.values[name])}")


def _score_activation(whole: JsonConfig, config: JsonConfig, labels: int) -> ScoreActivation:
    places = (whole, "activation_fn"), (config.get_object("sentence_transformers"), "activation_fn")
    for place, name in (*places, (config, "sbert_ce_default_activation_function")):
        if name in place:
            stated: ScoreActivation = _torch_class(place, place.get_str(name), _SCORE_ACTIVATIONS)
            return stated
    return "sigmoid" if labels == 1 else _BY_PROBLEM.get(config.get_str("problem_type", ""), "softmax")

"""Gives a model's graph the head that its pooling config asks for, in place of the logits and the sampler."""

from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, activate, columns, join, layer_norm, pool, select
from hotloop.graph.ops import Tensor, parameters
from hotloop.graph.passes.fusion import untie
from hotloop.models.layers.encoder import dense
from hotloop.models.layers.model import Model
from hotloop.models.pooling_config import Head, PoolingConfig
from hotloop.weights.rules import drop, rename

# Checkpoints keep the heads of their pretraining, and of tasks that they are no longer used for.
_HEADS = ["pooler", "cls", "lm_head", "vocab_transform", "vocab_layer_norm", "vocab_projector", "head", "decoder"]
_HEADS += ["classifier", "pre_classifier", "score"]


def with_pooler(model: Model, pooling: PoolingConfig, config: JsonConfig) -> Model:
    """Returns the model with the output `pooled`, which has a row for each text."""
    output = _pooled(model, pooling, config)
    if "logits" in model.outputs and not pooling.answer_tokens:  # The vocabulary's matrix is now only looked up.
        embedding = next(own for own in parameters(output) if own.is_vocabulary)
        output = untie(output, embedding, replace(embedding, is_vocabulary=False, is_table=True))
    used = {parameter.name.partition(".")[0] for parameter in parameters(output)}
    unused = "|".join(name for name in _HEADS if name not in used and not (name == "lm_head" and pooling.answer_tokens))
    # A decoder that was saved without its head lacks the prefix of its tensors' names.
    prefix = [rename(r"^(?=(embed_tokens|layers|norm)\.)", "model.")] if "model" in used else []
    rules = *prefix, *model.rules, drop(rf"^({unused})\.")
    at_end = pooling.modes == ("last",) or (not pooling.modes and "logits" in model.outputs)
    return Model({"pooled": output}, model.context, rules, pools_last_token=at_end)


def _pooled(model: Model, pooling: PoolingConfig, config: JsonConfig) -> Tensor:
    hidden, logits = model.outputs["hidden"], model.outputs.get("logits")
    if tokens := pooling.answer_tokens:
        if not logits or max(tokens) >= logits.dim:
            config.fail(f"it describes no language model with the tokens {tokens}, whose logits are to be the score")
        return columns(logits, *(range(token, token + 1) for token in tokens))
    if not pooling.modes:
        return model.outputs.get("scores") or dense(select(hidden), Weights("score"), len(pooling.labels), bias=False)
    is_one_row = pooling.modes in (("cls",), ("last",))  # Then the last layer need compute no other.
    x = select(hidden) if is_one_row else join(*(pool(hidden, mode) for mode in pooling.modes))
    for head in pooling.heads:
        x = _head(x, head)
    return x


def _head(x: Tensor, head: Head) -> Tensor:
    if not head.outputs:
        return layer_norm(x, Weights(head.folder)["norm"], 1e-5)
    x = dense(x, Weights(head.folder)["linear"], head.outputs, head.bias)
    return activate(x, head.activation) if head.activation else x

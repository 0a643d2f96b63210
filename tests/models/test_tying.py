"""Checkpoints whose config ties the output matrix to the embedding, and which store both."""

import json

import numpy as np
import pytest

from hotloop.graph.ops import parameters
from hotloop.models.registry import build_model
from hotloop.weights import tying
from hotloop.weights.safetensors import open_safetensors

from support.accuracy import logprobs
from support.checkpoints import TOKENS, write_checkpoint

EMBEDDING = "model.embed_tokens.weight"


def store_head(change=0, dtype=None):
    """An edit that copies the embedding, and changes one of the copy's weights."""

    def edit(tensors):
        tensors[tying.HEAD] = tensors[EMBEDDING].astype(dtype or tensors[EMBEDDING].dtype)
        tensors[tying.HEAD][-2, 7] += change

    return edit


def has_own_head(folder):
    contents = open_safetensors(folder)
    model = build_model(contents.folder.document("config.json"))
    return tying.has_own_head(contents.tensors, parameters(model.outputs["logits"]))


@pytest.mark.parametrize("dtype", [None, np.float32])
@pytest.mark.parametrize("change", [0, 0.01])
def test_one_weight_makes_a_head_differ(tmp_path, monkeypatch, change, dtype):
    monkeypatch.setattr(tying, "_STRIP_BYTES", 1000)
    assert has_own_head(write_checkpoint(tmp_path, shards=2, edit=store_head(change, dtype))) == bool(change)


def test_the_matrices_are_compared_again_only_once_they_change(tmp_path, monkeypatch):
    compared, same_values = [], tying.same_values
    monkeypatch.setattr(tying, "same_values", lambda *pair: compared.append(pair) or same_values(*pair))
    write_checkpoint(tmp_path, edit=store_head())
    assert not has_own_head(tmp_path) and not has_own_head(tmp_path) and len(compared) == 1
    (tmp_path / "model.safetensors").rename(tmp_path / "old")
    write_checkpoint(tmp_path, edit=store_head(1))
    assert has_own_head(tmp_path) and has_own_head(tmp_path) and len(compared) == 2


@pytest.mark.parametrize("factor", [1, -2])
def test_a_stored_head_is_used_as_if_the_config_had_untied_it(tmp_path_factory, factor):
    def store(tensors):
        tensors[tying.HEAD] = tensors[EMBEDDING] * factor

    def scores(edit, tied=True):
        config = write_checkpoint(tmp_path_factory.mktemp("model"), edit=edit) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": tied}))
        return logprobs(config.parent, TOKENS[:20])

    assert np.array_equal(found := scores(store), scores(store, tied=False))
    assert np.array_equal(found, scores(lambda tensors: None)) == (factor == 1)

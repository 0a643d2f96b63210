"""Real embedders and a real reranker, with default settings, against sentence-transformers in float32."""

from pathlib import Path

import numpy as np
import pytest

from hotloop import LLM

from support.pooling import EMBEDDER, HARD_TEXTS, QUERY, REAL_EMBEDDERS, RERANKER, scores, vectors
from support.suites import quick


def reference(name):
    with np.load(Path(__file__).parent.parent / "reference/embeddings.npz") as outputs:
        return outputs[name].astype(np.float64)


@pytest.mark.parametrize("name", quick(REAL_EMBEDDERS, EMBEDDER))
def test_every_vector_matches(name):
    with LLM(name) as llm:
        ours, theirs = np.array(vectors(llm.embed(HARD_TEXTS, truncate_prompt_tokens=-1))), reference(name)
    lengths = np.linalg.norm([ours, theirs], axis=2)
    np.testing.assert_allclose(*lengths, rtol=2e-3)
    assert ((ours * theirs).sum(1) / lengths.prod(0)).min() >= 0.9999


def test_the_reranker_gives_the_same_order(reranker):
    ours, theirs = scores(reranker.score(QUERY, HARD_TEXTS, truncate_prompt_tokens=-1)), reference(RERANKER)
    np.testing.assert_allclose(ours, theirs, atol=0.02)
    assert list(np.argsort(ours)) == list(np.argsort(theirs))

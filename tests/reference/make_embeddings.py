"""Writes embeddings.npz: what sentence-transformers gives in float32 for some texts, on real models.

Run it in the environment of make_encoders.py: `python tests/reference/make_embeddings.py`.
"""

import sys
from pathlib import Path

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.pooling import HARD_TEXTS, QUERY, REAL_EMBEDDERS, RERANKER

outputs = {name: SentenceTransformer(name).float().encode(HARD_TEXTS).astype(np.float16) for name in REAL_EMBEDDERS}
outputs[RERANKER] = CrossEncoder(RERANKER).float().predict([(QUERY, text) for text in HARD_TEXTS])
np.savez_compressed(Path(__file__).with_name("embeddings.npz"), **outputs)

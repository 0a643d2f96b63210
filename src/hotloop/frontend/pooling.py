"""The front end of a model that does not generate: from texts to the engine's request, and from rows to results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop.abi.batch import Capacity
from hotloop.core import checks
from hotloop.core.errors import CheckpointError, InputError, brief
from hotloop.engine.request import EngineOutput, PoolingRequest
from hotloop.frontend.pooling_inputs import Encoded, PoolingInputs, Preparation
from hotloop.models.pooling_config import PoolingConfig
from hotloop.pooling_params import PoolingParams

Rows = NDArray[np.float32]
_DOCUMENT_PROMPTS = "document", "passage", "corpus"


class PoolingJob:
    """The inputs of one call on their way through the engine. `results` has a row for each, once all have come."""

    def __init__(self, inputs: list[Encoded], width: int, finish: Callable[[Rows], Rows]) -> None:
        self.inputs, self._width, self._finish = inputs, width, finish
        self._results: Rows | None = None
        self.num_done = 0
        self.pairs: Sequence[tuple[int, int]] | None = None  # If set, each result compares these two inputs.

    def request(self, priority: int = 0, tenant: bytes = b"") -> PoolingRequest:
        texts, second_starts, skips = ([own[field] for own in self.inputs] for field in range(3))
        priority = checks.integer("priority", priority, -(2**63), 2**63 - 1)
        return PoolingRequest(texts, second_starts, skips, priority, tenant)  # type: ignore[arg-type]

    @property
    def num_tokens(self) -> int:
        return sum(len(own.tokens) for own in self.inputs) // 4

    def receive(self, output: EngineOutput) -> int:
        """Takes the next rows, and returns how many they are."""
        rows = np.frombuffer(output.vectors, np.float32).reshape(-1, self._width)
        if not np.isfinite(rows).all():
            raise CheckpointError("the model's outputs are NaN or infinite; its weights or config may be damaged")
        finished = self._finish(rows)
        if self._results is None:
            self._results = np.empty((len(self.inputs), finished.shape[1]), np.float32)
        self._results[self.num_done : self.num_done + len(rows)] = finished
        self.num_done += len(rows)
        return len(rows)

    @property
    def results(self) -> Rows:
        rows = np.empty((0, 1), np.float32) if self._results is None else self._results
        if self.pairs is None:
            return rows
        return np.array([[(rows[a].astype(np.float64) * rows[b]).sum()] for a, b in self.pairs], np.float32)

    def tokens_of(self, index: int) -> bytes:
        """Returns the tokens behind one row of the results."""
        return b"".join(self.inputs[own].tokens for own in (self.pairs[index] if self.pairs else [index]))


class Pooler:
    """Prepares the calls of one model. What it does to a row of results never depends on the other rows."""

    def __init__(self, config: PoolingConfig, inputs: PoolingInputs, capacity: Capacity) -> None:
        self.config, self._inputs, self._width = config, inputs, capacity.pooled_width

    def embed(self, texts: Sequence[Any], params: PoolingParams, param: str, cut_to: int | None = None) -> PoolingJob:
        if self.config.labels:
            raise InputError("this model gives scores and no embeddings; use score, rerank or classify", "model")
        dimensions = checks.integer("dimensions", params.dimensions or self._dimensions, 1, self._width)
        normalize = self.config.normalize if params.use_activation is None else params.use_activation
        how = Preparation(params, param, self._prompt(params), cut_to)
        inputs = self._inputs.encode([(text,) for text in texts], how)
        finish = _normalized if normalize else lambda rows: rows
        return PoolingJob([*inputs], self._width, lambda rows: finish(rows[:, :dimensions]))

    def classify(self, texts: Sequence[Any], params: PoolingParams, param: str) -> PoolingJob:
        if not self.config.labels:
            raise InputError("this model gives embeddings and has no classes; use embed or score", "model")
        return self._scores([(text,) for text in texts], Preparation(params, param, self._prompt(params)))

    def score(
        self, queries: Sequence[Any], documents: Sequence[Any], params: PoolingParams, cut_to: int | None = None
    ) -> PoolingJob:
        """Scores one query against each document, or each query against its own. `cut_to` lets documents be cut."""
        if len(queries) not in (1, len(documents)):
            problem = f"there are {len(queries)} queries and {len(documents)} documents"
            raise InputError(f"{problem}; give one query, or one for each document", "queries")
        if len(labels := self.config.labels) > 1:
            raise InputError(f"this model has {len(labels)} classes, and a score needs one; use classify", "model")
        if not labels:
            return self._similarities(queries, documents, params, cut_to)
        pairs = [(queries[n % len(queries)], document) for n, document in enumerate(documents)]
        return self._scores(pairs, Preparation(params, "documents", self._prompt(params), cut_to))

    def _scores(self, inputs: Sequence[tuple[Any, ...]], how: Preparation) -> PoolingJob:
        if how.params.dimensions is not None:
            raise InputError("dimensions is for embeddings, and this model gives scores", "dimensions")
        activation = "none" if how.params.use_activation is False else self.config.activation

        def finish(rows: Rows) -> Rows:
            logits = rows[:, :1] - rows[:, 1:] if len(self.config.answer_tokens) == 2 else rows
            return np.array([*map(_ACTIVATIONS[activation], logits.tolist())], np.float32)

        return PoolingJob([*self._inputs.encode(inputs, how)], self._width, finish)

    def _similarities(
        self, queries: Sequence[Any], documents: Sequence[Any], params: PoolingParams, cut_to: int | None
    ) -> PoolingJob:
        """Scores with an embedder, by the cosine of the two vectors. Each side gets the model's prompt for it."""
        prompts, chosen = self.config.prompts, params.prompt_name is not None or params.instruction is not None
        query_prompt = self._prompt(params) if chosen or "query" not in prompts else prompts["query"]
        document_prompt = next((prompts[name] for name in _DOCUMENT_PROMPTS if name in prompts), None)
        job = self.embed(
            queries, replace(params, use_activation=True, prompt_name=None, instruction=query_prompt), "query"
        )
        for_documents = replace(params, prompt_name=None, instruction=document_prompt)
        job.inputs += self.embed(documents, for_documents, "documents", cut_to).inputs
        job.pairs = [(n % len(queries), len(queries) + n) for n in range(len(documents))]
        return job

    @property
    def _dimensions(self) -> int:
        return min(self.config.dimensions or self._width, self._width)

    def _prompt(self, params: PoolingParams) -> str:
        prompts = self.config.prompts
        if params.prompt_name is None:
            return self.config.default_prompt if params.instruction is None else params.instruction
        if params.prompt_name not in prompts:
            remedy = f"it has {', '.join(prompts)}" if prompts else "it lists none, so give instruction"
            raise InputError(f"this model has no prompt called {brief(params.prompt_name)}; {remedy}", "prompt_name")
        return prompts[params.prompt_name]


def _normalized(rows: Rows) -> Rows:
    exact = rows.astype(np.float64)
    return np.asarray(exact / np.maximum(np.sqrt(np.square(exact).sum(1, keepdims=True)), 1e-12), np.float32)


def _softmax(logits: list[float]) -> list[float]:
    weights = [math.exp(logit - max(logits)) for logit in logits]
    return [weight / math.fsum(weights) for weight in weights]


_ACTIVATIONS: dict[str, Callable[[list[float]], list[float]]] = {
    "none": list,
    "sigmoid": lambda logits: [_softmax([logit, 0.0])[0] for logit in logits],
    "softmax": _softmax,
}

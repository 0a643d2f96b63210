"""What the routes for embeddings, scores and classes share, and those of OpenAI, vLLM and llama-server."""

import base64
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

from hotloop.core import checks
from hotloop.core.errors import CheckpointError, InputError
from hotloop.engine.request import EngineOutput
from hotloop.frontend.pooling import Pooler, PoolingJob, Rows
from hotloop.frontend.pooling_calls import listed
from hotloop.pooling_params import PoolingParams
from hotloop.server.protocols.base import Protocol
from hotloop.server.protocols.body import Body
from hotloop.server.protocols.errors import Json, StatusError
from hotloop.server.protocols.pooling_fields import refused_on

Texts = str | list[int | str | list[int]]


def agreed(**values: Any) -> Any:
    """Returns the value of an option that has several names, or None if it was given under none of them."""
    given = {name: value for name, value in values.items() if value is not None}
    if len({*given.values()}) > 1:
        raise InputError(f"{' and '.join(given)} name the same option, but their values differ; keep one", [*given][-1])
    return next(iter(given.values()), None)


class PoolingBody(Body, kw_only=True):
    """The fields that all of these routes take."""

    priority: int = 0
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    normalize: bool | None = None  # This is an older name of `use_activation`.
    embd_normalize: Literal[-1, 2] | None = None  # This is llama-server's, where 2 is on and -1 is off.
    dimensions: int | None = None
    prompt_name: str | None = None
    instruction: str | None = None

    token_fields: ClassVar[Collection[str]] = "input", "content"

    @classmethod
    def refused(cls) -> Mapping[str, Sequence[object]]:
        return refused_on(cls.__struct_fields__)

    def settle(self) -> None:
        by_norm = None if self.embd_normalize is None else self.embd_normalize == 2
        self.use_activation = agreed(
            use_activation=self.use_activation, normalize=self.normalize, embd_normalize=by_norm
        )

    def one_of(self, *names: str) -> list[Any]:
        """Returns the entries of a field that has several names."""
        given = [value for name in names if (value := getattr(self, name)) is not None]
        if len(given) != 1:
            raise InputError(f"give exactly one of {', '.join(names)}", names[0])
        return listed(given[0])

    def params(self) -> PoolingParams:
        return PoolingParams(
            dimensions=self.dimensions,
            use_activation=self.use_activation,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            prompt_name=self.prompt_name,
            instruction=self.instruction,
        )


B = TypeVar("B", bound=PoolingBody)


class PoolingProtocol(Protocol[B]):
    """One request to a model that does not generate. Its answer is never a stream."""

    def _prepare(self) -> None:
        self.job = self.read(self.model.frontend.pooler)
        self.requests, self.prompt_tokens = [self.job.request(self.body.priority, self.tenant)], self.job.num_tokens

    @abstractmethod
    def read(self, pooler: Pooler) -> PoolingJob:
        """Checks and tokenises what the body asks for."""

    def counted(self, entries: list[Any], param: str) -> list[Any]:
        """Returns a field's entries, unless there are none or too many."""
        if not entries:
            raise InputError(f"{param} is empty; give at least one text", param)
        if len(entries) > (limit := self.model.limits.max_prompts):
            problem = f"{param} holds {len(entries)} entries, and the limit of --max-prompts is {limit}"
            raise InputError(f"{problem}; send several requests", param)
        return entries

    def take(self, position: int, output: EngineOutput) -> Iterator[Json]:
        try:
            self.job.receive(output)
        except CheckpointError as error:
            raise StatusError(500, str(error)) from None
        return iter(())

    def summary(self) -> str:
        return f"{len(self.job.inputs)} texts, {self.prompt_tokens} prompt tokens"

    def described(self) -> Json:
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        return {"id": self.id, "model": self.model.name, "system_fingerprint": self.model.fingerprint, "usage": usage}

    def meta(self, what: str, count: int) -> Json:
        """Returns Cohere's `meta`, whose warning lists those of the last `count` inputs that were cut."""
        cut = ", ".join(str(index) for index, own in enumerate(self.job.inputs[-count:]) if own.is_cut)
        warnings = [f"these {what} were cut to fit, counted from 0: {cut}"] if cut else []
        tokens = {"input_tokens": self.prompt_tokens}
        return {"tokens": tokens, "billed_units": tokens, "warnings": warnings}

    def as_list(self, entries: list[Json]) -> Json:
        data = [{"index": index, **entry} for index, entry in enumerate(entries)]
        return self.described() | {"object": "list", "created": self.created, "data": data}


def in_base64(rows: Rows) -> list[str]:
    return [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows]


class EmbeddingsBody(PoolingBody, kw_only=True):
    """The body of `/v1/embeddings`."""

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"


class EmbeddingsProtocol(PoolingProtocol[EmbeddingsBody]):
    """OpenAI's Embeddings API."""

    body_type, id_prefix = EmbeddingsBody, "embd-"

    def read(self, pooler: Pooler) -> PoolingJob:
        return pooler.embed(self.counted(listed(self.body.input), "input"), self.body.params(), "input")

    def response(self) -> Json:
        rows = self.job.results
        vectors = in_base64(rows) if self.body.encoding_format == "base64" else rows.tolist()
        return self.as_list([{"object": "embedding", "embedding": vector} for vector in vectors])


class NativeEmbeddingsBody(PoolingBody, kw_only=True):
    """The body of `/embedding`."""

    content: Texts | None = None
    input: Texts | None = None


class NativeEmbeddingsProtocol(PoolingProtocol[NativeEmbeddingsBody]):
    """llama-server's own route. As there, it normalises by default, and each vector is the only row of a matrix."""

    body_type, id_prefix = NativeEmbeddingsBody, "embd-"

    def read(self, pooler: Pooler) -> PoolingJob:
        body = self.body
        param = "content" if body.input is None else "input"
        params = replace(body.params(), use_activation=body.use_activation is not False)
        return pooler.embed(self.counted(body.one_of("content", "input"), param), params, param)

    def response(self) -> Any:
        return [{"index": index, "embedding": [vector]} for index, vector in enumerate(self.job.results.tolist())]


class ClassifyBody(PoolingBody, kw_only=True):
    """The body of `/classify`."""

    input: Texts


class ClassifyProtocol(PoolingProtocol[ClassifyBody]):
    """vLLM's Classification API."""

    body_type, id_prefix = ClassifyBody, "classify-"

    def read(self, pooler: Pooler) -> PoolingJob:
        self._labels = pooler.config.labels
        return pooler.classify(self.counted(listed(self.body.input), "input"), self.body.params(), "input")

    def response(self) -> Json:
        labels, rows = self._labels, self.job.results
        return self.as_list([{"label": labels[r.argmax()], "probs": r.tolist(), "num_classes": len(r)} for r in rows])


class ScoreBody(PoolingBody, kw_only=True):
    """The body of `/score`. vLLM has several names for each side."""

    queries: str | list[str] | None = None
    text_1: str | list[str] | None = None
    data_1: str | list[str] | None = None
    documents: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_2: str | list[str] | None = None
    items: str | list[str] | None = None
    max_tokens_per_doc: int = 0


class ScoreProtocol(PoolingProtocol[ScoreBody]):
    """vLLM's Score API."""

    body_type, id_prefix = ScoreBody, "score-"

    def read(self, pooler: Pooler) -> PoolingJob:
        body = self.body
        queries = body.one_of("queries", "text_1", "data_1")
        documents = body.one_of("documents", "text_2", "data_2", "items")
        cut_to = checks.integer("max_tokens_per_doc", body.max_tokens_per_doc, 0) or None
        return pooler.score(queries, self.counted(documents, "documents"), body.params(), cut_to)

    def response(self) -> Json:
        scores = [{"object": "score", "score": score} for (score,) in self.job.results.tolist()]
        return self.as_list(scores) | {"meta": self.meta("documents", len(scores))}

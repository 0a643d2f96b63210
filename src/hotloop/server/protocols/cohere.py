"""Cohere's Rerank and Embed APIs. Both cut a text that is too long, and here the answer's warnings say so."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from hotloop.core import checks
from hotloop.core.errors import InputError
from hotloop.frontend.pooling import Pooler, PoolingJob
from hotloop.server.protocols.errors import Json
from hotloop.server.protocols.pooling import PoolingBody, PoolingProtocol, agreed, in_base64

# An `input_type` picks the first of these prompts that the model lists.
_PROMPTS = {
    "search_query": ("search_query", "query"),
    "search_document": ("search_document", "document", "passage", "corpus"),
    "classification": ("classification", "Classification"),
    "clustering": ("clustering", "Clustering"),
}


class RerankBody(PoolingBody, kw_only=True):
    """The body of `/v1/rerank`, in the form that Cohere, Jina, vLLM and llama-server share."""

    query: str
    documents: str | list[str | dict[str, Any]]
    top_n: int = 0
    return_documents: bool = True
    rank_fields: list[str] = []
    max_tokens_per_doc: int = 0

    def text_of(self, document: str | dict[str, Any]) -> str:
        if isinstance(document, str):
            return document
        names = self.rank_fields or ["text"]
        if not all(isinstance(document.get(name), str) for name in names):
            raise InputError(f"each document must be text, or an object with text in {', '.join(names)}", "documents")
        return "\n".join(document[name] for name in names)


class RerankProtocol(PoolingProtocol[RerankBody]):
    """One request to put documents in order of their relevance to a query."""

    body_type, id_prefix = RerankBody, "rerank-"

    def read(self, pooler: Pooler) -> PoolingJob:
        body = self.body
        checks.integer("top_n", body.top_n, 0)
        checks.length("rank_fields", body.rank_fields, 64)
        self._documents = self.counted(body.one_of("documents"), "documents")
        documents = [*map(body.text_of, self._documents)]
        cut_to = checks.integer("max_tokens_per_doc", body.max_tokens_per_doc, 0) or self.model.capacity.context
        return pooler.score([body.query], documents, body.params(), cut_to)

    def response(self) -> Json:
        body, scores, results = self.body, self.job.results[:, 0].tolist(), []
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]:
            results.append({"index": index, "relevance_score": scores[index]})
            if body.return_documents:
                results[-1]["document"] = own if isinstance(own := self._documents[index], dict) else {"text": own}
        return self.described() | {"object": "list", "results": results, "meta": self.meta("documents", len(scores))}


class TextContent(Struct):
    """One part of an entry of `inputs`."""

    type: Literal["text"]
    text: str


class EmbedInput(Struct):
    """An entry of `inputs`, whose parts are joined."""

    content: list[TextContent]


class CohereEmbedBody(PoolingBody, kw_only=True):
    """The body of `/v1/embed` and `/v2/embed`."""

    texts: list[str] = []
    inputs: list[EmbedInput] = []
    input_type: Literal["search_query", "search_document", "classification", "clustering"] | None = None
    embedding_types: list[Literal["float", "base64", "binary", "ubinary"]] | None = None
    output_dimension: int | None = None
    truncate: Literal["NONE", "START", "END"] = "END"
    max_tokens: int | None = None

    def settle(self) -> None:
        super().settle()
        for name in "output_dimension", "max_tokens":
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 1)
        self.dimensions = agreed(dimensions=self.dimensions, output_dimension=self.output_dimension)
        limit = agreed(truncate_prompt_tokens=self.truncate_prompt_tokens, max_tokens=self.max_tokens)
        if self.truncate != "NONE":
            self.truncate_prompt_tokens = -1 if limit is None else limit
        elif limit is not None:
            raise InputError("a limit on tokens needs truncate to be START or END", "truncate")
        if self.truncate == "START":
            self.truncation_side = "left"


class CohereEmbedProtocol(PoolingProtocol[CohereEmbedBody]):
    """One request to `/v2/embed`."""

    body_type, id_prefix = CohereEmbedBody, "embd-"

    def read(self, pooler: Pooler) -> PoolingJob:
        body, params = self.body, self.body.params()
        self._texts = [*body.texts, *("\n".join(part.text for part in own.content) for own in body.inputs)]
        names = [name for name in _PROMPTS.get(body.input_type or "", ()) if name in pooler.config.prompts]
        if names and params.prompt_name is None and params.instruction is None:
            params = replace(params, prompt_name=names[0])
        if (params.truncate_prompt_tokens or 0) > self.model.capacity.context:  # This API cuts whatever does not fit.
            params = replace(params, truncate_prompt_tokens=-1)
        return pooler.embed(self.counted(self._texts, "texts"), params, "texts")

    def response(self) -> Json:
        rows, embeddings = self.job.results, {}
        for kind in dict.fromkeys(self.body.embedding_types or ["float"]):
            if kind.endswith("binary"):  # Each bit is the sign of a number.
                packed = np.packbits(rows > 0, axis=1).astype(int)
                embeddings[kind] = (packed - 128 if kind == "binary" else packed).tolist()
            else:
                embeddings[kind] = rows.tolist() if kind == "float" else in_base64(rows)
        meta = self.meta("texts", len(rows))
        answer = {"response_type": "embeddings_by_type", "embeddings": embeddings, "texts": self._texts, "meta": meta}
        return self.described() | answer


class OldCohereEmbedProtocol(CohereEmbedProtocol):
    """One request to `/v1/embed`, whose vectors come as a plain list unless `embedding_types` is given."""

    def response(self) -> Json:
        answer = super().response()
        if self.body.embedding_types:
            return answer
        return answer | {"response_type": "embeddings_floats", "embeddings": answer["embeddings"]["float"]}

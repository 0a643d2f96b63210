"""Reads the arguments of `embed`, `score` and `classify`, and makes their results."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from hotloop.core.arguments import ANY, unknown_argument
from hotloop.core.errors import InputError, brief
from hotloop.pooled_outputs import PooledOutput, PoolingRequestOutput
from hotloop.pooling_params import PoolingParams

if TYPE_CHECKING:
    from hotloop.frontend.pooling import PoolingJob

_Output = TypeVar("_Output", bound=PooledOutput)
# vLLM's methods also take these arguments. Nothing is cached, so a salt cannot matter.
POOLING_FOREIGN = {
    **dict.fromkeys(["cache_salt", "chat_template_content_format"], ANY),
    **dict.fromkeys(["lora_request", "media_io_kwargs", "mm_processor_kwargs", "chat_template"], ({},)),
}


class PoolingOptions(TypedDict, total=False):
    """The keyword arguments of these methods: the fields of `PoolingParams`, one by one or together."""

    dimensions: int | None
    use_activation: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"]
    prompt_name: str | None
    instruction: str | None
    pooling_params: PoolingParams | None
    tokenization_kwargs: Mapping[str, Any] | None  # vLLM takes the two fields for truncation here.


def params_of(method: str, options: PoolingOptions) -> PoolingParams:
    fields: dict[str, Any] = dict(options)
    params = fields.pop("pooling_params", None) or PoolingParams()
    nested = fields.pop("tokenization_kwargs", None) or {}
    if not isinstance(params, PoolingParams):
        raise InputError(f"pooling_params must be PoolingParams, not {brief(params)}", "pooling_params")
    if not isinstance(nested, Mapping):
        raise InputError(f"tokenization_kwargs must be a dict, not {brief(nested)}", "tokenization_kwargs")
    if unknown := [name for name in (*fields, *nested) if name not in vars(params)]:
        raise unknown_argument(str(unknown[0]), method, list(PoolingOptions.__annotations__))
    return replace(params, **{**nested, **fields})


def listed(given: Any) -> list[Any]:
    """Returns one text, or one list of token ids, as a list of one."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    entries = list(given)
    return [entries] if entries and type(entries[0]) is int else entries


def results_of(job: "PoolingJob", kind: type[_Output]) -> list[PoolingRequestOutput[_Output]]:
    rows = job.results
    return [PoolingRequestOutput(kind(rows, index), job.tokens_of(index), str(index)) for index in range(len(rows))]

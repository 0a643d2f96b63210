"""What every protocol's request comes down to, and the fields that all of them take."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from hotloop.core.errors import InputError, brief
from hotloop.server.protocols.fields import ALIASES, check_supported, resolve_aliases
from hotloop.server.protocols.lengths import check_lengths

T = TypeVar("T", bound=Struct)


class Body(Struct, kw_only=True):
    model: str = ""
    stream: bool = False
    priority: int = 0
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    min_tokens: int = 0
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def settle(self) -> None:
        """Checks fields against each other, and resolves those that stand for others."""


SAMPLING_FIELDS = Body.__struct_fields__[Body.__struct_fields__.index("temperature") :]


def read_body(given: object, kind: type[T], unsupported: Mapping[str, Sequence[object]] = {}) -> T:
    """Nulls and unknown fields are passed over. An `unsupported` one may have only the values listed for it."""
    if not isinstance(given, dict):
        found = "an array" if isinstance(given, list) else brief(given)
        raise InputError(f"the body must be a JSON object, not {found}", "body")
    names = sorted({*kind.__struct_fields__, *ALIASES, *(name.partition(".")[0] for name in unsupported)})
    fields = {name: given[name] for name in names if given.get(name) is not None}
    check_lengths(fields, kind.__struct_fields__)
    check_supported(fields, unsupported)
    resolve_aliases(fields)
    if "logit_bias" in fields:
        fields["logit_bias"] = _as_biases(fields["logit_bias"])
    try:
        body = msgspec.convert(fields, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        fault, _, place = str(error).partition(" - at ")
        path = place.rpartition("$.")[2].removesuffix("`")
        if missing := re.fullmatch(r"Object missing required field `(.*)`", fault):
            path, fault = f"{path}.{missing[1]}".lstrip("."), "It is required"
        message = f"{path[:200] or 'the body'}: {fault[:1].lower()}{fault[1:200]}"
        raise InputError(message, re.split(r"[.\[]", path)[0] or "body") from None
    if isinstance(body, Body):
        body.settle()
    return body


def _as_biases(given: object) -> object:
    """llama-server also takes a list of pairs, and false for a token that must never be drawn."""
    if isinstance(given, list) and all(
        type(pair) is list and len(pair) == 2 and type(pair[0]) is int for pair in given
    ):
        given = dict(given)
    if not isinstance(given, dict):
        return given
    return {token: -math.inf if bias is False else bias for token, bias in given.items()}

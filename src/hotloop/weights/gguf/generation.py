"""Turns the generation settings of a GGUF file into the fields of generation_config.json."""

from typing import Any

from hotloop.core.json_config import JsonConfig
from hotloop.weights.gguf.keys import shortest

_SAMPLING, _SUPPRESSED = "general.sampling.", "tokenizer.ggml.suppress_tokens"
# The converter copies every other setting from generation_config.json under the name that it has there.
_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def generation_fields(metadata: JsonConfig, vocabulary: int) -> dict[str, Any]:
    """Returns all settings except the stop tokens, which come from the vocabulary."""
    fields = {}
    for key, value in metadata.values.items():
        if key.startswith(_SAMPLING):
            name = key.removeprefix(_SAMPLING)
            fields[_RENAMED.get(name, name)] = shortest(value)
    if _SUPPRESSED in metadata:
        # A token outside the vocabulary is never drawn in any case.
        fields["suppress_tokens"] = [token for token in listed_ids(metadata, _SUPPRESSED) if 0 <= token < vocabulary]
    return fields


def listed_ids(metadata: JsonConfig, key: str) -> list[int]:
    """Returns the token ids under a key, or an empty list if it is absent."""
    ids = metadata.values.get(key, [])
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        metadata.fail(f"{key} must be a list of token ids")
    return ids

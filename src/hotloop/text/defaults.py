"""What a checkpoint says about generating: its special tokens, its stop tokens and its sampling defaults."""

from dataclasses import dataclass, replace
from typing import Any, Self

from hotloop.core.documents import Folder
from hotloop.core.errors import InputError, brief
from hotloop.core.report import warn
from hotloop.core.sampling import SamplingParams
from hotloop.text.tokenizer import Tokenizer
from hotloop.text.tools import CHANNELS, THOUGHT_CHANNEL

_FIELDS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_FIELDS["max_new_tokens"] = "max_tokens"


def special_tokens(folder: Folder) -> dict[str, str]:
    """`bos_token`, `eos_token` and their like, as text."""
    tokens = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in folder.document(file, optional=True).values.items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
    return tokens


@dataclass(frozen=True)
class GenerationDefaults:
    end_tokens: frozenset[int]
    sampling: dict[str, Any]

    @classmethod
    def read(cls, folder: Folder, tokenizer: Tokenizer, vocabulary: int) -> Self:
        generation = folder.document("generation_config.json", optional=True)
        source = generation if "eos_token_id" in generation else folder.document("config.json")
        listed = source.values["eos_token_id"] if "eos_token_id" in source else []
        ends = listed if isinstance(listed, list) else [listed]
        if not all(type(token) is int for token in ends):
            source.refuse(f"eos_token_id must be a token id or a list of them, not {brief(listed)}")
        # Fine-tunes often change the end of a turn in the tokenizer alone.
        ends = [*ends, tokenizer.token_id(special_tokens(folder).get("eos_token", ""))]
        for framing in CHANNELS, THOUGHT_CHANNEL:
            # A GGUF file has no room for all their stops, and what ends harmony's reasoning ends other models' turns.
            if all(tokenizer.token_id(text) is not None for text in framing.markers + framing.stops):
                ends = [token for token in ends if token != tokenizer.token_id(framing.close)]
                ends += map(tokenizer.token_id, framing.stops)

        sampling = {}
        for name, field in _FIELDS.items():
            if name in generation:
                try:
                    sampling[field] = getattr(SamplingParams(**{field: generation.values[name]}), field)
                except InputError as error:
                    warn(f"{generation.source}: {name} is ignored, because {error}")
        if not generation.flag("do_sample", True):
            sampling["temperature"] = 0.0
        return cls(frozenset(token for token in ends if token is not None and 0 <= token < vocabulary), sampling)

    def applied_to(self, params: SamplingParams) -> SamplingParams:
        """A copy, checked afresh, with the model's defaults in the fields that were left unset."""
        params = replace(params)
        for name, value in self.sampling.items():
            if getattr(params, name) is None:
                setattr(params, name, max(value, params.min_tokens) if name == "max_tokens" else value)
        return params

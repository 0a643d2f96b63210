"""Reads what a checkpoint says about generating: its special tokens, stop tokens and sampling defaults."""

from dataclasses import dataclass
from typing import Any, Self

from hotloop.chat.reasoning import CHANNELS, THOUGHT_CHANNEL, TO_SELF
from hotloop.config import NAMED_GENERATION_CONFIGS, OVERRIDABLE, EngineOptions
from hotloop.core.errors import InputError, brief
from hotloop.core.json_config import Folder, JsonConfig
from hotloop.core.logging import warn
from hotloop.sampling_params import SamplingParams
from hotloop.tokenizer.token_rules import TokenRules
from hotloop.tokenizer.tokenizer import Tokenizer

_FIELDS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_FIELDS |= {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
# transformers lacks these, so they count only in a folder that `generation_config` names.
_VLLM_FIELDS = {name: name for name in ("presence_penalty", "frequency_penalty")}
# The other fields by which transformers would choose different tokens, each with the values that turn it off.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "constraints": ([],),
    "force_words_ids": ([],),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "exponential_decay_length_penalty": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
}
_UNSUPPORTED_WHEN_SAMPLING = {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": (1,)}


def special_tokens(folder: Folder) -> dict[str, str]:
    """Returns the text of `bos_token`, `eos_token` and the other named tokens."""
    tokens = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in folder.document(file, optional=True).values.items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
    return tokens


def _generation_config(folder: Folder) -> JsonConfig:
    """Returns generation_config.json. Without one, transformers reads config.json, and then its text model's part."""
    if "generation_config.json" in folder:
        return folder.document("generation_config.json")
    config = folder.document("config.json")
    outer = {name: value for name, value in config.values.items() if value is not None}
    return JsonConfig({**config.get_object("text_config").values, **outer}, config.source)


@dataclass(frozen=True)
class GenerationDefaults:
    """The stop tokens, token bans and sampling defaults that a checkpoint gives to every request."""

    end_tokens: frozenset[int]
    sampling: dict[str, Any]
    token_rules: TokenRules | None = None
    min_new_tokens: int = 0
    min_length: int = 0  # of the prompt and the answer together
    served_limit: int | None = None  # A server writes no longer answer, whatever the request asks.

    @classmethod
    def read(cls, folder: Folder, tokenizer: Tokenizer, vocabulary: int, options: EngineOptions | None = None) -> Self:
        """Reads the checkpoint's defaults. The option `vllm` takes only stop tokens and `suppress_tokens` of them."""
        generation, options = _generation_config(folder), options or EngineOptions()
        source = generation if "eos_token_id" in generation else folder.document("config.json")
        listed = source.values["eos_token_id"] if "eos_token_id" in source else []
        ends = listed if isinstance(listed, list) else [listed]
        if not all(type(token) is int for token in ends):
            source.fail(f"eos_token_id must be a token id or a list of them, not {brief(listed)}")
        # Fine-tunes often change the end of a turn in the tokenizer alone.
        ends = [*ends, tokenizer.token_id(special_tokens(folder).get("eos_token", ""))]
        for format in CHANNELS, THOUGHT_CHANNEL, TO_SELF:
            # A GGUF file has no room for all their stops, and what ends harmony's reasoning ends other models' turns.
            if all(tokenizer.token_id(text) is not None for text in format.markers + format.stops):
                ends = [token for token in ends if token != tokenizer.token_id(format.close)]
                ends += map(tokenizer.token_id, format.stops)
        end_tokens = frozenset(token for token in ends if token is not None and 0 <= token < vocabulary)

        if options.generation_config == "vllm":
            generation = JsonConfig({"suppress_tokens": generation.values.get("suppress_tokens")}, generation.source)
        unsupported = _UNSUPPORTED | (_UNSUPPORTED_WHEN_SAMPLING if generation.get_bool("do_sample", True) else {})
        for name, neutral in unsupported.items():
            if name in generation and generation.values[name] not in neutral:
                problem = f"{name} of {brief(generation.values[name])} is not supported"
                generation.fail(f"{problem}; set generation_config to vllm to do without this file's defaults")
        sampling, is_own = {}, options.generation_config in NAMED_GENERATION_CONFIGS
        for name, field in (_FIELDS if is_own else _FIELDS | _VLLM_FIELDS).items():
            if name in generation:
                try:
                    sampling[field] = getattr(SamplingParams(**{field: generation.values[name]}), field)
                except InputError as error:
                    warn(f"{generation.source}: {name} is ignored, because {error}")
        if not generation.get_bool("do_sample", True):
            sampling["temperature"] = 0.0
        # The operator's max_new_tokens is a limit, as in vLLM. The checkpoint's own is only a default.
        overrides = options.override_generation_config or {}
        limit = overrides.get("max_new_tokens", None if is_own else sampling.get("max_tokens"))
        sampling |= {OVERRIDABLE[name]: value for name, value in overrides.items()}
        new, whole = (generation.get_int(name, 0, minimum=0) for name in ("min_new_tokens", "min_length"))
        return cls(end_tokens, sampling, TokenRules.read(generation, vocabulary, end_tokens), new, whole, limit)

    def apply_to(self, params: SamplingParams, prompt_tokens: int) -> None:
        """Puts the model's defaults in the fields that were left unset."""
        for name, value in self.sampling.items():
            if value is not None and getattr(params, name) in (None, []):
                setattr(params, name, max(value, params.min_tokens) if name == "max_tokens" else value)
        if not params.min_tokens and (minimum := self.min_new_tokens or self.min_length - prompt_tokens) > 0:
            params.min_tokens = min(minimum, params.max_tokens or minimum)


NO_DEFAULTS = GenerationDefaults(frozenset(), {})  # These are for a model that does not generate.

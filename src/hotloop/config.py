"""The options of an engine and of a server. Their names are those of the flags, and of `LLM`'s arguments."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from hotloop.abi.parallel import MAX_RANKS, Rank
from hotloop.core import checks
from hotloop.core.errors import InputError, brief
from hotloop.sampling_params import MAX_CHOICES, MAX_STOPS

QUANTIZATIONS = ("none", "q8", "q4")
SCORED_ROWS = 64  # the most rows of one prompt that get logits in a step
MAX_DRAFT_TOKENS = 15  # for one sequence in one step


@dataclass(frozen=True)
class EngineOptions:
    """None lets the engine choose."""

    device: str = "auto"
    threads: int | None = None
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    kv_cache_tokens: int | None = None
    kv_swap_gb: float | None = None
    enable_prefix_caching: bool = True
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 512
    max_logprobs: int = 20
    speculative: str = "ngram"
    generation_config: str = "auto"
    target: str | None = None
    fusion: bool = True
    tensor_parallel_size: int = 1
    context_parallel_size: int = 1
    enable_expert_parallel: bool = False
    neighbours: int = 0  # other replicas that may come to draw on the same memory; no flag sets it

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {brief(self.device)}", "device")
        if self.quantization is not None:
            checks.choice("quantization", self.quantization, QUANTIZATIONS)
        checks.choice("kv_cache_dtype", self.kv_cache_dtype, ["auto", "int8"])
        checks.choice("generation_config", self.generation_config, ["auto", "vllm"])
        checks.flag("enable_prefix_caching", self.enable_prefix_caching)
        if isinstance(self.speculative, os.PathLike):
            object.__setattr__(self, "speculative", os.fspath(self.speculative))
        if not isinstance(self.speculative, str) or not self.speculative:
            raise InputError(
                f"speculative must be none, ngram or a model, not {brief(self.speculative)}", "speculative"
            )
        checks.flag("fusion", self.fusion)
        checks.flag("enable_expert_parallel", self.enable_expert_parallel)
        if self.kv_swap_gb is not None:
            object.__setattr__(self, "kv_swap_gb", checks.number("kv_swap_gb", self.kv_swap_gb, 0, 1e6))
        optional = {"threads": (1, 1024), "kv_cache_tokens": (1, 2**31 - 1), "max_model_len": (2, 2**24)}
        required = {"max_num_seqs": (1, 2**20), "max_num_batched_tokens": (1, 2**20), "max_logprobs": (0, 1024)}
        required |= dict.fromkeys(["tensor_parallel_size", "context_parallel_size"], (1, MAX_RANKS))
        for name, bounds in (optional | required).items():
            if name in required or getattr(self, name) is not None:
                object.__setattr__(self, name, checks.integer(name, getattr(self, name), *bounds))
        if self.ranks > MAX_RANKS:
            raise InputError(
                f"tensor_parallel_size times context_parallel_size is {self.ranks}, and the limit is {MAX_RANKS}",
                "tensor_parallel_size",
            )

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.context_parallel_size

    def rank(self, number: int) -> Rank:
        return Rank(number, self.tensor_parallel_size, self.context_parallel_size, self.enable_expert_parallel)


def engine_options(**options: Any) -> EngineOptions:
    """Checks the keyword arguments of `LLM`, and names any that is not an option."""
    known = [field.name for field in fields(EngineOptions) if field.name != "neighbours"]
    for name in options:
        if name not in known:
            raise InputError(f"{brief(name)} is not an option; the options are {', '.join(known)}", name)
    return EngineOptions(**options)


@dataclass(frozen=True)
class RequestLimits:
    """On what a request may ask of a server. Each is checked before the work is done."""

    max_body_mb: float = 32.0
    max_json_depth: int = 64
    max_n: int = MAX_CHOICES
    max_prompts: int = 2048
    max_request_mb: float = 64.0
    max_stops: int = MAX_STOPS
    max_waiting: int = 4096
    max_schema_chars: int = 1 << 18
    max_schema_seconds: float = 5.0
    max_prompt_chars: int = 1 << 22
    max_template_seconds: float = 5.0
    max_unread_mb: float = 4.0
    max_stall_seconds: float = 45.0

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is float:
                checks.number(name, value, 1e-3, 1e5)
            else:  # Python's own stack sets the deepest JSON
                checks.integer(name, value, 0, 200 if name == "max_json_depth" else 2**31 - 1)


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: Sequence[str] = ()
    served_model_name: Sequence[str] = ()
    chat_template: Path | None = None
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    drain_seconds: float = 30.0
    log_requests: bool = True

    def __post_init__(self) -> None:
        checks.integer("port", self.port, 0, 65535)
        if not self.host.strip():  # An unset variable must not open the server to the network.
            raise InputError("the host is empty; give an address, such as 0.0.0.0 for every interface", "host")
        checks.number("drain_seconds", self.drain_seconds, 0, 1e6)
        if not all(key.strip() for key in self.api_key):  # most likely a variable that is not set
            raise InputError("the API key is empty; give one, or leave it out", "api_key")

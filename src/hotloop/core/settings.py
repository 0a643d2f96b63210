"""The options of an engine, which are the same as `LLM` arguments and as flags."""

from dataclasses import dataclass

from hotloop.core import checks
from hotloop.core.errors import InputError, brief

QUANTIZATIONS = ("none", "q8", "q4")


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
    target: str | None = None
    fusion: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise InputError(f"device must be auto or cpu, not {brief(self.device)}", "device")
        if self.quantization is not None:
            checks.choice("quantization", self.quantization, QUANTIZATIONS)
        checks.choice("kv_cache_dtype", self.kv_cache_dtype, ["auto", "int8"])
        checks.flag("enable_prefix_caching", self.enable_prefix_caching)
        checks.flag("fusion", self.fusion)
        if self.kv_swap_gb is not None:
            object.__setattr__(self, "kv_swap_gb", checks.number("kv_swap_gb", self.kv_swap_gb, 0, 1e6))
        optional = {"threads": (1, 1024), "kv_cache_tokens": (1, 2**31 - 1), "max_model_len": (2, 2**24)}
        required = {"max_num_seqs": (1, 2**20), "max_num_batched_tokens": (1, 2**20), "max_logprobs": (0, 1024)}
        for name, bounds in (optional | required).items():
            if name in required or getattr(self, name) is not None:
                object.__setattr__(self, name, checks.integer(name, getattr(self, name), *bounds))

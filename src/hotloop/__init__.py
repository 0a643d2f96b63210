"""An LLM inference engine that compiles fused kernels from Python for your model and your processor."""

from importlib import import_module
from typing import TYPE_CHECKING

from hotloop.core.errors import HotloopError, InputError
from hotloop.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from hotloop.sampling_params import SamplingParams, StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "HotloopError",
    "InputError",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "ToolCall",
]

if TYPE_CHECKING:
    from hotloop.frontend.async_llm import AsyncLLM
    from hotloop.frontend.llm import LLM
else:

    def __getattr__(name: str) -> object:
        """Imports the engine on first use, so that `hotloop --help` need not load LLVM."""
        if not (module := {"LLM": "llm", "AsyncLLM": "async_llm"}.get(name)):
            raise AttributeError(f"module 'hotloop' has no attribute {name!r}")
        return getattr(import_module(f"hotloop.frontend.{module}"), name)

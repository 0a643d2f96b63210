"""An LLM inference engine that compiles fused kernels from Python for your model and your processor."""

from typing import TYPE_CHECKING

from hotloop.core.errors import HotloopError, InputError
from hotloop.outputs import CompletionOutput, Logprob, RequestOutput
from hotloop.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hotloop.frontend.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "HotloopError", "InputError", "Logprob", "RequestOutput", "SamplingParams"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports the engine on first use, so that `hotloop --help` need not load LLVM."""
        if name != "LLM":
            raise AttributeError(f"module 'hotloop' has no attribute {name!r}")
        from hotloop.frontend.llm import LLM

        return LLM

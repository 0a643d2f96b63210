"""vLLM's examples import their argument parser from a module of this name."""

from hotloop.compat.engine_args import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]

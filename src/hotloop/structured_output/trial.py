"""Compiles a grammar on its own, to find out whether the engine can safely use it."""

import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hotloop.core.errors import InputError, brief

PARSER_LIMITS = LLParserLimits(verbose_errors=False)
TRIAL_STACK_BYTES = 4 << 20
_STACK_SIZE_LOCK = threading.Lock()


class StackedPool(ThreadPoolExecutor):
    """A thread pool whose threads have stacks of a given size.

    Python has only one setting for all new threads, so it is changed just while `submit` may start one.
    """

    def __init__(self, threads: int, name: str, stack_bytes: int) -> None:
        super().__init__(threads, name)
        self._stack_bytes = stack_bytes

    def submit(self, *args: Any, **kwargs: Any) -> Future[Any]:
        with _STACK_SIZE_LOCK:
            previous = threading.stack_size(self._stack_bytes)
            try:
                return super().submit(*args, **kwargs)
            finally:
                threading.stack_size(previous)


def try_out(grammar: str, prefix: str = "") -> None:
    """Raises `InputError` unless the grammar compiles and can start with `prefix`.

    Call it in a sandbox process. llguidance recurses without a limit, so a deep grammar overflows the small stack that
    it gets here. One that does not is safe on the engine's larger stacks.
    """

    def compile_error() -> str:
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=PARSER_LIMITS)
        matcher.compute_bitmask()
        if not matcher.is_error() and (read := matcher.try_consume_tokens(list(data := prefix.encode()))) < len(data):
            rest = brief(data[read:].decode(errors="replace"), 40)
            raise InputError(f"the message to continue does not fit the output format, from {rest} on")
        return matcher.get_error()

    with StackedPool(1, "hotloop-trial", TRIAL_STACK_BYTES) as pool:
        if error := pool.submit(compile_error).result():
            raise InputError(f"this output format cannot be enforced: {summary(error)}")


def summary(error: str) -> str:
    """Shortens llguidance's error, and leaves out its quotes from the grammar, which the user never saw."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*((\d+ )?\||\^+$)", line)]
    return re.sub(r"^at \d+\(\d+\): | <non-verbose/>", "", " ".join(lines))[:300]

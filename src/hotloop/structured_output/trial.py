"""Compiles a grammar on its own, to find out whether the engine can safely use it."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hotloop.core.errors import InputError, brief

PARSER_LIMITS = LLParserLimits(verbose_errors=False)


def try_out(grammar: str, prefix: str = "") -> None:
    """For a helper process. llguidance recurses without a limit, so what fits this small stack is safe in an engine."""

    def fault() -> str:
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=PARSER_LIMITS)
        matcher.compute_bitmask()
        if not matcher.is_error() and (read := matcher.try_consume_tokens(list(data := prefix.encode()))) < len(data):
            rest = brief(data[read:].decode(errors="replace"), 40)
            raise InputError(f"the message to continue does not fit the output format, from {rest} on")
        return matcher.get_error()

    threading.stack_size(4 << 20)
    with ThreadPoolExecutor(1) as pool:
        if error := pool.submit(fault).result():
            raise InputError(f"this output format cannot be enforced: {summary(error)}")


def summary(error: str) -> str:
    """llguidance quotes the grammar, which the user never saw."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d+ )?\|", line)]
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines))[:300]

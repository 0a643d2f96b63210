"""Refuses a request's long lists and maps by their length, before any time goes into checking what they hold."""

from collections.abc import Collection, Mapping
from typing import Any

from hotloop.core import checks
from hotloop.core.errors import InputError
from hotloop.sampling_params import MAX_BIASES, MAX_STOP_TOKENS

MAX_MESSAGES, MAX_TOOLS = 1 << 15, 1 << 12
MAX_VALUES = 500_000  # in all the lists and objects of a request, apart from token ids and their biases
_MAX_ENTRIES = {"messages": MAX_MESSAGES, "input": MAX_MESSAGES, "tools": MAX_TOOLS}
_MAX_ENTRIES |= {"logit_bias": MAX_BIASES, "stop_token_ids": MAX_STOP_TOKENS}
# These are checked at native speed. The model's context limits a prompt, and --max-prompt-chars limits `tokens`.
_TOKEN_FIELDS = "prompt", "tokens", "logit_bias", "stop_token_ids"


def check_lengths(fields: Mapping[str, Any], declared: Collection[str]) -> None:
    """`declared` has the fields of the route's body."""
    room = MAX_VALUES
    for name, value in fields.items():
        if not isinstance(value, list | dict):
            continue
        if name in _MAX_ENTRIES:
            checks.length(name, value, _MAX_ENTRIES[name])
        pending = [] if name in _TOKEN_FIELDS and name in declared else [value]
        while pending:
            if (room := room - len(inner := pending.pop())) < 0:
                fault = f"with {name}, the request's lists and objects hold more values than the limit of {MAX_VALUES}"
                raise InputError(fault, name)
            items = inner.values() if isinstance(inner, dict) else inner
            pending += [item for item in items if isinstance(item, (list, dict))]

"""Enforces `uniqueItems` on a finished call that had no guard. Such an array is a set, so a repeat means nothing."""

import json
from typing import Any

from hotloop.structured_output.overlap import Overlap, Rule
from hotloop.structured_output.schema import Expected, Schema, identity, reachable


def has_sets(schema: Schema) -> bool:
    return any(part.get("uniqueItems") is True for part in reachable(schema))


def without_repeats(text: str, schema: Schema) -> str:
    """Returns JSON without the repeated items of its sets. Text that has none, or is cut short, is left as it is."""
    try:
        value = json.loads(text)
        kept = _kept(value, Expected.of(schema))
        return text if kept == value else json.dumps(kept, ensure_ascii=False)
    except (ValueError, RecursionError):
        return text


def _kept(value: Any, expected: Expected) -> Any:
    if isinstance(value, dict):
        return {key: _kept(inner, expected.inside(key)) for key, inner in value.items()}
    if not isinstance(value, list):
        return value
    items = [_kept(item, expected.inside(index)) for index, item in enumerate(value)]
    arrays = [part for part in expected.schemas if "uniqueItems" in part or "array" in str(part.get("type"))]
    lists = [part for part in arrays if part.get("uniqueItems") is not True]  # Another branch may allow repeats.
    if lists == arrays or any(Overlap().fits(items, [Rule(expected.root, part)]) for part in lists):
        return items
    return list({identity(item): item for item in items}.values())

"""Enforces `uniqueItems` on finished JSON, since no grammar can. Such an array is a set, so a repeat means nothing."""

import json
from collections.abc import Hashable
from typing import Any

from hotloop.structured_output.schema import Expected, Schema, reachable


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
    if not (arrays and all(part.get("uniqueItems") is True for part in arrays)):  # Another branch may allow repeats.
        return items
    return list({_identity(item): item for item in items}.values())


def _identity(value: Any) -> Hashable:
    """Returns a key that is the same for equal JSON values. In JSON, 1 equals 1.0 but not true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(inner)) for key, inner in value.items())
    return tuple(map(_identity, value)) if isinstance(value, list) else (value, type(value) is bool)

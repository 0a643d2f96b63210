"""Adjusts a JSON schema, in place, for use as a grammar."""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

_MAPS = "properties", "patternProperties", "$defs", "definitions"
_NESTED = "items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"
_NUMBERS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")  # look-arounds, word boundaries and back-references


def close_objects(root: Schema) -> None:
    """An object that lists its properties gets no others, unless it asks: a model could invent them for ever."""
    spared = _parts_of_compositions(root)
    for schema in list(_subschemas(root)):
        listed, required = schema.get("properties"), schema.get("required", [])
        if id(schema) in spared or not (isinstance(listed, dict) and isinstance(required, list)):
            continue
        known = all(isinstance(name, str) and name in listed for name in required)
        if known and not schema.keys() & {"patternProperties", "minProperties", "enum", "const"}:
            schema.setdefault("additionalProperties", False)


def loosen(root: Schema) -> None:
    """Drops the values that llguidance refuses even when it is told to pass over unknown keywords."""
    for schema in list(_subschemas(root)):
        if _NOT_REGULAR.search(str(schema.get("pattern", ""))):
            del schema["pattern"]
        for keyword in _NUMBERS:
            if isinstance(value := schema.get(keyword), int | float) and value and not 1e-6 <= abs(value) < 2**53:
                del schema[keyword]


def _parts_of_compositions(root: Schema) -> set[int]:
    """The ids of all schemas under one that draws on several sources. Each may list only some of the properties."""
    found: set[int] = set()
    pending: list[object] = [schema for schema in _subschemas(root) if _sources(schema) > 1]
    while pending:
        if id(start := pending.pop()) not in found:
            fresh = [schema for schema in _subschemas(start) if id(schema) not in found]
            found.update(map(id, fresh))
            pending += [_target(root, schema["$ref"]) for schema in fresh if "$ref" in schema]
    return found


def _sources(schema: Schema) -> int:
    parts = len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0
    return parts + bool(schema.keys() & {"properties", "required"}) + len(schema.keys() & {"$ref", "anyOf", "oneOf"})


def _target(root: Schema, reference: object) -> object:
    """The root, and so everything, for a reference that is no plain path."""
    target: object = root
    for step in unquote(str(reference)).split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else root


def _subschemas(schema: object) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _MAPS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif keyword in _NESTED:
                yield from _subschemas(value)
    elif isinstance(schema, list):
        for inner in schema:
            yield from _subschemas(inner)

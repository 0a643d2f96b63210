"""Reads JSON schemas, and adjusts them for a grammar."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeGuard
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

TYPES = "object", "array", "string", "number", "integer", "boolean", "null"
_MAPS = "properties", "patternProperties", "$defs", "definitions"
_NESTED = "items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"
NUMBERS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")  # look-arounds, word boundaries and back-references
REGEX_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|.", re.DOTALL)  # an escape, a class or a character
_MAX_ALTERNATIVES = 256  # that are looked at for one value, however large the schema


def is_number(value: object) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def types_of(value: object) -> set[str]:
    if is_number(value):
        return {"number", "integer"} if isinstance(value, int) or value.is_integer() else {"number"}
    return {{dict: "object", list: "array", str: "string", bool: "boolean"}.get(type(value), "null")}


@dataclass(frozen=True)
class Expected:
    """The schemas that have a say about one value. They are a client's, so nothing about them is taken for granted."""

    root: Schema
    schemas: list[Schema]

    @classmethod
    def of(cls, root: Schema, *starts: object) -> Self:
        """By default, of the root's own value."""
        found = list(starts or [root])
        for schema in found:  # which grows
            if isinstance(schema, dict) and len(found) < _MAX_ALTERNATIVES:
                found += [target(root, schema["$ref"])] if "$ref" in schema else []
                found += [part for keyword in ("allOf", "anyOf", "oneOf") for part in _listed(schema, keyword)]
        return cls(root, [schema for schema in found if isinstance(schema, dict)])

    @property
    def types(self) -> frozenset[str]:
        """None, if nothing is said of them."""
        types: set[str] = set()
        for schema in self.schemas:
            stated = _listed(schema, "type") or [schema.get("type")]
            values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
            types.update([name for name in TYPES if name in stated] or set().union(*map(types_of, values)))
        return frozenset(types)

    @property
    def values(self) -> list[Any]:
        """Those that are named by `const` or `enum`."""
        constants = [schema["const"] for schema in self.schemas if "const" in schema]
        return constants + [value for schema in self.schemas for value in _listed(schema, "enum")]

    def inside(self, key: str | int) -> Self:
        """Of a property or an item."""
        inner: list[object] = []
        for schema in self.schemas:
            if isinstance(key, int):
                inner += _listed(schema, "prefixItems")[key : key + 1] or [schema.get("items")]
            else:
                listed = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
                inner.append(listed.get(key, schema.get("additionalProperties")))
        return self.of(self.root, *[schema for schema in inner if schema] or [None])


def _listed(schema: Schema, keyword: str) -> list[Any]:
    values = schema.get(keyword)
    return values[:_MAX_ALTERNATIVES] if isinstance(values, list) else []


def standalone(root: Schema, part: Schema) -> Schema:
    """A copy of a part of a schema, with all that it refers to."""
    names: dict[int, str] = {}
    copies: list[Schema] = [json.loads(json.dumps(part))]
    for copy in copies:  # which grows
        for schema in _subschemas(copy):
            if "$ref" in schema and (found := target(root, schema["$ref"])) is not None:
                if id(found) not in names:
                    names[id(found)] = f"#/$defs/{len(copies)}"
                    copies.append(json.loads(json.dumps({k: v for k, v in found.items() if k not in _MAPS[2:]})))
                schema["$ref"] = names[id(found)]
    return copies[0] | {"$defs": {str(number): copy for number, copy in enumerate(copies) if number}}


def reachable(root: Schema) -> list[Schema]:
    """The root and each schema that it uses, once. Definitions that nothing refers to are left out."""
    found: dict[int, Schema] = {}
    pending: list[object] = [root]
    searched = False
    for schema in pending:  # which grows
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [schema.get(keyword) for keyword in _NESTED]
            pending += [list(schema[k].values()) for k in _MAPS[:2] if isinstance(schema.get(k), dict)]
            if "$ref" in schema and (referred := target(root, schema["$ref"])) is not None:
                pending.append(referred)
            elif "$ref" in schema and not searched:  # it is no plain path, so it could mean any of them
                pending += _subschemas(root)
                searched = True
    return list(found.values())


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
        for keyword in NUMBERS:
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
    found = _at_path(root, reference)
    return root if found is None else found


def target(root: Schema, reference: object) -> Schema | None:
    return _at_path(root, reference) if reference == "#" or str(reference).startswith("#/") else None


def _at_path(root: Schema, reference: object) -> Schema | None:
    found: object = root
    for step in unquote(str(reference)).split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None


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

"""Reads JSON schemas, and adjusts them for a grammar."""

import json
import operator
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeGuard
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

TYPES = "object", "array", "string", "number", "integer", "boolean", "null"
_MAPS = "properties", "patternProperties", "$defs", "definitions"
_NESTED = "items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"
SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
NUMBERS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
REGEX_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|.", re.DOTALL)  # an escape, a class or a character
_MAX_ALTERNATIVES = 256  # that are looked at for one value, however large the schema

_YEAR = r"(000[1-9]|00[1-9]\d|0[1-9]\d\d|[1-9]\d{3})"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
# llguidance's own formats allow the year 0, the 29th of every February and a 60th second, which date parsers reject.
CALENDAR_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}


def is_number(value: object) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def types_of(value: object) -> set[str]:
    if is_number(value):
        return {"number", "integer"} if isinstance(value, int) or value.is_integer() else {"number"}
    return {{dict: "object", list: "array", str: "string", bool: "boolean"}.get(type(value), "null")}


def identity(value: Any) -> Hashable:
    """Returns a key that is the same for equal JSON values. In JSON, 1 equals 1.0 but not true."""
    if isinstance(value, dict):
        return frozenset((key, identity(inner)) for key, inner in value.items())
    return ("array", *map(identity, value)) if isinstance(value, list) else (value, type(value) is bool)


def shared_types(*stated: object) -> list[str]:
    """Returns the types that all of these values of the `type` keyword allow."""
    lists = [given if isinstance(given, list) else [given] for given in stated]
    return [name for name in TYPES if all(name in own or (name == "integer" and "number" in own) for own in lists)]


@dataclass(frozen=True)
class Expected:
    """The schemas that apply to one value. They come from a client, so they may be malformed in any way."""

    root: Schema
    schemas: list[Schema]

    @classmethod
    def of(cls, root: Schema, *starts: object) -> Self:
        """Collects `starts`, or else the root, with all that they refer to or are composed of."""
        found = list(starts or [root])
        for schema in found:  # which grows
            if isinstance(schema, dict) and len(found) < _MAX_ALTERNATIVES:
                found += [target(root, schema["$ref"])] if "$ref" in schema else []
                found += [part for keyword in ("allOf", "anyOf", "oneOf") for part in _listed(schema, keyword)]
        return cls(root, [schema for schema in found if isinstance(schema, dict)])

    @property
    def types(self) -> frozenset[str]:
        """The types that the value may have. The set is empty if no schema names any."""
        types: set[str] = set()
        for schema in self.schemas:
            stated = _listed(schema, "type") or [schema.get("type")]
            values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
            types.update([name for name in TYPES if name in stated] or set().union(*map(types_of, values)))
        return frozenset(types)

    @property
    def values(self) -> list[Any]:
        """The values that `const` or `enum` name."""
        constants = [schema["const"] for schema in self.schemas if "const" in schema]
        return constants + [value for schema in self.schemas for value in _listed(schema, "enum")]

    def inside(self, key: str | int) -> Self:
        """Returns what is expected of one property or item of the value."""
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
    """Returns a copy of a part of a schema that includes all the definitions which it refers to."""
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
    """Returns the root and each schema that it uses, once. Definitions that nothing refers to are left out."""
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
    """Forbids other properties in each object that lists some and does not ask for more.

    A model could otherwise invent keys for ever.
    """
    spared = _parts_of_compositions(root)
    for schema in list(_subschemas(root)):
        listed, required = schema.get("properties"), schema.get("required", [])
        if id(schema) in spared or not (isinstance(listed, dict) and isinstance(required, list)):
            continue
        known = all(isinstance(name, str) and name in listed for name in required)
        if known and not schema.keys() & {"patternProperties", "minProperties", "enum", "const"}:
            schema.setdefault("additionalProperties", False)


def _parts_of_compositions(root: Schema) -> set[int]:
    """Returns the ids of the schemas that are combined with others, and so may list only some properties."""
    found: set[int] = set()
    pending: list[object] = [schema for schema in _subschemas(root) if _sources(schema) > 1]
    while pending:
        if id(start := pending.pop()) not in found:
            fresh = [schema for schema in _subschemas(start) if id(schema) not in found]
            found.update(map(id, fresh))
            referred = (target(root, schema["$ref"]) for schema in fresh if "$ref" in schema)
            pending += [root if schema is None else schema for schema in referred]  # An unknown one may be any.
    return found


def _sources(schema: Schema) -> int:
    parts = len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0
    return parts + bool(schema.keys() & {"properties", "required"}) + len(schema.keys() & {"$ref", "anyOf", "oneOf"})


def target(root: Schema, reference: object) -> Schema | None:
    """Returns the schema that a `$ref` names, or None unless the reference is a plain path from `#` to an object."""
    start, *steps = unquote(str(reference)).split("/")
    found: object = root if start == "#" else None
    for step in steps:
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

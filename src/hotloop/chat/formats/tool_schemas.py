"""Gets the whole of a tool's schema past a template that writes tools in a notation with room for only some keywords.

References are replaced by what they refer to. Whatever the notation still cannot show is added to a description.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from hotloop.chat.formats.base import as_json
from hotloop.structured_output.schema import Expected, Schema, target

# Returns the part of a schema that a notation shows. Its second argument is the depth, which is 1 for a parameter.
Notation: TypeAlias = Callable[[Schema, int], Schema]

_DEFINITIONS = "$defs", "definitions"
_MAX_DEPTH = 32
_MAX_GROWTH = 8  # References may add this many times a schema's own length to it.


class _CannotInlineError(Exception):
    """A schema's references form a cycle, multiply it, or lead out of it."""


def in_notation(tool: dict[str, Any], notation: Notation) -> dict[str, Any]:
    """Returns a tool of which the notation loses nothing. One that it already shows whole is returned as it is."""
    function = tool.get("function")
    if not (isinstance(function, Mapping) and isinstance(given := function.get("parameters"), dict)):
        return tool
    schema = _inlined(given)
    shown = _shown(schema, notation, 0)
    rest = _rest(schema, shown)
    if not rest and schema == given:
        return tool
    for name, parameter in shown.get("properties", {}).items():
        if own := rest.get("properties", {}).pop(name, None):
            parameter["description"] = _with_rest(parameter.get("description"), own)
    if rest.get("properties") == {}:
        del rest["properties"]
    description = _with_rest(function.get("description"), rest)
    return {**tool, "function": {**function, "description": description, "parameters": shown}}


def kept(schema: Schema, **kinds: type | tuple[type, ...]) -> Schema:
    """Returns the keywords that are named, if their values are of these kinds."""
    return {name: value for name, value in schema.items() if isinstance(value, kinds.get(name, ()))}


def _with_rest(description: object, rest: Schema) -> str:
    return " ".join(filter(None, [str(description or ""), f"Schema: {as_json(rest)}" if rest else ""]))


def _inlined(root: Schema) -> Schema:
    """Returns the schema without references, or as it is if they cannot all be replaced."""
    room = _MAX_GROWTH * len(str(root))

    def inline(value: Any, depth: int) -> Any:
        nonlocal room
        if depth > 2 * _MAX_DEPTH or room < 0:
            raise _CannotInlineError
        if isinstance(value, list):
            return [inline(inner, depth + 1) for inner in value]
        if not isinstance(value, dict):
            return value
        if isinstance(value.get("$ref"), str):
            if (found := target(root, value["$ref"])) is None:
                raise _CannotInlineError
            room -= len(str(found))
            own = {name: inner for name, inner in value.items() if name != "$ref"}
            clashes = any(name not in ("description", "title") and found.get(name, v) != v for name, v in own.items())
            return inline({"allOf": [found, own]} if clashes else found | own, depth + 1)
        return {name: inline(inner, depth + 1) for name, inner in value.items()}

    try:
        inlined: Schema = inline({name: value for name, value in root.items() if name not in _DEFINITIONS}, 0)
    except _CannotInlineError:
        return root
    return inlined


def _shown(schema: object, notation: Notation, depth: int) -> Schema:
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return {}
    if depth and "type" not in schema:  # An optional value's type is often inside `anyOf`.
        types = Expected.of(schema).types - {"null"}
        schema = schema | {"type": min(types)} if len(types) == 1 else schema
    shown = notation(schema, depth)
    if "properties" in shown:
        shown["properties"] = {name: _shown(inner, notation, depth + 1) for name, inner in shown["properties"].items()}
    if "items" in shown:
        shown["items"] = _shown(shown["items"], notation, depth + 1)
    return shown


def _rest(schema: object, shown: Schema) -> Any:
    """Returns what is missing from `shown`, apart from the keywords that tell a model nothing."""
    if not isinstance(schema, dict):
        return {} if schema is True else {"allOf": [schema]}
    rest: Schema = {}
    for name, value in schema.items():
        if name == "properties" and name in shown and isinstance(value, dict):
            missing = {k: own for k, v in value.items() if k in shown[name] and (own := _rest(v, shown[name][k]))}
            missing |= {key: inner for key, inner in value.items() if key not in shown[name]}
            rest |= {name: missing} if missing else {}
        elif name == "items" and name in shown:
            rest |= {name: own} if (own := _rest(value, shown[name])) else {}
        elif (
            name not in shown and name not in ("$schema", "title") and (name, value) != ("additionalProperties", False)
        ):
            rest[name] = value
    return rest

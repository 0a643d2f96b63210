"""Rewrites the schema of a tool that is not strict, so that its grammar enforces what it can and ignores the rest."""

import json
import re
from collections.abc import Iterator
from itertools import permutations, takewhile
from typing import Any

from hotloop.structured_output.bounds import narrow_bounds
from hotloop.structured_output.overlap import Overlap, Rule
from hotloop.structured_output.patterns import portable
from hotloop.structured_output.schema import NUMBERS, Schema, close_objects, is_number, reachable, target

_MAX_TAGS = 8  # required properties that are tried as the tag of a union
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")  # look-arounds, word boundaries and back-references


def relaxed(schema: Schema) -> Schema:
    """Returns a copy of the schema that llguidance accepts when it is lenient."""
    root: Schema = json.loads(json.dumps(schema))
    _relax(root)
    for part in reachable(root):
        _rename_one_of(part)
        narrow_bounds(part)
        _narrow_patterns(part)
        if not isinstance(part.get("items"), list):  # it then means nothing, but makes llguidance skip prefixItems
            part.pop("additionalItems", None)
    return root


def _relax(root: Schema) -> None:
    """Drops the values that llguidance refuses even when it is lenient, and separates the branches of each `oneOf`."""
    for part in reachable(root):
        if _NOT_REGULAR.search(str(part.get("pattern", ""))):
            del part["pattern"]
        for keyword in NUMBERS:
            if is_number(value := part.get(keyword)) and value and not 1e-6 <= abs(value) < 2**53:
                del part[keyword]
    overlap = Overlap()
    for branches, one, other in list(takewhile(lambda _: not overlap.exhausted, _overlapping_branches(root, overlap))):
        own_keys, rival_keys = (_required_keys(root, branches[index]) for index in (one, other))
        if isinstance(own := branches[one], dict) and (extra := rival_keys - own_keys):
            # A value without this key cannot fit the other branch.
            own["properties"] = Rule(root, own).get("properties", dict) | {min(extra): False}
        elif rival_keys and own_keys > rival_keys:  # Its values have all the keys that the other branch needs.
            branches[one] = False


def _overlapping_branches(root: Schema, overlap: Overlap) -> Iterator[tuple[list[Any], int, int]]:
    """Yields a `oneOf`'s branches and two indices, if what the grammar writes for the first may fit the second."""
    closed = json.loads(json.dumps(root))
    close_objects(closed)
    for given, written in zip(reachable(root), reachable(closed), strict=True):
        branches = given.get("oneOf")
        if not isinstance(branches, list) or _are_tagged(branches, root):
            continue
        siblings = Rule(closed, {keyword: value for keyword, value in written.items() if keyword != "oneOf"})
        for one, other in permutations(range(len(branches)), 2):
            if overlap.exists([siblings, Rule(closed, written["oneOf"][one]), Rule(root, branches[other])]):
                yield branches, one, other


def _required_keys(root: Schema, branch: object) -> set[str]:
    return set(map(str, Rule(root, _followed(root, branch) or {}).get("required", list)))


def _followed(root: Schema, branch: object) -> Schema | None:
    """Returns the schema that a branch is or refers to."""
    if not isinstance(branch, dict):
        return None
    return target(root, branch["$ref"]) if "$ref" in branch else branch


def _are_tagged(branches: list[Any], root: Schema) -> bool:
    """Returns whether each branch has a `const` of its own, or an object's property does.

    Long unions are of this kind.
    """

    def differ(schemas: list[Any]) -> bool:
        values = [part.get("const") if isinstance(part, dict) and "$ref" not in part else None for part in schemas]
        return all(isinstance(value, str | int) for value in values) and len(set(values)) == len(values)

    parts = [_followed(root, branch) for branch in branches]
    if "draft-04" in str(root.get("$schema")) or not all(isinstance(p, dict) and "$ref" not in p for p in parts):
        return False
    objects = [Rule(root, part) for part in parts if part and part.get("type") == "object"]
    keys = objects[0].get("required", list) if parts and len(objects) == len(parts) else []
    tags = (key for key in keys[:_MAX_TAGS] if isinstance(key, str))
    common = (tag for tag in tags if all(tag in rule.get("required", list) for rule in objects))
    return differ(parts) or any(differ([rule.of_property(tag).schema for rule in objects]) for tag in common)


def _rename_one_of(schema: Schema) -> None:
    """Renames `oneOf` to `anyOf`, which is the same once the branches exclude each other.

    The keywords keep their order, since the output follows it.
    """
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"/oneOf(?=/\d)", "/anyOf", reference)
    if "anyOf" not in schema:
        for keyword in list(schema):
            schema["anyOf" if keyword == "oneOf" else keyword] = schema.pop(keyword)
    elif "oneOf" in schema and isinstance(schema.setdefault("allOf", []), list):
        schema["allOf"].append({"anyOf": schema.pop("oneOf")})


def _narrow_patterns(schema: Schema) -> None:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = portable(schema["pattern"])
    keyed = schema.get("patternProperties")
    if isinstance(keyed, dict) and any(re.search(r"\\[dwsDWS]", pattern) for pattern in keyed):
        schema["patternProperties"] = {portable(pattern): inner for pattern, inner in keyed.items()}
        schema["additionalProperties"] = False  # a key that matches no pattern here might match one in a validator

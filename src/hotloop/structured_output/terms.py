"""Reads a JSON schema of any draft into terms, which have resolved references and one spelling for each keyword."""

import math
import re
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from hotloop.core.errors import InputError, brief
from hotloop.structured_output.schema import NUMBERS, TYPES, Schema, identity, is_number

_COUNTS = [end + size for size in ("Length", "Items", "Properties", "Contains") for end in ("min", "max")]
_SINGLE = "items", "additionalProperties", "propertyNames", "contains", "not", "contentSchema"
_SINGLE_TOO = "if", "then", "else", "additionalItems", "unevaluatedItems", "unevaluatedProperties"
_LISTS = "allOf", "anyOf", "oneOf", "prefixItems"
_MAPS = "properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"
_KINDS: dict[str, Any] = dict.fromkeys(_MAPS, dict) | dict.fromkeys([*_LISTS, "enum", "required"], list)
_KINDS |= dict.fromkeys(["pattern", "format", "$ref", "$dynamicRef", "$recursiveRef"], str) | {"uniqueItems": bool}
# These are the drafts that know a keyword, for the keywords that some do not know.
_DRAFTS = dict.fromkeys(["const", "contains", "propertyNames"], range(6, 21)) | {"if": range(7, 21)}
_DRAFTS |= dict.fromkeys(["dependentRequired", "dependentSchemas"], range(19, 21))
_DRAFTS |= {"dependencies": range(8), "prefixItems": range(20, 21)}
_DRAFTS |= dict.fromkeys(["format", "contentMediaType", "unevaluatedItems", "unevaluatedProperties"], range(0))
_BASE = "https://schema.invalid/root"


class Term:
    """A schema whose subschemas are terms too. Terms may form cycles, and are compared by identity.

    `enum` maps each value's identity to the value, and stands for `const` too. Bounds are numbers, and a tuple is
    `prefixItems`. Conditions and dependencies have become `anyOf`. The term under `hint` holds the keywords that only
    some validators check, so a value has to fit them, but cannot be relied on to fail because of them.
    """

    def __init__(self, keywords: Schema | None = None) -> None:
        self.keywords = keywords or {}

    def get(self, keyword: str, default: Any = None) -> Any:
        return self.keywords.get(keyword, default)

    @cached_property
    def negated(self) -> "Term":
        return Term({"not": self})

    @cached_property
    def parts(self) -> list["Term"]:
        """This term and all that apply along with it through `allOf`, in the order of their properties."""
        return list(dict.fromkeys(self._parts(("allOf",), set())))

    @cached_property
    def relatives(self) -> set["Term"]:
        """This term and all that may apply along with it."""
        return set(self._parts(("allOf", "anyOf", "oneOf"), set()))

    @cached_property
    def hinted_parts(self) -> list["Term"]:
        found = [[part, *part.get("hint").hinted_parts] if part.get("hint") else [part] for part in self.parts]
        return list(dict.fromkeys(part for group in found for part in group))

    def _parts(self, keywords: tuple[str, ...], seen: set["Term"]) -> Iterator["Term"]:
        seen.add(self)
        for keyword, value in self.keywords.items():
            if keyword == "properties":
                yield self
            for part in value if keyword in keywords else ():
                if part not in seen:
                    yield from part._parts(keywords, seen)
        yield self


ANYTHING, NOTHING = Term(), Term({"type": set()})


def read(root: Schema) -> Term:
    """Returns the term for a schema. Raises `InputError` if it is malformed, or refers to something that it lacks."""
    return _Reader(root).read()


def _draft_of(schema: Schema, inherited: int) -> int:
    found = re.search(r"json-schema.org/draft(?:-0([3467])|/20(19|20))", str(schema.get("$schema"))[:100])
    return int(found[1] or found[2]) if found else inherited


class _Reader:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._places: dict[int, tuple[str, int]] = {}  # the base URI and the draft of each object in the document
        self._named: dict[str, Schema] = {_BASE: root}
        self._terms: dict[int, Term] = {}
        self._pending: list[Schema] = []
        self._index()

    def read(self) -> Term:
        start, unions = self._term(self._root, "the schema"), []
        for schema in self._pending:  # which grows
            term = self._terms[id(schema)]
            term.keywords = self._keywords(schema)
            unions += [term] if term.keywords.keys() & {"anyOf", "oneOf"} else []
        for term in unions:
            _simplify_union(term)
        return start

    def _index(self) -> None:
        pending: list[tuple[Any, str, int]] = [(self._root, _BASE, 20)]
        for value, base, draft in pending:  # which grows
            if isinstance(value, dict):
                draft = _draft_of(value, draft)
                name = value.get("id" if draft <= 4 else "$id")
                if isinstance(name, str) and (draft > 7 or "$ref" not in value or value is self._root):
                    full = _joined(base, name)
                    base = urldefrag(full).url
                    self._named.setdefault(full.removesuffix("#"), value)
                    self._named.setdefault(base, value)
                for anchor in filter(None, (value.get("$anchor"), value.get("$dynamicAnchor"))):
                    self._named.setdefault(f"{base}#{anchor}", value)
                self._places[id(value)] = base, draft
            inner = value.values() if isinstance(value, dict) else value
            pending += [(member, base, draft) for member in inner if isinstance(member, dict | list)]

    def _term(self, schema: object, where: str) -> Term:
        if isinstance(schema, bool):
            return ANYTHING if schema else NOTHING
        if not isinstance(schema, dict):
            raise InputError(f"{where} holds {brief(schema)}, which is no schema; give an object, true or false")
        if id(schema) not in self._terms:
            self._terms[id(schema)] = Term()
            self._pending.append(schema)
        return self._terms[id(schema)]

    def _referred(self, schema: Schema, keyword: str) -> Term:
        url, fragment = urldefrag(_joined(self._places[id(schema)][0], schema[keyword]))
        is_path = fragment[:1] in ("", "/")
        found: Any = self._named.get(url if is_path else f"{url}#{fragment}")
        for step in unquote(fragment).split("/")[1:] if is_path else ():
            members = {str(n): item for n, item in enumerate(found)} if isinstance(found, list) else found
            found = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
        if keyword != "$ref" and len({base for base, _ in self._places.values()}) > 1:
            raise InputError(f"{keyword} cannot be enforced beside a nested $id; use $ref")
        if found is None:
            problem = f"the {keyword} {brief(schema[keyword])} cannot be enforced, since it is not in the schema"
            raise InputError(f"{problem}; put what it refers to in $defs")
        return self._term(found, keyword)

    def _keywords(self, schema: Schema) -> Schema:
        draft = self._places[id(schema)][1]
        if draft == 3:
            raise InputError("$schema of draft 3 cannot be enforced; use draft 4 or a later one")
        sure: Schema = {}
        hints: Schema = {}
        for keyword, value in schema.items():
            _check(keyword, value)
            is_ignored = draft <= 7 and "$ref" in schema and keyword != "$ref"
            is_known = keyword != "discriminator" and draft in _DRAFTS.get(keyword, [draft])
            into = sure if is_known and not is_ignored else hints
            for name, meaning in self._meanings(schema, keyword, value):
                into[name] = [*into.get(name, []), *meaning] if name == "allOf" else meaning
        if "prefixItems" in hints and "items" in sure:  # An older draft applies `items` to the first items too.
            hints["items"] = sure["items"]
        if "contains" in sure and draft < 19 and schema.keys() & {"minContains", "maxContains"}:
            hints["contains"], sure["contains"] = sure["contains"], (sure["contains"][0], 1, math.inf)
        return sure | ({"hint": Term(hints)} if hints else {})

    def _meanings(self, schema: Schema, keyword: str, value: Any) -> Iterator[tuple[str, Any]]:
        def beside(name: str) -> Term:
            return self._term(schema.get(name, True), name)

        if keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
            yield "allOf", [self._referred(schema, keyword)]
        elif keyword == "type":
            names = {value} if isinstance(value, str) else set(value)
            yield keyword, names | ({"integer"} if "number" in names else set())
        elif keyword == "enum":
            yield keyword, _enum(value)
        elif keyword == "const":
            yield "allOf", [Term({"enum": _enum([value])})]
        elif keyword == "items" and isinstance(value, list):
            yield "prefixItems", [self._term(item, keyword) for item in value]
            yield "items", beside("additionalItems")
        elif keyword == "contains":
            yield keyword, (beside(keyword), int(schema.get("minContains", 1)), schema.get("maxContains", math.inf))
        elif keyword in _SINGLE:
            yield keyword, beside(keyword)
        elif keyword.startswith("unevaluated") and keyword in _SINGLE_TOO:
            yield keyword, (beside(keyword), self._terms[id(schema)])
        elif keyword in _LISTS:
            yield keyword, [self._term(part, keyword) for part in value]
        elif keyword in _MAPS[:2]:
            yield keyword, {name: self._term(inner, f"the property {brief(name)}") for name, inner in value.items()}
        elif keyword in _MAPS:
            yield "allOf", [self._dependency(name, needs, keyword) for name, needs in value.items()]
        elif keyword == "if" and schema.keys() & {"then", "else"}:
            cases = [beside("if"), beside("then")], [beside("else"), beside("if").negated]
            yield "allOf", [Term({"anyOf": [Term({"allOf": case}) for case in cases]})]
        elif keyword == "discriminator" and isinstance(value, dict) and isinstance(value.get("propertyName"), str):
            yield "allOf", [Term({"required": [value["propertyName"]]})]  # Pydantic needs even a tag with a default.
        elif keyword.startswith("exclusive") and keyword in NUMBERS and isinstance(value, bool):  # as in draft 4
            if value and (bound := keyword.removeprefix("exclusive").lower()) in schema:
                yield keyword, schema[bound]
        elif keyword in _COUNTS:
            yield keyword, int(value)
        elif keyword in _KINDS or keyword in NUMBERS:
            yield keyword, value
        elif keyword == "contentMediaType" and value == "application/json" and "contentEncoding" not in schema:
            yield "json", beside("contentSchema")

    def _dependency(self, name: str, needs: object, keyword: str) -> Term:
        absent = Term({"required": [name]}).negated
        if isinstance(needs, list):
            _check("required", needs)
            return Term({"anyOf": [Term({"required": needs}), absent]})
        present = Term({"allOf": [Term({"type": {"object"}, "required": [name]}), self._term(needs, keyword)]})
        others = Term({"type": set(TYPES) - {"object"}})
        return Term({"anyOf": [absent, present, others]})


def _joined(base: str, reference: str) -> str:
    try:  # urljoin leaves out a base such as a URN.
        return base + reference if reference.startswith("#") else urldefrag(urljoin(base, reference)).geturl()
    except ValueError:
        raise InputError(f"{brief(reference)} is no valid URI; correct that $id or $ref") from None


def _check(keyword: str, value: Any) -> None:
    if keyword == "type":
        is_right = all(name in TYPES for name in (value if isinstance(value, list) else [value]))
    elif keyword in _COUNTS:
        is_right = is_number(value) and 0 <= value < math.inf and value == int(value)
    elif keyword in NUMBERS:
        is_right = is_number(value) and abs(value) < math.inf and (keyword != "multipleOf" or value > 0)
        is_right |= isinstance(value, bool) and keyword.startswith("exclusive")
    else:
        is_right = isinstance(value, _KINDS.get(keyword, object))
        is_right = is_right and (keyword != "required" or all(isinstance(name, str) for name in value))
    if not is_right:
        raise InputError(f"{keyword} of {brief(value)} is not valid JSON Schema; correct it or leave it out")


def _enum(values: list[Any]) -> dict[Hashable, Any]:
    whole = (int(value) if isinstance(value, float) and value.is_integer() else value for value in values)
    return {identity(value): value for value in whole}


def _simplify_union(term: Term) -> None:
    """Spares long unions the comparison of each branch with every other, if constants tell the branches apart."""
    if (branches := term.get("oneOf")) and "anyOf" not in term.keywords:
        tags = [name for part in branches[0].parts for name in part.get("required", [])][:8]
        if any(_differ([_tag_values(branch, tag) for branch in branches]) for tag in [None, *tags]):
            term.keywords["anyOf"] = term.keywords.pop("oneOf")
    parts = [[part for part in branch.parts if part.keywords.keys() - {"allOf"}] for branch in term.get("anyOf", [])]
    if parts and "enum" not in term.keywords and all([[*p.keywords] for p in own] == [["enum"]] for own in parts):
        term.keywords["enum"] = {key: value for (part,) in parts for key, value in part.get("enum").items()}
        del term.keywords["anyOf"]


def _tag_values(branch: Term, tag: str | None) -> list[Hashable] | None:
    """Returns the values that a branch is limited to, or that its required property `tag` is."""
    parts = branch.parts
    if tag is not None:
        if not (any(p.get("type") == {"object"} for p in parts) and any(tag in p.get("required", []) for p in parts)):
            return None
        parts = [inner for part in parts for inner in part.get("properties", {}).get(tag, ANYTHING).parts]
    return next((list(part.get("enum")) for part in parts if "enum" in part.keywords), None)


def _differ(groups: list[list[Hashable] | None]) -> bool:
    values = [value for group in groups for value in group or ()]
    return None not in groups and len(set(values)) == len(values)

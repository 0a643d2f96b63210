"""Writes the literals and JSON rules of a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping

from hotloop.structured_output.schema import CALENDAR_FORMATS, Schema, close_objects, reachable

ANY = "(?s:.)"
GUARDED = '%json {"x-guarded": true'  # This starts the rule for JSON that needs the guard.
# With free white space, a model can go on for ever inside the smallest schema.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# With \u escapes, an object that allows other keys could respell one of its own, and so escape that key's schema.
_LAYOUT["json_allowed_escapes"] = 'nrbtf\\"'


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def literal(text: str, tokens: Mapping[str, int]) -> str:
    """Returns the rule for a fixed text. `tokens` has the id of each marker that is a single token."""
    pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
    return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else quoted(piece) for piece in pieces if piece)


def json_of(schema: Schema, lenient: bool) -> str:
    """Returns the rule for JSON of a schema. If `lenient`, llguidance ignores keywords that it cannot enforce."""
    from hotloop.structured_output.guard import SET, needs_guard  # Most requests have no schema.

    schema = json.loads(json.dumps(schema))
    close_objects(schema)
    for part in reachable(schema):
        regex = CALENDAR_FORMATS.get(str(part.get("format")))
        if regex and isinstance(part.setdefault("allOf", []), list):  # The schema may have a pattern of its own.
            part["allOf"].append({"pattern": f"^{regex}$"})
        if not lenient and "uniqueItems" in part:
            part[SET] = part.pop("uniqueItems")
    schema.pop("x-guarded", None)
    mark = {"x-guarded": True} if not lenient and needs_guard(schema) else {}
    return "%json " + json.dumps(mark | schema | {"x-guidance": _LAYOUT | {"lenient": lenient}})

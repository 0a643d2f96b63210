"""Finds the parts of a conversation that a prompt lacks, in whatever notation its template writes them."""

import json
import re

from hotloop.chat.template import plain_messages
from hotloop.chat.tools import Tool

GUEST = {
    "type": "object",
    "properties": {
        "surname": {"type": "string", "description": "As in the passport.", "maxLength": 61},
        "description": {"type": "string", "description": "How to know the guest."},
    },
    "required": ["surname"],
}
BOOK = Tool(
    "book",
    "Books a room.",
    {
        "type": "object",
        "properties": {
            "guest": {"$ref": "#/$defs/Guest"},
            "others": {"type": "array", "items": {"$ref": "#/$defs/Guest"}},
            "floor": {"type": "integer", "enum": [771, 772], "default": 771, "description": "Where it is."},
            "meals": {"type": "array", "items": {"type": "string", "enum": ["breakfast", "supper"]}},
            "type": {"anyOf": [{"type": "string", "pattern": "^suite"}, {"type": "null"}], "default": None},
        },
        "required": ["guest"],
        "$defs": {"Guest": GUEST},
    },
)
# A notation may show these by its shape, or they tell a model nothing.
_UNSPELLED = "type", "title", "$schema", "$ref"


def _values(value):
    if isinstance(value, dict):
        return [text for key, inner in value.items() for text in (key, *_values(inner))]
    if isinstance(value, list):
        return [text for inner in value for text in _values(inner)]
    return [] if value is None or isinstance(value, bool) else [str(value)]


def _schema_values(schema):
    if isinstance(schema, list):
        yield from (text for inner in schema for text in _schema_values(inner))
    elif not isinstance(schema, dict):
        yield from _values(schema)
    else:
        for keyword, value in schema.items():
            if keyword in ("properties", "$defs"):
                yield from value if keyword == "properties" else ()
                yield from _schema_values(list(value.values()))
            elif keyword not in _UNSPELLED:
                yield from _schema_values(value)


def _spellings(text):
    return [text, *(quoted[1:-1] for quoted in (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text)))]


def missing_from(prompt, conversation):
    """Returns the texts, names, arguments, descriptions and values of schemas that the prompt does not spell."""
    texts = []
    for message in plain_messages(conversation.messages):
        calls = [call["function"] for call in message.get("tool_calls", ())]
        texts += [message["content"], *_values([[call["name"], call["arguments"]] for call in calls])]
    for tool in conversation.tools:
        texts += [tool.name, tool.description or "", *_schema_values(tool.parameters)]

    def is_spelled(text):
        reworded = re.sub("(?<=[Rr]easoning )effort", "strength", text)  # Some templates put in their model's own term.
        return any(form in prompt for own in (text, reworded) for form in _spellings(own))

    return [text[:200] for text in map(str.strip, texts) if not is_spelled(text)]

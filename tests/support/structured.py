"""Schemas and tools, and the answers that a server gives for them."""

import json

from support.serving import CHAT, user

BOUNDED = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "share": {"type": "number", "minimum": 0, "maximum": 1},
        "when": {"type": "string", "format": "date-time"},
        "count": {"type": "integer"},
        "tags": {"type": "array", "maxItems": 2, "items": {"allOf": [{"$ref": "#/$defs/tag"}]}},
    },
    "required": ["name", "share", "when", "count", "tags"],
    "$defs": {"tag": {"type": "object", "properties": {"on": {"enum": [True, None, "é"]}}}},
}


def answers(server, **options):
    body = {"messages": user("Go"), "temperature": 1, "seed": 1, "n": 4, "max_tokens": 1000} | options
    return server.ask(CHAT, **body)["choices"]


TOOLS = [
    {"type": "function", "function": {"name": "get", "parameters": BOUNDED["$defs"]["tag"]}},
    {"type": "function", "function": {"name": "get_time"}},
]


def calls_of(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]

"""How a call's arguments are spelled: as JSON, as a tag for each parameter, or as literals with a quoting token."""

import json
import re
from typing import Any, Literal, TypeAlias

Notation: TypeAlias = Literal["json", "tags", "literals"]

PARAMETER, END_PARAMETER, END_FUNCTION = "<parameter=", "</parameter>", "</function>"
QUOTE = '<|"|>'
TAG_KEY, BARE_KEY = re.compile(r"[^<>\n]*"), re.compile(r'[^<"\n:,{}\[\]]*')


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_tag_value(value: object) -> str:
    return value if isinstance(value, str) else as_json(value)


def as_key(key: str) -> str:
    return key if key and key == key.strip() and BARE_KEY.fullmatch(key) else as_literal(key)


def as_literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{as_key(key)}:{as_literal(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_literal, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else as_json(value)


def spell(notation: Notation, arguments: Any) -> str:
    if notation == "tags":
        return "".join(f"{PARAMETER}{key}>\n{as_tag_value(v)}\n{END_PARAMETER}\n" for key, v in arguments.items())
    return as_json(arguments) if notation == "json" else as_literal(arguments)

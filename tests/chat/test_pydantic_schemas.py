"""Whatever is written for the schema of a Pydantic type is valid by that schema, and parses as that type."""

import datetime
import enum
import ipaddress
import json
import re
import uuid
from collections import deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal, NamedTuple
from zoneinfo import ZoneInfo

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter, confloat, conint, conset, constr

from support.suites import quick
from support.walks import grammar_of, walker_fixture  # noqa: F401


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Cat(BaseModel, frozen=True):
    kind: Literal["cat"] = "cat"
    lives: conint(ge=1, le=9) = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"


class Tree(BaseModel):
    tags: set[Colour]
    children: list["Tree"] = []


class Point(NamedTuple):
    x: int
    y: float = 0


class Upload(BaseModel):
    tags: set[str]
    path: Path
    data: bytes
    id: pydantic.UUID4
    password: pydantic.SecretStr


DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
OWN = """UUID1 UUID3 UUID5 UUID7 SecretBytes AnyUrl AnyHttpUrl HttpUrl IPvAnyAddress IPvAnyInterface IPvAnyNetwork
AwareDatetime Base64Bytes Base64UrlBytes PositiveInt NegativeFloat PositiveFloat StrictBool ByteSize JsonValue Json"""
ADDRESSES = [f"IPv{version}{kind}" for version in "46" for kind in ("Address", "Interface", "Network")]
TYPES = {name: getattr(pydantic, name) for name in OWN.split()} | {name: getattr(ipaddress, name) for name in ADDRESSES}
TYPES |= {own.__name__: own for own in (Upload, Tree, Point, uuid.UUID, re.Pattern, Fraction, ZoneInfo)}
TYPES |= {own.__name__: own for own in (datetime.date, datetime.time, datetime.datetime, datetime.timedelta)}
TYPES |= {
    "frozenset": frozenset[int],
    "set of models": frozenset[Cat],
    "set of two or more": conset(constr(max_length=1), min_length=2),
    "optional set": set[bool] | None,
    "tuple": tuple[int, str, Colour],
    "open tuple": tuple[float, ...],
    "deque": deque[int],
    "keys of a pattern": dict[constr(pattern="^[a-c]+$", max_length=3), int],
    "keys of a length": dict[constr(min_length=2), int],
    "keys of an enum": dict[Colour, int],
    "keys of a format": dict[datetime.date, int],
    "counted keys": Annotated[dict[str, bool], Field(min_length=2, max_length=3)],
    "discriminated union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "multiple of 7": conint(multiple_of=7, gt=0),
    "multiple of 0.05": confloat(multiple_of=0.05, ge=-10, lt=100),
    "unicode pattern": constr(pattern=r"^\p{Lu}\p{Ll}+$"),
    "Json of a model": pydantic.Json[Cat],
    "Json of a list": pydantic.Json[list[int]],
    "Decimal": Decimal,
}
# The schemas of these say less than Pydantic checks. That of Decimal is the same as that of `float | str`.
NOT_IN_THE_SCHEMA = "AnyHttpUrl", "ByteSize", "Decimal"
TYPES["Decimal with a pattern"] = Annotated[Decimal, pydantic.WithJsonSchema({"type": "string", "pattern": DECIMAL})]


@pytest.mark.parametrize("name", quick(list(TYPES), "Upload", "discriminated union"))
def test_outputs_parse(walker, name):
    adapter = TypeAdapter(TYPES[name])
    schema = adapter.json_schema()
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    texts = list(walker.walks(grammar_of(schema), 8 if name == "Upload" else 40))
    assert len(set(texts)) > 1
    for text in texts:
        if name != "unicode pattern":  # Python's own regexes cannot read it.
            validator.validate(json.loads(text))
        if name not in NOT_IN_THE_SCHEMA:
            adapter.validate_json(text)

"""Describes a tool that a request offers to the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hotloop.core.errors import InputError, brief
from hotloop.structured_output.strict import enforceable


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. The arguments of a `strict` one are always valid by its schema."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = False

    def described(self) -> dict[str, Any]:
        """Returns the tool in OpenAI's form, which is what templates expect."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The schema of its arguments. For a strict tool, this raises `InputError` unless it can be enforced."""
        given = self.parameters or {"properties": {}}
        if not self.strict:
            return given | {"type": "object"}
        stated = given.get("type", "object")
        if "object" not in (stated if isinstance(stated, list) else [stated]):
            raise InputError(f"the parameters of the strict tool {brief(self.name)} must have the type object", "tools")
        return enforceable(given | {"type": "object"}, "tools")

    @cached_property
    def grammar_schema(self) -> dict[str, Any]:
        """The schema that a grammar holds its arguments to. Rewriting it takes time, so check its size first."""
        return self.schema if self.strict else enforceable(self.schema, "tools", strict=False)

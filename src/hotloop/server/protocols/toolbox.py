"""Presents the tools of a Responses request as one flat list of functions, which is all that a chat template takes."""

from collections.abc import Iterable
from itertools import chain, count
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from hotloop.chat.tools import Tool
from hotloop.core import checks
from hotloop.core.errors import InputError, brief
from hotloop.server.protocols.body import MAX_TOOLS
from hotloop.server.protocols.errors import Json

# Codex offers these on every request, for OpenAI's servers to run. A model may always choose not to call them.
_HOSTED = "web_search", "image_generation"
_SDK_KEYS: Json = {"function": {"parameters": None, "strict": None}, "namespace": {"description": "", "tools": []}}
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Struct, omit_defaults=True):
    """The grammar that a custom tool's input must follow."""

    type: str
    syntax: str | None = None
    definition: str | None = None


class OfferedTool(Struct, omit_defaults=True):
    """An entry of `tools`: a function, a custom tool, a tool search, a namespace of those, or a hosted tool."""

    type: str = ""  # The listing of an MCP server gives none.
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # Only a custom tool has this.
    execution: str | None = None  # Only a tool search has this.
    tools: "list[OfferedTool] | None" = None  # Only a namespace has these.

    @property
    def is_hosted(self) -> bool:
        """Tells whether OpenAI would run it. A search there would find nothing, since the prompt has every tool."""
        return self.type.startswith(_HOSTED) or (self.type == "tool_search" and self.execution != "client")

    def echoed(self) -> dict[str, Any]:
        """Returns the tool as a response lists it. OpenAI's SDK needs some keys even if they are empty."""
        return {**_SDK_KEYS.get(self.type, {}), **msgspec.to_builtins(self)}


class Address(NamedTuple):
    """The name and namespace by which the client knows a tool."""

    name: str
    namespace: str | None = None

    @property
    def joined(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class Toolbox:
    """The tools of one request, each under a unique name for the model."""

    def __init__(self, offered: Iterable[OfferedTool]) -> None:
        """A tool that is offered again replaces the earlier one."""
        self._offered: dict[Address, OfferedTool] = {}
        prefaces: dict[Address, str] = {}
        for tool in offered:
            if tool.type == "namespace":
                if not tool.name:
                    raise InputError("in tools, each namespace needs a name", "tools")
                addresses = [self._add(inner, tool.name) for inner in tool.tools or ()]
                if addresses and tool.description:  # It can be long, so it is said once.
                    prefaces[addresses[0]] = f"About all {tool.name} tools: {tool.description}"
            elif not tool.is_hosted:
                self._add(tool, None)
        checks.length("tools", self._offered, MAX_TOOLS)

        self._addresses: dict[str, Address] = {}
        numbers = count(2)
        for address in sorted(self._offered, key=lambda address: bool(address.namespace)):
            candidates = chain([address.joined], (f"{address.joined}_{number}" for number in numbers))
            self._addresses[next(name for name in candidates if name not in self._addresses)] = address
        self._names = {address: name for name, address in self._addresses.items()}
        self._namesakes: dict[str, list[Address]] = {}
        for address in self._offered:
            self._namesakes.setdefault(address.name, []).append(address)
        self.functions = [_function(self._names[a], tool, prefaces.get(a)) for a, tool in self._offered.items()]

    def _add(self, tool: OfferedTool, namespace: str | None) -> Address:
        if tool.type not in ("function", "custom", "tool_search"):
            raise InputError(f"tools of type {brief(tool.type)} are not supported; offer a function instead", "tools")
        if not (name := "tool_search" if tool.type == "tool_search" else tool.name):
            raise InputError(f"in tools, each tool of type {tool.type} needs a name", "tools")
        self._offered[Address(name, namespace)] = tool
        return Address(name, namespace)

    def name_of(self, name: str, namespace: str | None) -> str:
        """Returns the name that the model knows. The namespace may be left out if only one tool has that name."""
        address, namesakes = Address(name, namespace or None), self._namesakes.get(name, [])
        return self._names.get(namesakes[0] if not namespace and len(namesakes) == 1 else address, address.joined)

    def chosen(self, name: str, namespace: str | None) -> str:
        """Returns the model's name for a tool in `tool_choice`, and raises if several tools fit."""
        if not namespace and Address(name) not in self._names and len(self._namesakes.get(name, ())) > 1:
            raise InputError(f"several namespaces have {brief(name)}; give tool_choice a namespace", "tool_choice")
        return self.name_of(name, namespace)

    def names_in(self, namespace: str) -> list[str]:
        return [name for address, name in self._names.items() if address.namespace == namespace]

    def names_of(self, tools: Iterable[OfferedTool]) -> list[str]:
        addresses = [
            Address(inner.name or "", tool.name if tool.type == "namespace" else None)
            for tool in tools
            for inner in tool.tools or [tool]
        ]
        return [self._names[address] for address in addresses if address in self._names]

    def called(self, name: str) -> tuple[str, Address]:
        """Returns the type and address of the tool that the model called. Models sometimes leave the namespace out."""
        address = self._addresses.get(name) or self._addresses.get(self.name_of(name, None))
        return (self._offered[address].type, address) if address else ("function", Address(name))


def _function(name: str, tool: OfferedTool, preface: str | None) -> Tool:
    """Returns a tool as a function. A custom tool takes free text, so it gets one string parameter."""
    rule = None
    if tool.format and tool.format.definition:
        rule = f"The input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
    description = "\n\n".join(filter(None, [tool.description, rule, preface]))
    return Tool(name, description, _FREE_TEXT if tool.type == "custom" else tool.parameters, bool(tool.strict))

"""The tool format of Phi-4-mini, and the `functools` one that FireFunction and vLLM's template for Phi-4-mini use."""

import json
from datetime import date

from hotloop.chat.formats.json_calls import JsonFormat
from hotloop.chat.histories import Content

_SYSTEM = {"role": "system", "content": "You are a helpful assistant that can call these tools."}


class Phi(JsonFormat):
    """Calls are `<|tool_call|>[{"name": ..., "arguments": ...}]<|/tool_call|>`."""

    name = "Phi-4-mini"
    signature = "tools", "<|tool|>", "<|/tool|>"
    markers = "<|tool_call|>", "<|/tool_call|>"
    head, between, tail = "<|tool_call|>[", ", ", "]<|/tool_call|>"

    def fit_tools(self, content: Content, template: str) -> Content:
        """Gives the tools to the system message as JSON text, which is the only place where the template looks."""
        if not content.tools:
            return content
        first, *rest = content.messages if content.messages[0]["role"] == "system" else [_SYSTEM, *content.messages]
        return content._replace(messages=[first | {"tools": _listed(content)}, *rest])


class Functools(JsonFormat):
    """Calls are `functools[{"name": ..., "arguments": ...}]`."""

    name = "functools"
    signature = markers = ("functools[",)
    head, between, tail = "functools[", ", ", "]"

    def fit_tools(self, content: Content, template: str) -> Content:
        """Also gives the tools and the date as the two variables that FireFunction's template cannot do without."""
        needed = {"functions": _listed(content), "datetime": f"{date.today():%b %d %Y}"}
        return content._replace(variables=needed | content.variables)


def _listed(content: Content) -> str:
    return json.dumps([tool.get("function", tool) for tool in content.tools], ensure_ascii=False, default=str)

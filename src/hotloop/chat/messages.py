"""From a conversation to a prompt. Nothing that the client sent is left out, and its text stays text."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from hotloop.chat.fitting import Content, Fit, Probe, Tools, fits
from hotloop.chat.histories import Messages
from hotloop.chat.template import ChatTemplate, plain_messages
from hotloop.chat.tools import GENERIC, HARMONY, NO_ANALYSIS, Tool, ToolFormat, recognise
from hotloop.core.errors import InputError, RejectionError, brief
from hotloop.tokenizer.tokenizer import MarkedText

_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}  # harmony has three
_EFFORTS |= dict.fromkeys(["high", "xhigh", "max"], "high")


@dataclass(frozen=True)
class Conversation:
    """The messages and tools that a prompt is made from."""

    messages: Messages  # in OpenAI's form
    tools: Sequence[Tool] = ()
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_last: bool = False
    effort: str | None = None  # for harmony, unless the variables have one
    # From Python, these tools and the messages reach the template unchanged, unless it would then lose a part.
    given_tools: list[Any] | None = None

    @classmethod
    def as_given(cls, messages: object, tools: Any = None, variables: Any = None) -> "Conversation":
        """Checks a conversation that a Python caller has written."""
        if not (tools is None or (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools))):
            raise InputError(f"tools must be a list of dicts, not {brief(tools)}", "tools")
        if not (variables is None or isinstance(variables, Mapping)):
            raise InputError(f"chat_template_kwargs must be a dict, not {brief(variables)}", "chat_template_kwargs")
        tools = list(tools or ())
        return cls(plain_messages(messages), list(map(_read_tool, tools)), dict(variables or {}), given_tools=tools)

    def without_tools(self) -> "Conversation":
        return replace(self, tools=(), given_tools=None if self.given_tools is None else [])

    @property
    def argument_chars(self) -> int:
        """The length of the earlier calls' arguments that have yet to be parsed."""
        calls = [call for message in self.messages for call in message.get("tool_calls") or ()]
        arguments = [call["function"]["arguments"] for call in calls] if self.given_tools is None else []
        return sum(len(text) for text in arguments if isinstance(text, str))

    @property
    def last_text(self) -> str:
        text: str = plain_messages(self.messages[-1:])[0]["content"]
        return text


class Rendered(NamedTuple):
    text: MarkedText
    format: ToolFormat  # in which the prompt asks for calls


def _read_tool(tool: Mapping[str, Any]) -> Tool:
    """Reads a tool in OpenAI's form, or its bare function, which is what some templates take."""
    function = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
    name, parameters = function.get("name"), function.get("parameters")
    if not isinstance(name, str) or not isinstance(parameters, Mapping | None):
        raise InputError(f"a tool needs a name, and its parameters must be a JSON schema: {brief(tool)}", "tools")
    return Tool(name, function.get("description"), dict(parameters or {}), bool(function.get("strict")))


def prompt_for(template: ChatTemplate, conversation: Conversation) -> Rendered:
    """Renders a conversation with the model's chat template."""
    as_given, variables = conversation.given_tools is not None, conversation.variables
    tools = conversation.given_tools or [tool.described() for tool in conversation.tools]
    if recognise(template.source(bool(tools))) is HARMONY and not as_given:
        variables = variables | {"reasoning_effort": _harmony_effort(conversation)}
    renderer = _Renderer(template, bool(tools), conversation.add_generation_prompt, conversation.continue_last)
    return renderer.prompt(Content(plain_messages(conversation.messages), tools, variables), as_given)


class _Renderer:
    def __init__(self, template: ChatTemplate, has_tools: bool, opens_answer: bool, continue_last: bool) -> None:
        self._template, self._source = template, template.source(has_tools)
        self._format, self._opens_answer = recognise(self._source), opens_answer and not continue_last
        self._end = str(secrets.randbits(128)) if continue_last else ""  # shows where the last message stops

    def prompt(self, content: Content, as_given: bool) -> Rendered:
        controls = self._template.controls
        mark = controls.unused_mark(content)
        messages = [controls.marked_message(message, mark) for message in content.messages]
        variables = {name: controls.marked(value, mark) for name, value in content.variables.items()}
        marked = Content(messages, controls.marked(content.tools, mark), variables)
        fit = self._first_whole_fit(marked, as_given)
        render_unmarked = None if marked == content else partial(self._render, fit, content)
        return Rendered(controls.prompt(self._render(fit, marked), mark, render_unmarked), self._format_of(fit))

    def _format_of(self, fit: Fit) -> ToolFormat:
        return GENERIC if fit.tools == Tools.GENERIC else self._format

    def _first_whole_fit(self, content: Content, as_given: bool) -> Fit:
        probe, rejection, loss = Probe(content, self._format.framing), None, None
        for fit in fits(content, self._format, self._source, as_given):
            try:
                if not (loss := probe.loss(self._render(fit, probe.content))):
                    return fit
            except RejectionError as error:
                rejection = rejection or error
        raise loss or rejection or InputError("each of tool_calls needs a function's name and arguments", "messages")

    def _render(self, fit: Fit, content: Content) -> str:
        last = content.messages[-1]
        content = content._replace(messages=[*content.messages[:-1], last | {"content": last["content"] + self._end}])
        (messages, tools, variables), preambles = fit.applied(content, self._format_of(fit), self._source)
        text = preambles.restored(self._template.render(messages, self._opens_answer, tools or None, variables))
        is_harmony = self._format is HARMONY and fit.tools > Tools.AS_GIVEN
        if is_harmony and variables.get("enable_thinking") is False and text.endswith("assistant"):
            text += NO_ANALYSIS
        if self._end not in text:
            raise RejectionError(
                "this model's chat template leaves out the last message, so it cannot go on", "messages"
            )
        return text[: text.index(self._end)] if self._end else text


def _harmony_effort(conversation: Conversation) -> str:
    variables = conversation.variables
    effort = variables.get("reasoning_effort") or conversation.effort or "medium"
    if not isinstance(effort, str) or effort not in _EFFORTS:
        fault = f"the reasoning effort must be one of {', '.join(_EFFORTS)}, not {brief(effort)}"
        raise InputError(fault, "reasoning_effort")
    return _EFFORTS["none" if variables.get("enable_thinking") is False else effort]

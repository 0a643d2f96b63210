"""From a conversation to a prompt. Nothing that the client sent is left out, and its text stays text."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
    messages: Messages  # in OpenAI's form
    tools: Sequence[Tool] = ()
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_last: bool = False
    effort: str | None = None  # for harmony, unless the variables have one

    @property
    def last_text(self) -> str:
        text: str = plain_messages(self.messages[-1:])[0]["content"]
        return text


class Rendered(NamedTuple):
    text: MarkedText
    format: ToolFormat  # in which the prompt asks for calls


def prompt_for(template: ChatTemplate, conversation: Conversation) -> Rendered:
    """Renders a request to the server, whose answer will be parsed."""
    tools = [tool.described() for tool in conversation.tools]
    variables = conversation.variables
    if recognise(template.source(bool(tools))) is HARMONY:
        variables = variables | {"reasoning_effort": _harmony_effort(conversation)}
    renderer = _Renderer(template, bool(tools), conversation.add_generation_prompt, conversation.continue_last)
    return renderer.prompt(Content(plain_messages(conversation.messages), tools, variables), as_given=False)


def prompt_as_given(
    template: ChatTemplate, messages: object, add_generation_prompt: bool, tools: Any, variables: Any
) -> MarkedText:
    """Renders a call from Python. The template gets it as transformers would pass it on, unless that loses a part."""
    if not (tools is None or (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools))):
        raise InputError(f"tools must be a list of dicts, not {brief(tools)}", "tools")
    if not (variables is None or isinstance(variables, Mapping)):
        raise InputError(f"chat_template_kwargs must be a dict, not {brief(variables)}", "chat_template_kwargs")
    content = Content(plain_messages(messages), list(tools or ()), dict(variables or {}))
    return _Renderer(template, bool(tools), add_generation_prompt, False).prompt(content, as_given=True).text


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

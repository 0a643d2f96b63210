"""Fits the conversations that clients send to what a model's template can take."""

import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from hotloop.core.errors import InputError, RejectionError, brief
from hotloop.text.chat import ChatTemplate, Message, plain_messages
from hotloop.text.histories import Messages, fit_history, with_named_arguments
from hotloop.text.tools import GENERIC, HARMONY, NO_ANALYSIS, Tool, ToolFormat, recognise

_INSTRUCTIONS = """You can call these functions:
{}

To call one, answer in this form. Its result will come back between <tool_response> tags.
{}"""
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


def prompt_for(template: ChatTemplate, conversation: Conversation) -> str:
    source = template.source(bool(conversation.tools))
    format, tools = recognise(source), [tool.described() for tool in conversation.tools]
    messages = plain_messages(conversation.messages)
    if format.notation != "json":
        messages = [with_named_arguments(message) for message in messages]
    if format is GENERIC or "tool_calls" not in source:
        messages = _with_calls_as_text(messages, format)
    if format is GENERIC:
        messages, tools = _with_generic_tools(messages, tools), []
    elif format is HARMONY:
        conversation = _with_known_effort(conversation)
    messages, preambles = fit_history(messages, format, source)

    end = secrets.token_hex(16) if conversation.continue_last else ""  # shows where the last message stops
    messages[-1]["content"] += end
    text = preambles.restored(_render(template, messages, tools, conversation))
    if format is HARMONY and conversation.variables.get("enable_thinking") is False and text.endswith("assistant"):
        text += NO_ANALYSIS
    if end not in text:
        raise InputError("this model's chat template leaves out the last message, so it cannot go on", "messages")
    return text[: text.index(end)] if end else text


def _render(template: ChatTemplate, messages: Messages, tools: Messages, conversation: Conversation) -> str:
    """Templates may reject or drop a late system message, or any, or two user messages in a row."""

    def render(messages: Messages) -> str:
        opening = conversation.add_generation_prompt and not conversation.continue_last
        return template.render(messages, opening, tools or None, conversation.variables)

    leading = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    with suppress(RejectionError):
        text = render(messages)
        systems = [message["content"].strip() for message in messages if message["role"] == "system"]
        if all(system in text for system in systems[:2] + systems[-1:]):
            return text
        if len(systems) == leading == 1:  # it may only have been rewritten
            if render([messages[0] | {"content": messages[0]["content"] + "x"}, *messages[1:]]) != text:
                return text
            leading = 0
    with suppress(RejectionError):
        return render(_folded(messages, leading))
    return render(_folded(messages, 0))


def with_any_system(render: Callable[[Sequence[Message]], str], messages: Sequence[Message]) -> str:
    """Renders messages as they are, unless they have a system message and the template rejects them."""
    try:
        return render(messages)
    except RejectionError:
        plain = plain_messages(messages)
        if not any(message["role"] == "system" for message in plain):
            raise
        return render(_folded(plain, 0))


def _folded(messages: Messages, systems: int) -> Messages:
    """System messages after the first `systems` become the user's, and neighbours of one role are joined."""
    roles = ["user" if m["role"] == "system" and n >= systems else m["role"] for n, m in enumerate(messages)]
    folded = []
    for role, pairs in groupby(zip(roles, messages, strict=True), key=lambda pair: pair[0]):
        group = [message for _, message in pairs]
        if role in ("system", "user"):
            group = [{"role": role, "content": "\n\n".join(message["content"] for message in group)}]
        folded += group
    return folded


def _with_calls_as_text(messages: Messages, format: ToolFormat) -> Messages:
    for message in messages:
        if calls := message.pop("tool_calls", None):
            written = format.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            message["content"] = "\n".join(filter(None, [message["content"], written]))
    return messages


def _with_generic_tools(messages: Messages, tools: Messages) -> Messages:
    fitted: Messages = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = "\n".join(f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            fitted.append({"role": "user", "content": results})
        else:
            fitted += group
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = _INSTRUCTIONS.format(listed, GENERIC.write([("NAME", {"PARAMETER": "VALUE"})]))
        own = [fitted.pop(0)["content"]] if fitted[0]["role"] == "system" else []
        fitted.insert(0, {"role": "system", "content": "\n\n".join([*own, text])})
    return fitted


def _with_known_effort(conversation: Conversation) -> Conversation:
    variables = conversation.variables
    effort = variables.get("reasoning_effort") or conversation.effort or "medium"
    if not isinstance(effort, str) or effort not in _EFFORTS:
        fault = f"the reasoning effort must be one of {', '.join(_EFFORTS)}, not {brief(effort)}"
        raise InputError(fault, "reasoning_effort")
    effort = "none" if variables.get("enable_thinking") is False else effort
    return replace(conversation, variables=variables | {"reasoning_effort": _EFFORTS[effort]})

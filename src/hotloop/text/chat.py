"""Renders a conversation with the checkpoint's chat template, in a sandbox, as transformers would."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hotloop.core.documents import Document, read_text
from hotloop.core.errors import CheckpointError, InputError, brief, reason
from hotloop.text.defaults import special_tokens

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        self._folder, self._special_tokens = folder, special_tokens(folder)
        self._sources = _find_templates(folder)

    def __bool__(self) -> bool:
        return bool(self._sources)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        source = (tools and self._sources.get("tool_use")) or self._sources.get("default")
        if not source:
            raise InputError("this model has no chat template; give it a plain prompt (generate, or --raw)", "messages")
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError(f"messages must be a list of at least one message, not {brief(messages)}", "messages")
        if tools and "tools" not in source:
            raise InputError("this model's chat template has no place for tools; describe them in a message", "tools")
        plain = [_plain_message(message) for message in messages]
        try:
            template = _compile(source)
        except (TemplateSyntaxError, RecursionError) as error:
            raise CheckpointError(f"the chat template in {self._folder} is invalid: {reason(error)}") from error
        try:
            context = {**self._special_tokens, "documents": None, **(variables or {})}
            return template.render(context, messages=plain, tools=tools, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # a template is a program, and can fail as any program can
            raise InputError(f"the chat template rejected these messages: {reason(error)}", "messages") from error


def _find_templates(folder: Path) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").exists():
        return {"default": read_text(path).replace("\r\n", "\n")}
    for name in ("tokenizer_config.json", "chat_template.json"):
        config = Document.read(folder / name, optional=True)
        if isinstance(entries := config.values.get("chat_template"), list):
            named = [Document(entry if isinstance(entry, dict) else {}, config.source) for entry in entries]
            return {entry.text("name"): entry.text("template") for entry in named}
        if "chat_template" in config:
            return {"default": config.text("chat_template")}
    return {}


def _plain_message(message: object) -> dict[str, Any]:
    """In the form that templates expect: content as one string, and a tool call's arguments as an object."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"each message must be a dict with a role, not {brief(message)}", "messages")
    plain = {name: value for name, value in message.items() if value is not None}
    if "content" not in message and message["role"] != "assistant":
        raise InputError(f"this message has no content: {brief(message)}", "messages")
    content = plain.get("content", "")
    plain["content"] = "\n".join(map(_part_text, content if isinstance(content, list | tuple) else [content]))
    if isinstance(plain.get("tool_calls"), list | tuple):
        plain["tool_calls"] = [_plain_call(call) for call in plain["tool_calls"]]
    return plain


def _part_text(part: object) -> str:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type", "text") == "text" else part
    if not isinstance(text, str):
        raise InputError(f"a message's content must be text, not {brief(part)}", "messages")
    return text


def _plain_call(call: Any) -> Any:
    with suppress(TypeError, KeyError, ValueError, RecursionError):  # anything else goes to the template as it is
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compile(source: str) -> Template:
    extensions: list[str | type[Extension]] = ["jinja2.ext.loopcontrols", _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_reject, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    return environment.from_string(source)

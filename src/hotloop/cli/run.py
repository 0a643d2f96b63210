"""`hotloop run` prints one answer, or holds a conversation."""

import io
import json
import re
import signal
import sys
import time
from argparse import Namespace
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from hotloop.cli.piped import piped_text
from hotloop.config import EngineOptions
from hotloop.core.errors import HotloopError, InputError, brief, reason
from hotloop.core.logging import notice, warn
from hotloop.engine.engine import Engine
from hotloop.frontend.arguments import ChatOptions, chat_request, prompt_request, with_params
from hotloop.frontend.frontend import Frontend
from hotloop.outputs import CompletionOutput, ToolCall
from hotloop.sampling_params import SamplingParams, StructuredOutputsParams

CHAT_TEMPERATURE = 0.5  # At 1, which is what a silent generation config means, small models ramble.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def answer(flags: Namespace, options: EngineOptions, params: SamplingParams) -> None:
    for name in ("system", "messages", "tools", "tool-choice") if flags.raw else ():
        if getattr(flags, name.replace("-", "_")) is not None:
            raise InputError(f"--{name} needs the chat template, which --raw skips; drop one of them")
    prompt, tools = flags.prompt, _read_json(flags.tools, list)
    opening = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    opening += _read_json(flags.messages, list) or []
    if flags.json_schema:
        params.structured_outputs = StructuredOutputsParams(json=_read_json(flags.json_schema, dict))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    terminal = sys.stdin is not None and sys.stdin.isatty()
    conversing, given = terminal and prompt is None, "" if prompt in (None, "-") else prompt
    piped = piped_text(optional=bool(given)) if prompt == "-" or not terminal else ""
    if not (conversing or given or piped):
        raise InputError("the prompt is empty; give it as an argument, or pipe it in", "prompt")
    with closing(Engine(flags.model, options)) as engine, closing(Frontend.of(engine)) as frontend:
        frontend.check_generates()
        chat_options = ChatOptions(tools=tools, tool_choice=flags.tool_choice or "auto")
        chat = _Chat(engine, frontend, params, flags.raw, opening, chat_options)
        if conversing:
            chat.converse()
        else:
            chat.reply("\n\n".join(filter(None, [given, piped])))


def _read_json(path: Path | None, kind: type) -> Any:
    if path is None:
        return None
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as JSON: {reason(error)}") from error
    if not isinstance(value, kind):
        raise InputError(f"{path} must hold a JSON {'list' if kind is list else 'object'}, not {brief(value)}")
    return value


class _Screen:
    """Prints an answer and its tool calls to stdout, and its reasoning to stderr."""

    def __init__(self) -> None:
        self.content: list[str] = []
        self.calls: list[ToolCall] = []
        self._is_reasoning = self._follows_call = False

    def show(self, piece: CompletionOutput) -> None:
        if piece.reasoning:
            self._is_reasoning = True
            _print(piece.reasoning, sys.stderr)
        if text := piece.text if piece.content is None else piece.content:
            self.end_reasoning()
            self.content.append(text)
            _print(("\n" if self._follows_call else "") + text, sys.stdout)
            self._follows_call = False
        for call in piece.tool_calls or ():
            self.end_reasoning()
            _print(("\n" if self.content or self.calls else "") + json.dumps(asdict(call)), sys.stdout)
            self.calls.append(call)
            self._follows_call = True

    def end_reasoning(self) -> None:
        if self._is_reasoning:
            _print("\n\n", sys.stderr)
        self._is_reasoning = False


def _print(text: str, stream: TextIO) -> None:
    """A model's text must not be able to drive the terminal, so control characters are left out there."""
    print(_CONTROLS.sub("", text) if stream.isatty() else text, end="", file=stream, flush=True)


@dataclass
class _Chat:
    """A conversation with a model on the terminal. With `raw`, each prompt is continued as it is instead."""

    engine: Engine
    frontend: Frontend
    params: SamplingParams
    raw: bool
    opening: list[Any]
    options: ChatOptions

    def __post_init__(self) -> None:
        if self.params.temperature is None:
            self.params.temperature = self.frontend.inputs.defaults.sampling.get("temperature", CHAT_TEMPERATURE)
        if not (self.raw or self.opening or self.options["tools"] or self.frontend.renderer.template):
            notice("this model has no chat template, so it will continue the text as it is")
            self.raw = True
        self._turns: list[dict[str, Any]] = []

    def converse(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        notice("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves")
        while True:
            try:
                line = input("> ").strip()
            except EOFError:
                print()
                return
            if line == "/clear":
                self._turns.clear()
            elif line:
                try:
                    self.reply(line)
                except InputError as error:
                    warn(f"{error}, or /clear the conversation")
                except KeyboardInterrupt:
                    pass

    def reply(self, prompt: str) -> None:
        turn = {"role": "user", "content": prompt}
        messages = [*self.opening, *self._turns, turn]
        request = prompt_request(prompt) if self.raw else chat_request(messages, **self.options)
        generation = self.frontend.prepare(with_params(request, self.params))
        screen, moments = _Screen(), [time.perf_counter()]
        try:
            with closing(self.engine.stream(generation.requests[0])) as outputs:
                for piece in chain.from_iterable(map(generation.parsed, outputs)):
                    if piece.finish_reason == "error":
                        raise HotloopError(str(piece.stop_reason))
                    moments.append(time.perf_counter())
                    screen.show(piece)
        finally:
            said = {"role": "assistant", "content": "".join(screen.content), "tool_calls": screen.calls or None}
            self._turns += [turn, said]
            screen.end_reasoning()
            print(flush=True)
        tokens = generation.num_prompt_tokens
        figures = f"{tokens} prompt tokens at {tokens / (moments[1] - moments[0]):.0f}/s"
        if generation.num_cached_tokens:
            figures += f" ({generation.num_cached_tokens} cached)"
        if (count := len(moments) - 1) > 1:
            figures += f", {count} generated at {(count - 1) / (moments[-1] - moments[1]):.1f}/s"
        notice(figures + (", cut off at the token limit" if piece.finish_reason == "length" else ""))

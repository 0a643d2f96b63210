"""`hotloop run`: one answer, or a conversation."""

import io
import re
import signal
import sys
import time
from contextlib import closing, suppress

from hotloop.chat.parser import Event, Parser
from hotloop.chat.parser_config import ParserConfig, parser_config_after
from hotloop.chat.tools import GEMMA, HARMONY, QWEN_XML, recognise
from hotloop.cli.piped import piped_text
from hotloop.config import EngineOptions
from hotloop.core.errors import HotloopError, InputError
from hotloop.core.logging import notice, warn
from hotloop.engine.core import Engine
from hotloop.sampling_params import SamplingParams

CHAT_TEMPERATURE = 0.5  # At 1, which is what a silent generation config means, small models ramble.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def answer(
    prompt: str | None, model: str, options: EngineOptions, params: SamplingParams, raw: bool, system: str | None
) -> None:
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw skips; drop one of them")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    terminal = sys.stdin is not None and sys.stdin.isatty()
    conversing, given = terminal and prompt is None, "" if prompt in (None, "-") else prompt
    piped = piped_text(optional=bool(given)) if prompt == "-" or not terminal else ""
    if not (conversing or given or piped):
        raise InputError("the prompt is empty; give it as an argument, or pipe it in", "prompt")
    with closing(Engine(model, options)) as engine:
        speaker = _Speaker(engine, params, raw, system)
        if conversing:
            speaker.converse()
        else:
            speaker.reply("\n\n".join(filter(None, [given, piped])))


class _Screen:
    """The answer goes to stdout, and reasoning to stderr."""

    def __init__(self) -> None:
        self.answer: list[str] = []
        self._reasoning = False

    def show(self, events: list[Event]) -> None:
        for kind, text in events:
            if kind == "reasoning":
                self._reasoning = True
            else:
                self.end_reasoning()
                self.answer.append(text)
            stream = sys.stderr if self._reasoning else sys.stdout
            # A model's text must not be able to drive the terminal.
            print(_CONTROLS.sub("", text) if stream.isatty() else text, end="", file=stream, flush=True)

    def end_reasoning(self) -> None:
        if self._reasoning:
            print("\n", file=sys.stderr, flush=True)
        self._reasoning = False


class _Speaker:
    def __init__(self, engine: Engine, params: SamplingParams, raw: bool, system: str | None) -> None:
        if params.temperature is None:
            params.temperature = engine.input_processor.defaults.sampling.get("temperature", CHAT_TEMPERATURE)
        if not raw and system is None and not engine.template:
            notice("this model has no chat template, so it will continue the text as it is")
            raw = True
        self._engine, self._params, self._raw = engine, params, raw
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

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
        engine, turn = self._engine, {"role": "user", "content": prompt}
        if self._raw:
            request = engine.input_processor.request(prompt, self._params)
        else:
            request = engine.chat_request([*self._opening, *self._turns, turn], self._params)
        style = ParserConfig()
        # Their answers cannot be read as they are: the markers are skipped in decoding, or the prompt has the first.
        if not self._raw and recognise(source := engine.template.source()) in (QWEN_XML, GEMMA, HARMONY):
            style = parser_config_after(request.text or "", source, engine.input_processor.tokenizer)
        request.markers = style.hidden_markers(engine.input_processor.tokenizer)
        parser, screen, moments = Parser(style), _Screen(), [time.perf_counter()]
        try:
            with closing(engine.stream(request)) as pieces:
                for piece in pieces:
                    if piece.finish_reason == "error":
                        raise HotloopError(str(piece.stop_reason))
                    moments.append(time.perf_counter())
                    screen.show(parser.push(piece.text, last=piece.finish_reason is not None))
        finally:
            self._turns += [turn, {"role": "assistant", "content": "".join(screen.answer)}]
            screen.end_reasoning()
            print(flush=True)
        figures = f"{len(request.tokens)} prompt tokens at {len(request.tokens) / (moments[1] - moments[0]):.0f}/s"
        if request.cached_tokens:
            figures += f" ({request.cached_tokens} cached)"
        if (count := len(moments) - 1) > 1:
            figures += f", {count} generated at {(count - 1) / (moments[-1] - moments[1]):.1f}/s"
        notice(figures + (", cut off at the token limit" if piece.finish_reason == "length" else ""))

"""`hotloop run`: one answer, or a conversation."""

import codecs
import io
import re
import select
import sys
import time
from contextlib import closing, suppress

from hotloop.core.errors import HotloopError, InputError
from hotloop.core.report import notice, warn
from hotloop.core.sampling import SamplingParams
from hotloop.core.settings import EngineOptions
from hotloop.engine.engine import Engine

CHAT_TEMPERATURE = 0.5  # At 1, which is what a silent generation config means, small models ramble.
LARGEST_INPUT = 32 << 20
_PIPE_PATIENCE = 0.25  # seconds
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def answer(
    prompt: str | None, model: str, options: EngineOptions, params: SamplingParams, raw: bool, system: str | None
) -> None:
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw skips; drop one of them")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    terminal = sys.stdin is not None and sys.stdin.isatty()
    waits = prompt in (None, "-")
    parts = ["" if waits else prompt or "", _piped_text() if waits and (prompt or not terminal) else ""]
    started = time.monotonic()
    if not any(parts) and not (terminal and prompt is None) and (waits or terminal or not _input_arrives(started)):
        raise InputError("the prompt is empty; give it as an argument, or pipe it in", "prompt")
    with closing(Engine(model, options)) as engine:
        if not waits and not terminal and _input_arrives(started):
            parts[1] = _piped_text()
        speaker = _Speaker(engine, params, raw, system)
        if terminal and prompt is None:
            speaker.converse()
        else:
            speaker.reply("\n\n".join(filter(None, parts)))


def _input_arrives(since: float) -> bool:
    """A parent process may hand down a pipe that it never writes or closes. That must not hang a given prompt."""
    if sys.stdin is None:
        return False
    if select.select([sys.stdin], [], [], max(0.0, since + _PIPE_PATIENCE - time.monotonic()))[0]:
        return True
    notice("standard input is silent, so it is not read; to wait for it, pass - as the prompt")
    return False


def _piped_text() -> str:
    data = sys.stdin.buffer.read(LARGEST_INPUT + 1) if sys.stdin else b""
    if len(data) > LARGEST_INPUT:
        raise InputError(f"piped input is over the limit of {LARGEST_INPUT >> 20} MiB; shorten it", "prompt")
    try:
        text = data.decode(next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"piped input is not UTF-8 at byte {error.start}; convert it with iconv", "prompt") from None
    if "\0" in text:
        raise InputError("piped input holds NUL bytes, so it is not UTF-8 text; convert it with iconv", "prompt")
    # The last line's ending comes from `echo` or an editor, and would change what a model continues with.
    return re.sub(r"\r\n?", "\n", text).removesuffix("\n")


class _Speaker:
    def __init__(self, engine: Engine, params: SamplingParams, raw: bool, system: str | None) -> None:
        if params.temperature is None:
            params.temperature = engine.intake.defaults.sampling.get("temperature", CHAT_TEMPERATURE)
        if not raw and system is None and not engine.template:
            notice("this model has no chat template, so it will continue the text as it is")
            raw = True
        self._engine, self._params, self._raw = engine, params, raw
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def converse(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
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
        if not prompt:
            raise InputError("the prompt is empty; give it as an argument, or pipe it in", "prompt")
        engine, turn = self._engine, {"role": "user", "content": prompt}
        if self._raw:
            request = engine.intake.request(prompt, self._params)
        else:
            request = engine.chat_request([*self._opening, *self._turns, turn], self._params)
        texts, moments, on_terminal = [], [time.perf_counter()], sys.stdout.isatty()
        try:
            with closing(engine.stream(request)) as pieces:
                for piece in pieces:
                    if piece.finish_reason == "error":
                        raise HotloopError(str(piece.stop_reason))
                    moments.append(time.perf_counter())
                    texts.append(piece.text)
                    # A model's text must not be able to drive the terminal.
                    print(_CONTROLS.sub("", piece.text) if on_terminal else piece.text, end="", flush=True)
        finally:
            self._turns += [turn, {"role": "assistant", "content": "".join(texts)}]
            print(flush=True)
        figures = f"{len(request.tokens)} prompt tokens at {len(request.tokens) / (moments[1] - moments[0]):.0f}/s"
        if len(texts) > 1:
            figures += f", {len(texts)} generated at {(len(texts) - 1) / (moments[-1] - moments[1]):.1f}/s"
        notice(figures + (", cut off at the token limit" if piece.finish_reason == "length" else ""))

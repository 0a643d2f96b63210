"""The commands and their flags. Each command imports its work late, so that help is quick."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from hotloop import __version__
from hotloop.core.report import printable
from hotloop.core.sampling import SamplingParams
from hotloop.core.settings import EngineOptions

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODEL_HELP = "A hub id or a folder."
_ENGINE_HELP = {
    "quantization": "Weights: none, q8 (the default) or q4.",
    "threads": "Default: one per core, within the CPU quota.",
    "device": "auto or cpu.",
    "target": "avx512-vnni, avx2 or portable. Default: the fastest that runs here.",
    "max_model_len": "The most tokens in a prompt and its answer. Default: the model's limit, if memory allows.",
    "kv_cache_tokens": "The size of the KV cache. Default: up to half of the free memory, used as needed.",
    "kv_cache_dtype": "auto, which is float16.",
    "max_num_seqs": "The most sequences in a step.",
    "max_num_batched_tokens": "The most tokens in a step.",
    "fusion": "Fold elementwise ops into matmuls.",
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _engine_command(command: Callable[..., None]) -> Callable[..., None]:
    """Registers a command, with a flag for each engine option in place of its `options` parameter."""
    options = inspect.signature(EngineOptions).parameters
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]
    flags = [
        options[name].replace(
            kind=inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[options[name].annotation, Option(help=text)]
        )
        for name, text in _ENGINE_HELP.items()
    ]

    @wraps(command)
    def wrapper(**values: Any) -> None:
        command(options=EngineOptions(**{name: values.pop(name) for name in _ENGINE_HELP}), **values)

    wrapper.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
    return app.command()(wrapper)


@app.callback(invoke_without_command=True)
def hotloop(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False
) -> None:
    """Runs language models on kernels compiled for them and for this processor."""
    if version or context.invoked_subcommand is None:
        print(f"hotloop {__version__}" if version else context.get_help())
        raise typer.Exit


@_engine_command
def run(
    options: EngineOptions,
    prompt: Annotated[str | None, Argument(help="Piped input is added after it.")] = None,
    model: Annotated[str, Option("--model", "-m", help=_MODEL_HELP)] = DEFAULT_MODEL,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, Option(help="Default: until the model stops or the context is full.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the model's own, else 0.5.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same answer.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None,
) -> None:
    """Streams an answer. With no prompt on a terminal, holds a conversation."""
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
    )
    from hotloop.cli.run import answer

    answer(prompt, model, options, params, raw, system)


@_engine_command
def bench(
    options: EngineOptions,
    model: Annotated[str, Argument(help=_MODEL_HELP)],
    repeats: Annotated[int, Option(min=1, help="Each figure is the median of this many runs.")] = 3,
    depth: Annotated[int, Option(min=1, help="The history of the deep decode, in tokens.")] = 4096,
) -> None:
    """Times prefill and decode, each also as a share of this machine's measured limit."""
    from hotloop.cli.bench import report_speed

    report_speed(model, options, repeats, depth)


@_engine_command
def explain(
    options: EngineOptions,
    model: Annotated[str, Argument(help=_MODEL_HELP)],
    dump: Annotated[
        Path | None, Option(help="Write each kernel's assembly here, for any --target; run nothing.")
    ] = None,
) -> None:
    """Shows the plan: each kernel with its fusion, tiling, workspace, time and bandwidth."""
    from hotloop.cli.explain import dump_kernels, explain_plan

    if dump is None:
        explain_plan(model, options)
    else:
        dump_kernels(model, options, dump)


@app.command()
def devices() -> None:
    """Describes the devices that hotloop can use, and measures their limits."""
    from hotloop.cli.devices import list_devices

    list_devices()


def run_app() -> int:
    try:
        return int(app(prog_name="hotloop", standalone_mode=False) or 0)
    except typer.Abort:
        return 130
    except Exception as error:
        # Typer's usage errors come from click or from its own copy of click, depending on its version.
        if not hasattr(error, "format_message"):
            raise
        print(f"hotloop: error: {printable(error.format_message())} See --help.", file=sys.stderr)
        return 2

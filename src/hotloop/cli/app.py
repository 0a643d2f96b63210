"""The commands and their flags. Each command imports its work late, so that help is quick."""

import argparse
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NoReturn

from hotloop import __version__
from hotloop.cluster.options import ROUTINGS, ClusterOptions
from hotloop.config import EngineOptions, RequestLimits, ServerOptions
from hotloop.core import checks
from hotloop.core.logging import printable
from hotloop.sampling_params import SamplingParams
from hotloop.server.keys import KEY_VARIABLES, keys_from_environment

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CACHES = "kv", "weights", "kernels", "tuning"
_MODEL_HELP = "a hub id, a folder, a GGUF file, or hub/repo:Q4_K_M"
_ENGINE_FLAGS = {
    "quantization": (str, "the weights' format: none, q8 (the default) or q4"),
    "threads": (int, "of each rank; default: one per core, within the CPU quota"),
    "device": (str, "auto, cpu, cuda or cuda:N"),
    "target": (
        str,
        "avx512-vnni, avx-vnni, avx2, arm-dotprod, portable, or a GPU's, such as sm_90; default: the fastest here",
    ),
    "max_model_len": (int, "the most tokens in a prompt and its answer; default: the model's limit, if memory allows"),
    "kv_cache_tokens": (
        int,
        "the size of the KV cache in memory; default: up to half of what is free",
    ),
    "kv_cache_dtype": (str, "auto, which is 16 bits, or int8"),
    "kv_swap_gb": (float, "the size of the KV cache on disk; 0 is off; default: 4, or a quarter of the free room"),
    "speculative": (str, f"none, ngram, or a smaller MODEL to guess tokens; default: {EngineOptions.speculative}"),
    "generation_config": (str, "auto takes sampling defaults from the model, and vllm takes none; default: auto"),
    "max_num_seqs": (int, f"the most sequences in a step; default: {EngineOptions.max_num_seqs}"),
    "max_num_batched_tokens": (int, f"the most tokens in a step; default: {EngineOptions.max_num_batched_tokens}"),
    "tensor_parallel_size": (int, "splits the weights and the heads over this many processes; default: 1"),
    "context_parallel_size": (int, "splits each sequence's KV over this many times as many; default: 1"),
}
_SAMPLING_FLAGS = {
    "max_tokens": (int, "default: until the model stops or the context is full"),
    "temperature": (float, "0 is greedy; default: the model's own, else 0.5"),
    "seed": (int, "the same seed gives the same answer"),
    "top_k": (int, "draw from this many of the likeliest tokens"),
    "top_p": (float, "draw from the likeliest tokens that make up this probability"),
    "min_p": (float, "draw from tokens at least this likely, relative to the likeliest"),
    "repetition_penalty": (float, "above 1, discourages tokens that have appeared"),
}
_LIMITS = {
    "max_body_mb": "of a request's body",
    "max_json_depth": "of its nesting",
    "max_n": "choices for a prompt",
    "max_prompts": "in one request",
    "max_request_mb": "that all choices of a request are estimated to need",
    "max_stops": "stop strings",
    "max_waiting": "requests beyond max_num_seqs; more get 429",
    "max_schema_chars": "of the schemas that one request wants enforced",
    "max_schema_seconds": "to compile them",
    "max_prompt_chars": "of a prompt, or of the chat template's output",
    "max_template_seconds": "to run the chat template",
    "max_unread_mb": "of a stream that its client has not read; then it is dropped",
    "max_stall_seconds": "that the engine may make no progress; then the server fails and exits",
}
_CLUSTER_FLAGS = {
    "replicas": (int, "serve this many copies of the model on Ray Serve"),
    "ray_address": (str, "HOST:PORT or auto, to join a Ray cluster; default: start a local one"),
    "routing": (str, f"{' or '.join(ROUTINGS)}; default: {ClusterOptions.routing}"),
    "max_replicas": (int, "add replicas up to this many as the queue grows; default: add none"),
    "target_requests": (
        int,
        f"open requests per replica that scaling aims at; default: {ClusterOptions.target_requests}",
    ),
    "scale_down_seconds": (float, f"before spare replicas go; default: {ClusterOptions.scale_down_seconds:g}"),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation would break when a flag is added

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hotloop: error: {printable(message)}; see `{self.prog} --help`\n")


def _add_flags(parser: argparse.ArgumentParser, title: str, flags: dict[str, tuple[Any, str]]) -> Any:
    group = parser.add_argument_group(title)
    for name, (kind, text) in flags.items():
        metavar = {int: "N", float: "X", str: "NAME"}[kind]
        group.add_argument("--" + name.replace("_", "-"), type=kind, metavar=metavar, help=text)
    return group


def _add_cache_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("list", help="show each cache file with its size; the default")
    clear = actions.add_parser("clear", help="delete cached files; downloads stay")
    clear.add_argument("kinds", nargs="*", metavar="CACHE", help=f"{', '.join(_CACHES)}; default: all of them")
    for name, text in (
        ("export", "write the compiled kernels and the tuning to a bundle"),
        ("import", "add those of a trusted bundle"),
    ):
        actions.add_parser(name, help=text).add_argument("bundle", type=Path, metavar="FILE")


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    def several(flag: str, metavar: str, text: str) -> None:
        parser.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=text)

    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("--host", help=f"default: {ServerOptions.host}")
    parser.add_argument("--port", type=int, metavar="N", help=f"0 is any that is free; default: {ServerOptions.port}")
    several("--api-key", "KEY", f"clients must send one of these; default: ${KEY_VARIABLES[0]}")
    several("--served-model-name", "NAME", "what clients call the model; '*' is anything; default: MODEL")
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help="in place of the model's own")
    several("--allowed-hosts", "NAME", "other names for a loopback server that has no key")
    several("--allowed-origins", "URL", "sites whose pages may call the server; default: any if it has a key")
    parser.add_argument("--drain-seconds", type=float, metavar="X", help="for open requests at a stop; default: 30")
    parser.add_argument("--log-requests", action=argparse.BooleanOptionalAction, help="never their text; default: on")
    defaults = {name: getattr(RequestLimits, name) for name in _LIMITS}
    limits = {name: (type(value), f"{_LIMITS[name]}; default: {value}") for name, value in defaults.items()}
    limits["max_logprobs"] = int, f"top logprobs; default: {EngineOptions.max_logprobs}"
    _add_flags(parser, "limits", limits)
    _add_flags(parser, "replicas, with the ray extra", _CLUSTER_FLAGS)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hotloop", description="Runs language models on kernels compiled for this processor.")
    parser.add_argument("--version", action="version", version=f"hotloop {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    run = command("run", "stream an answer; with no prompt on a terminal, hold a conversation")
    run.add_argument("prompt", nargs="?", metavar="PROMPT", help="piped input is added after it")
    run.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    run.add_argument("--system", metavar="TEXT", help="a system message")
    sampling = _add_flags(run, "sampling", _SAMPLING_FLAGS)
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")

    serve = command("serve", "serve the OpenAI and Anthropic APIs, and a chat page")
    _add_server_flags(serve)

    batch = command("batch", "answer an OpenAI batch file; run it again to resume")
    batch.add_argument("input", type=Path, metavar="INPUT", help="a JSON request on each line; - is standard input")
    batch.add_argument("output", type=Path, metavar="OUTPUT", help="gets a line for each; - is standard output")
    for user in run, batch:
        user.add_argument("-m", "--model", default=DEFAULT_MODEL, help=f"{_MODEL_HELP}; default: {DEFAULT_MODEL}")

    bench = command("bench", "time prefill and decode, each also as a share of this machine's measured limit")
    bench.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    bench.add_argument("--repeats", type=int, default=3, metavar="N", help="each figure is a median of N; default: 3")
    bench.add_argument("--depth", type=int, default=4096, metavar="N", help="the deep decode's history; default: 4096")

    tune = command("tune", "time each kernel's tilings on this machine, and use the quickest from now on")
    tune.add_argument("model", metavar="MODEL", help=_MODEL_HELP)

    explain = command("explain", "show each kernel with its fusion, tiling, time, and share of the measured limit")
    explain.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    explain.add_argument("--depth", type=int, default=512, metavar="N", help="the prompt's length; default: 512")
    explain.add_argument(
        "--dump", type=Path, metavar="DIR", help="write the assembly for any --target, and run nothing"
    )

    command("devices", "describe the devices that hotloop can use, and measure their limits")
    _add_cache_actions(command("cache", "list, clear, export or import what is cached on disk"))
    for user in run, serve, batch, bench, tune, explain:
        engine = _add_flags(user, "engine", _ENGINE_FLAGS)
        engine.add_argument(
            "--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="reuse computed KV; default: on"
        )
        engine.add_argument(
            "--enable-expert-parallel", action=argparse.BooleanOptionalAction, help="give each rank whole experts"
        )
        engine.add_argument("--no-fusion", dest="fusion", action="store_false", help="run elementwise ops on their own")
    return parser


def _given(flags: argparse.Namespace, record: type) -> dict[str, Any]:
    values = {field.name: getattr(flags, field.name, None) for field in fields(record)}
    return {name: value for name, value in values.items() if value is not None}


def _run_cache_action(flags: argparse.Namespace) -> None:
    from hotloop.cli import cache

    match flags.action:
        case "clear":
            cache.clear_caches([checks.choice("CACHE", kind, _CACHES) for kind in flags.kinds])
        case "export":
            cache.export_caches(flags.bundle)
        case "import":
            cache.import_caches(flags.bundle)
        case _:
            cache.list_caches()


def run_app() -> None:
    parser = _parser()
    flags = parser.parse_args()
    options = EngineOptions(**_given(flags, EngineOptions))
    if flags.command in ("bench", "tune", "explain"):
        # Their made-up prompts would push real ones off the disk, and the answers repeat, which would flatter guesses.
        options = replace(options, kv_swap_gb=options.kv_swap_gb or 0, speculative="none")
    if options.ranks > 1 and flags.command in ("tune", "explain") and not getattr(flags, "dump", None):
        parser.error(f"{flags.command} times one process, so leave out the flags for ranks")
    if flags.command in ("run", "batch"):  # The weights are checked while the engine is being imported.
        from hotloop.weights.cache.packed_file import check_ahead_by_name

        for model in {flags.model, options.speculative} - {"none", "ngram"}:
            check_ahead_by_name(model, options.quantization)
    match flags.command:
        case "run":
            params = SamplingParams(**_given(flags, SamplingParams))
            from hotloop.cli.run import answer

            answer(flags.prompt, flags.model, options, params, flags.raw, flags.system)
        case "serve":
            flags.api_key = flags.api_key or keys_from_environment()
            server, limits = (
                ServerOptions(**_given(flags, ServerOptions)),
                RequestLimits(**_given(flags, RequestLimits)),
            )
            cluster = ClusterOptions(**_given(flags, ClusterOptions))
            from hotloop.cli.serve import serve

            serve(flags.model, options, server, limits, cluster)
        case "batch":
            from hotloop.cli.batch import run_batch

            sys.exit(run_batch(flags.input, flags.output, flags.model, options))
        case "cache":
            _run_cache_action(flags)
        case "bench":
            repeats, depth = checks.integer("repeats", flags.repeats, 1), checks.integer("depth", flags.depth, 1)
            from hotloop.cli.bench import report_speed

            report_speed(flags.model, options, repeats, depth)
        case "tune":
            from hotloop.cli.tune import tune_model

            tune_model(flags.model, options)
        case "explain":
            from hotloop.cli.explain import dump_kernels, explain_plan

            if flags.dump is None:
                explain_plan(flags.model, options, checks.integer("depth", flags.depth, 1))
            else:
                dump_kernels(flags.model, options, flags.dump)
        case "devices":
            from hotloop.cli.devices import list_devices

            list_devices()
        case _:
            parser.print_help()

"""`hotloop run` streams one answer, or holds a conversation."""

from argparse import ArgumentParser, Namespace

from hotloop.cli.flags import add_engine_arguments, from_flags, options_with_early_check
from hotloop.sampling_params import SamplingParams


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="the prompt; piped input is added after it")
    parser.add_argument("--raw", action="store_true", help="text completion, without the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=int, metavar="N", help="maximum tokens to generate; default: until the model stops")
    add("--temperature", type=float, metavar="X", help="0 is greedy decoding; default: the model's own, else 0.5")
    add("--seed", type=int, metavar="N", help="random seed; the same seed gives the same answer")
    add("--top-k", type=int, metavar="N", help="sample from this many of the likeliest tokens")
    add("--top-p", type=float, metavar="X", help="nucleus sampling: keep the likeliest tokens up to this probability")
    add("--min-p", type=float, metavar="X", help="keep tokens at least this likely, relative to the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, discourages tokens that have appeared")
    add("--stop", action="append", metavar="TEXT", help="a stop string; may be repeated")
    add_engine_arguments(parser, has_default_model=True)


def main(flags: Namespace) -> None:
    options, params = options_with_early_check(flags), from_flags(SamplingParams, flags)
    from hotloop.cli.run import answer  # imported while the weights are being checked

    answer(flags.prompt, flags.model, options, params, flags.raw, flags.system)

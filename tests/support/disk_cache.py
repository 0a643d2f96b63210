"""Asks an engine once, so that its prefix cache reaches the disk."""

from hotloop import LLM, SamplingParams
from hotloop.device.cpu.host import host_targets

from support.checkpoints import TOKENS

PARAMS = SamplingParams(max_tokens=3, temperature=0, logprobs=1, ignore_eos=True)
PAGE_BYTES = 20480 if host_targets()[0].word_dot else 16384  # of the tiny model; integers come with scales


def ask(llm, tokens=TOKENS):
    return llm.generate({"prompt_token_ids": tokens}, PARAMS)[0]


def once(model, tokens=TOKENS, **options):
    with LLM(model, **options) as llm:
        return ask(llm, tokens)

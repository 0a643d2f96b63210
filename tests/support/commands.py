"""Runs the command line with a cache folder of its own."""

import os
import subprocess
import sys

from hotloop import LLM, SamplingParams
from hotloop.kernels.rope import Rotation

from support.targets import TARGETS

KERNEL, TARGET = Rotation(4, 1.0), TARGETS[0]
PARAMS = SamplingParams(max_tokens=5, temperature=0, logprobs=0)


def answer(folder):
    with LLM(folder, max_num_batched_tokens=4) as llm:
        return llm.generate("abc", PARAMS)[0].outputs[0]


def command(folder):
    flags = ["--raw", "--temperature=0", "--max-tokens=5", "--max-num-batched-tokens=4"]
    return [sys.executable, "-m", "hotloop", "run", "abc", f"--model={folder}", *flags]


def cache(folder, *arguments, status=0):
    env = os.environ | {"HOTLOOP_CACHE_DIR": str(folder)}
    done = subprocess.run(
        [sys.executable, "-m", "hotloop", "cache", *arguments], env=env, capture_output=True, text=True
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr

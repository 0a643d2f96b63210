"""Describes a typical card for each GPU target, so that kernels can be compiled where there is none."""

from hotloop.device.device import Properties
from hotloop.lang.target import Target

_CARDS = {  # its name, its multiprocessors, and the KiB of shared memory that a block can have
    "sm_80": ("A100", 108, 163),
    "sm_86": ("RTX 3090", 82, 99),
    "sm_89": ("RTX 4090", 128, 99),
    "sm_90": ("H100", 132, 227),
    "sm_100": ("B200", 148, 227),
    "sm_120": ("RTX 5090", 170, 99),
}


def describe_gpu(target: Target) -> Properties:
    name, multiprocessors, shared = _CARDS[target.name]
    return Properties(f"a card like the {name}", target, multiprocessors, multiprocessors, shared << 10, 512, 0)

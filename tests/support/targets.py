"""The processors that kernels are tested for."""

from dataclasses import replace

from hotloop.device.cpu.host import host_targets, runs_here
from hotloop.lang.target import ARM_DOTPROD, ARM_I8MM, AVX2, AVX512, AVX512_VNNI, AVX_VNNI, PORTABLE


def emulated(*targets):
    """Those that cannot run here, on AVX2: the same lanes, tiles and arithmetic, with dot products spelled out."""
    lacking = [target for target in targets if runs_here(AVX2) and not runs_here(target)]
    return [
        replace(t, name=f"{t.name}-emulated", arch=AVX2.arch, cpu=AVX2.cpu, features=AVX2.features) for t in lacking
    ]


# The second list differs from the first only in its integer products, so most tests leave it out.
TARGETS = [target for target in host_targets() if target in (host_targets()[0], AVX2, PORTABLE)]
OTHER_TARGETS = [target for target in host_targets() if target not in TARGETS]
OTHER_TARGETS += emulated(AVX512, AVX_VNNI, ARM_I8MM, ARM_DOTPROD)
TARGETS += emulated(AVX512_VNNI)

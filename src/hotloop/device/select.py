"""Chooses and opens a device."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack

from hotloop.core.checks import choice
from hotloop.core.errors import DeviceError, InputError, brief
from hotloop.core.files import cache_folder
from hotloop.core.logging import warn
from hotloop.device.cpu.device import CpuDevice
from hotloop.device.cpu.host import host_targets
from hotloop.device.cuda import driver
from hotloop.device.device import Device
from hotloop.device.kernel_cache import KernelCache
from hotloop.lang.target import GPU_TARGETS, TARGETS, Target

_ALL_TARGETS = TARGETS | GPU_TARGETS


def _named_target(name: str | None) -> Target | None:
    if name is not None:
        return _ALL_TARGETS[choice("target", name, _ALL_TARGETS)]
    forced = os.environ.get("HOTLOOP_TARGET")
    return _ALL_TARGETS[choice("HOTLOOP_TARGET", forced, _ALL_TARGETS)] if forced else None


def choose_target(name: str | None = None) -> Target:
    """Returns the named target, else the one in `HOTLOOP_TARGET`, else the fastest that this processor runs."""
    return _named_target(name) or host_targets()[0]


def open_device(
    name: str = "auto",
    threads: int | None = None,
    target: str | None = None,
    trust: Callable[[Device], bool] | None = None,
    gpu: int | None = None,
) -> Device:
    """Opens the device of that name.

    `auto` follows a named target. Otherwise it takes the best GPU if `trust` approves of it, and else the CPU. `gpu` is
    the one to take in place of the best.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,9})?", name):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {brief(name)}", "device")
    kernels, named = KernelCache(cache_folder() / "kernels"), _named_target(target)
    if named and name == "auto":
        name = "cuda" if named.is_gpu else "cpu"
    if named and named.is_gpu == (name == "cpu"):
        source, suited = "target" if target else "HOTLOOP_TARGET", "cuda" if named.is_gpu else "cpu"
        raise InputError(f"{source} {named.name} is for device {suited}, not {name}; leave one of them out", "target")
    if name.startswith("cuda"):
        try:
            return _open_gpu(kernels, int(name[5:]) if name[5:] else gpu, named)
        except DeviceError as error:
            raise DeviceError(f"device {name} is not available: {error}") from error
    if name == "auto" and trust and (trusted := _trusted_gpu(kernels, gpu, trust)):
        return trusted
    return CpuDevice(kernels, choose_target(target), threads)


def _open_gpu(kernels: KernelCache, ordinal: int | None, target: Target | None) -> Device:
    from hotloop.device.cuda.cards import best_ordinal  # a start on the CPU need not pay for these
    from hotloop.device.cuda.device import CudaDevice

    return CudaDevice(kernels, best_ordinal(target) if ordinal is None else ordinal, target)


def _trusted_gpu(kernels: KernelCache, ordinal: int | None, trust: Callable[[Device], bool]) -> Device | None:
    if not driver.is_installed():
        return None
    try:
        gpu = _open_gpu(kernels, ordinal, None)
    except DeviceError as error:
        if not isinstance(error, driver.AbsentError):
            warn(f"using the CPU, because {error}")
        return None
    with ExitStack() as cleanup:
        cleanup.enter_context(gpu)
        if not trust(gpu):
            return None
        cleanup.pop_all()
    return gpu

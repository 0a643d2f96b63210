"""Chooses and opens a device."""

import os
import re

from hotloop.core.checks import choice
from hotloop.core.errors import DeviceError, InputError, brief
from hotloop.core.files import cache_folder
from hotloop.device.cpu.device import CpuDevice
from hotloop.device.cpu.host import host_targets
from hotloop.device.device import Device
from hotloop.device.kernel_cache import KernelCache
from hotloop.lang.target import TARGETS, Target


def choose_target(name: str | None = None) -> Target:
    """The named target, else the one in `HOTLOOP_TARGET`, else the fastest that runs here."""
    if name is not None:
        return TARGETS[choice("target", name, TARGETS)]
    forced = os.environ.get("HOTLOOP_TARGET")
    return TARGETS[choice("HOTLOOP_TARGET", forced, TARGETS)] if forced else host_targets()[0]


def open_device(name: str = "auto", threads: int | None = None, target: str | None = None) -> Device:
    if re.fullmatch(r"cuda(:\d+)?", name):
        raise DeviceError(f"device {name} is not available: this release runs on CPUs only; use device cpu")
    if name not in ("auto", "cpu"):
        raise InputError(f"device must be auto or cpu, not {brief(name)}", "device")
    return CpuDevice(KernelCache(cache_folder() / "kernels"), choose_target(target), threads)

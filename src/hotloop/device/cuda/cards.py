"""Describes the GPUs that the driver sees, and chooses among them."""

from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotloop.core.errors import DeviceError
from hotloop.device.cuda.context import Context
from hotloop.device.cuda.driver import AbsentError, Driver
from hotloop.device.device import Properties
from hotloop.lang.target import GPU_TARGETS, Target


def _capability(target: Target) -> int:
    return int(target.cpu.removeprefix("sm_"))


@dataclass(frozen=True)
class Card:
    """The name and limits of one GPU, as the driver reports them."""

    ordinal: int
    handle: Any
    name: str
    uuid: str
    capability: int  # 86 is 8.6
    multiprocessors: int
    shared_bytes: int  # the most that a block can opt in to
    resident_threads: int  # on a multiprocessor
    resident_blocks: int
    widest_grid: int
    alignment: int
    total_memory: int

    def target(self, wanted: Target | None = None) -> Target:
        """Returns the wanted target if the card runs it, or else with none wanted, the newest that it runs."""
        usable = [target for target in GPU_TARGETS.values() if _capability(target) <= self.capability]
        described = f"{self.name} has compute capability {self.capability / 10:.1f}"
        if not usable:
            raise DeviceError(f"{described}, and hotloop needs 8.0 or later; use device cpu")
        if wanted and not (wanted.is_gpu and _capability(wanted) <= self.capability):
            raise DeviceError(f"{described} and cannot run target {wanted.name}; use {usable[-1].name}")
        return wanted or usable[-1]

    def properties(self, wanted: Target | None = None) -> Properties:
        count, target = self.multiprocessors, self.target(wanted)
        return Properties(self.name, target, count, count, self.shared_bytes, self.alignment, self.total_memory)


def count_cards(driver: Driver) -> int:
    if not (count := driver.call("cuDeviceGetCount")):
        raise AbsentError("NVIDIA's driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return int(count)


def find_card(driver: Driver, ordinal: int) -> Card:
    if not 0 <= ordinal < (count := count_cards(driver)):
        present = "cuda:0" if count == 1 else f"one of cuda:0 to cuda:{count - 1}"
        raise DeviceError(f"there is no GPU {ordinal}; use {present}")
    handle = driver.call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        which = getattr(driver.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.call("cuDeviceGetAttribute", which, handle))

    return Card(
        ordinal,
        handle,
        driver.call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(errors="replace"),
        bytes(driver.call("cuDeviceGetUuid", handle).bytes).hex(),
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        attribute("MAX_GRID_DIM_X"),
        attribute("TEXTURE_ALIGNMENT"),
        int(driver.call("cuDeviceTotalMem", handle)),
    )


def driver_version(driver: Driver) -> str:
    """Returns the driver's CUDA version, which several releases share, and on Linux the release too."""
    version = f"CUDA {driver.call('cuDriverGetVersion')}"
    with suppress(OSError):
        version += f" {Path('/sys/module/nvidia/version').read_text().strip()}"
    return version


def best_ordinal(target: Target | None = None) -> int:
    """Returns the usable GPU with the most free memory. If none is usable, it raises the first one's reason."""
    driver = Driver()
    if (count := count_cards(driver)) == 1:  # asking for free memory makes a context, which takes a while
        return 0
    free, reasons = {}, []
    for ordinal in range(count):
        try:
            (card := find_card(driver, ordinal)).target(target)
            with closing(Context(driver, card.handle)) as context:
                free[ordinal] = context.free_memory()
        except DeviceError as error:  # too old, full, or another process's alone
            reasons.append(error)
    if not free:
        raise reasons[0]
    return max(free, key=free.__getitem__)

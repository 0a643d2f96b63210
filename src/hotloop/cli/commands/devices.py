"""`hotloop devices` describes the CPU and each GPU, and measures their limits."""

from argparse import ArgumentParser, Namespace

from hotloop.cli.table import print_table
from hotloop.core.errors import DeviceError
from hotloop.core.files import cache_folder
from hotloop.core.sizes import format_bytes
from hotloop.device.cpu.device import CpuDevice
from hotloop.device.cpu.host import host_targets
from hotloop.device.cuda import driver
from hotloop.device.cuda.cards import count_cards
from hotloop.device.cuda.device import CudaDevice
from hotloop.device.device import Device
from hotloop.device.kernel_cache import KernelCache
from hotloop.device.select import choose_target


def add_arguments(parser: ArgumentParser) -> None:
    """This command has no flags."""


def main(flags: Namespace) -> None:
    kernels = KernelCache(cache_folder() / "kernels")
    print_table([*_cpu_rows(kernels), *_gpu_rows(kernels)], text_columns=2)


def _memory(device: Device) -> str:
    return f"{format_bytes(device.free_memory())} free of {format_bytes(device.properties.total_memory)}"


def _cpu_rows(kernels: KernelCache) -> list[tuple[str, str]]:
    chosen = choose_target()
    with CpuDevice(kernels, host_targets()[0] if chosen.is_gpu else chosen) as device:
        found, target = device.properties, device.properties.target
        rows = {
            "cpu": found.name,
            "target": f"{target.name} (runs {', '.join(usable.name for usable in host_targets())})",
            "float16 conversion": "yes" if target.f16 else "in software",
            "int8 dot product": {"none": "no", "pairs": "two products"}.get(target.byte_dot, "four products"),
            "cores": str(found.cores),
            "threads": str(found.threads),
            "first-level cache": f"{found.fast_memory // 1024} KiB per core, in lines of {found.alignment} bytes",
            "memory": _memory(device),
            "float32 peak": f"{device.peak_flops() / 1e9:.0f} GFLOPS, measured",
            "read bandwidth": f"{device.peak_bandwidth() / 1e9:.1f} GB/s, measured",
        }
    return list(rows.items())


def _gpu_rows(kernels: KernelCache) -> list[tuple[str, str]]:
    """Describes each GPU, or says why it cannot be used."""
    try:
        count = count_cards(driver.Driver()) if driver.is_installed() else 0
    except DeviceError as error:
        return [("", ""), ("cuda", f"not available: {error}")]
    rows = []
    for ordinal in range(count):
        try:
            with CudaDevice(kernels, ordinal) as device:
                described = _describe_gpu(device)
        except DeviceError as error:
            described = {f"cuda:{ordinal}": f"not available: {error}"}
        rows += [("", ""), *described.items()]
    return rows


def _describe_gpu(device: CudaDevice) -> dict[str, str]:
    found, card = device.properties, device.card
    return {
        f"cuda:{card.ordinal}": found.name,
        "target": f"{found.target.name} (compute capability {card.capability / 10:.1f})",
        "multiprocessors": str(found.cores),
        "shared memory": f"{found.fast_memory // 1024} KiB per block",
        "memory": _memory(device),
        "16-bit tensor peak": f"{device.peak_flops() / 1e12:.1f} TFLOPS, measured",
        "read bandwidth": f"{device.peak_bandwidth() / 1e9:.1f} GB/s, measured",
    }

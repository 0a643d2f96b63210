"""`hotloop devices`."""

from hotloop.cli.table import print_table
from hotloop.core.sizes import format_bytes
from hotloop.device.cpu.host import host_targets
from hotloop.device.select import open_device


def list_devices() -> None:
    with open_device("cpu") as device:
        found, target = device.properties, device.properties.target
        rows = {
            "cpu": found.name,
            "target": f"{target.name} (runs {', '.join(usable.name for usable in host_targets())})",
            "float16 conversion": "yes" if target.f16 else "in software",
            "int8 dot product": {"none": "no", "pairs": "two products"}.get(target.byte_dot, "four products"),
            "cores": str(found.cores),
            "threads": str(found.threads),
            "first-level cache": f"{found.fast_memory // 1024} KiB per core, in lines of {found.alignment} bytes",
            "memory": f"{format_bytes(device.free_memory())} free of {format_bytes(found.total_memory)}",
            "float32 peak": f"{device.peak_flops() / 1e9:.0f} GFLOPS, measured",
            "read bandwidth": f"{device.peak_bandwidth() / 1e9:.1f} GB/s, measured",
        }
    print_table(list(rows.items()), text_columns=2)

"""Checks hotloop on an NVIDIA GPU and times it, within ten minutes and with no network.

    python3 benchmarks/gpu.py [--out FOLDER] [--only STAGE ...]

It runs the self-test and the GPU tests, times models of 1B and 8B random weights beside torch, and times the CPU.
The exit status is 0 if no stage failed or ran out of time.

The Python that runs it needs numpy, llvmlite, cuda-bindings and pytest. It takes hotloop from this checkout, and
any other package from the wheels that benchmarks/gpu_wheels.py has fetched.
"""

import argparse
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from gpu_check.schedule import schedule
from gpu_check.summary import summarise
from gpu_check.supervisor import Supervisor
from gpu_wheels import ROOT, WHEELS, unpack


def environment(scratch: Path, packages: Path) -> dict[str, str]:
    paths = [ROOT / "src", packages, *filter(None, [os.environ.get("PYTHONPATH")]), ROOT / "benchmarks"]
    inherited = {name: value for name, value in os.environ.items() if name != "HOTLOOP_TARGET"}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The host's plugins can be slow to import, or change what tests do.
        "HF_HUB_OFFLINE": "1",
        "HOTLOOP_TEST_GPU": "1",
        # The stages share these two caches, so that each kernel is compiled once.
        "HOTLOOP_CACHE_DIR": str(scratch / "cache"),
        "CUDA_CACHE_PATH": str(scratch / "driver"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "gpu-results", help="the folder for results.json and log.txt")
    add("--only", nargs="+", metavar="STAGE", help="run only the stages whose names start with one of these")
    add("--seconds", type=float, default=560, help="the time limit of the whole run (default: %(default)s)")
    add("--wheels", type=Path, default=WHEELS, help="the folder that gpu_wheels.py wrote")
    add("--small", action="store_true", help="use a tiny model, to rehearse under the emulator")
    flags = parser.parse_args()
    if not 0 < flags.seconds < 1e6:
        parser.error("--seconds must be above 0 and below a million")
    phases = schedule(flags.small)
    names = [name for phase in phases for name in phase.stages]
    if unknown := [start for start in flags.only or () if not any(name.startswith(start) for name in names)]:
        parser.error(f"no stage's name starts with {unknown[0]}; the stages are {', '.join(names)}")
    if flags.only:
        phases = [chosen for phase in phases if (chosen := phase.only(flags.only)).stages]

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="hotloop-gpu-check-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        try:
            supervisor = Supervisor(phases, flags.seconds, flags.out, scratch)
        except OSError as error:
            parser.error(f"cannot write to {flags.out}: {error.strerror}")
        print(unpack(flags.wheels, packages := scratch / "packages"), flush=True)
        command = [sys.executable, "-m", "gpu_check.stage"]
        with suppress(KeyboardInterrupt):
            supervisor.run(command, environment(scratch, packages))
        print(summary := summarise(supervisor.results), flush=True)
        supervisor.log(summary)
        print(f"The results are in {flags.out}.", flush=True)
    sys.exit(not supervisor.results["passed"])


if __name__ == "__main__":
    main()

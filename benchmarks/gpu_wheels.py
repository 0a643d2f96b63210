"""Fetches the wheels that benchmarks/gpu.py needs on a GPU host with no network.

    python3 benchmarks/gpu_wheels.py [--python 3.12] [--machine x86_64]

Run it where there is a network, and copy the checkout to the host with its .gpu-wheels folder. The host must have
numpy, llvmlite, cuda-bindings and pytest, so those are left out.
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".gpu-wheels"
OWN_PYTHON = "{}.{}".format(*sys.version_info)
_ON_THE_HOST = "numpy", "llvmlite"
_FOR_THE_TESTS = "ml-dtypes", "safetensors"
_NEWEST_GLIBC = 31  # No wheel may need more than glibc 2.31, which is what llguidance's needs.


def fetch(wheels: Path, python: str, machine: str) -> None:
    """Replaces the wheels for that Python and machine, but only once all the new ones have arrived."""
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needed = [requirement for requirement in needed if re.match(r"[\w.-]+", requirement)[0] not in _ON_THE_HOST]
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, _NEWEST_GLIBC + 1))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--implementation=cp"]
    command += [f"--python-version={python}", *(f"--platform={system}_{machine}" for system in systems)]
    folder = wheels / f"{python}-{machine}"
    with tempfile.TemporaryDirectory() as scratch:
        if subprocess.run([*command, "--dest", scratch, *needed, *_FOR_THE_TESTS]).returncode:
            raise SystemExit(f"pip could not fetch the wheels for Python {python} on {machine}")
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns(*(f"{name}-*" for name in _ON_THE_HOST)))
    folder.chmod(0o755)  # It was copied from a private folder.
    sizes = [path.stat().st_size for path in folder.iterdir()]
    print(f"{len(sizes)} wheels, of {sum(sizes) / 1e6:.0f} MB in all, are in {folder}")


def unpack(wheels: Path, packages: Path) -> str:
    """Unpacks the wheels that suit this Python, which needs no pip. Returns a sentence that says what it found."""
    machine = platform.machine()
    found = sorted((wheels / f"{OWN_PYTHON}-{machine}").glob("*.whl"))
    for path in found:
        try:
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(packages)
        except zipfile.BadZipFile:
            raise SystemExit(f"{path} is damaged; fetch or copy the wheels again") from None
    if found:
        return f"Using {len(found)} wheels from {found[0].parent}."
    return (
        "Using only this Python's own packages. If one is missing, run "
        f"`python3 benchmarks/gpu_wheels.py --python {OWN_PYTHON} --machine {machine}` where there is a network."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default="3.12", help="the host's version of Python (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"], help="the host's processor")
    parser.add_argument("--wheels", type=Path, default=WHEELS, help="the folder to write")
    flags = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", flags.python):
        parser.error(f"--python must be a version such as 3.12, not {flags.python}")
    fetch(flags.wheels, flags.python, flags.machine)


if __name__ == "__main__":
    main()

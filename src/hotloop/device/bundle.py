"""Compiled kernels as one file, to carry to another machine: a zip archive with a manifest."""

import io
import json
import os
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from hotloop.core.errors import CompileError, InputError, brief, reason
from hotloop.core.files import locked, publishing
from hotloop.device.binary import Binary
from hotloop.device.kernel_cache import KERNEL_NAME, read_binary

_MANIFEST, _VERSION = "hotloop-bundle.json", 1
LARGEST_BUNDLE = 256 << 20  # unpacked


def export_bundle(folder: Path, bundle: Path) -> int:
    """Returns how many kernels it holds."""
    binaries = {path.name: binary for path in sorted(folder.glob("*.kernel")) if (binary := read_binary(path))}
    if not binaries:
        raise InputError(f"there are no kernels in {folder}; run a model first")
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps({"version": _VERSION, "kernels": list(binaries)}))
        for name, binary in binaries.items():
            archive.writestr(f"kernels/{name}", binary.serialise())
    partial = bundle.absolute().parent / f".{bundle.name}.{os.getpid()}.partial"
    try:
        if bundle.is_symlink() or (bundle.exists() and not bundle.is_file()):  # such as a pipe, which must stay one
            bundle.write_bytes(data.getvalue())
        else:
            partial.write_bytes(data.getvalue())
            partial.replace(bundle)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise InputError(f"cannot write to {bundle} ({reason(error)})") from error
    return len(binaries)


def import_bundle(bundle: Path, folder: Path) -> int:
    """Takes all of its kernels, or none."""
    try:
        kernels = _read(bundle)
    except OSError as error:
        raise InputError(f"cannot read {bundle}: {reason(error)}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, RuntimeError, CompileError) as error:
        raise InputError(f"{bundle} is damaged, or not from `hotloop cache export` ({reason(error)})") from error
    for name, data in kernels.items():
        with locked(folder / name), publishing(folder / name) as file:
            file.write(data)
    return len(kernels)


def _read(bundle: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(bundle) as archive:
        if sum(member.file_size for member in archive.infolist()) > LARGEST_BUNDLE:
            raise InputError(f"{bundle} unpacks to more than the limit of {LARGEST_BUNDLE >> 20} MiB")
        try:
            manifest = json.loads(archive.read(_MANIFEST))
        except ValueError as error:
            raise zipfile.BadZipFile("its manifest is not JSON") from error
        if (version := manifest["version"]) != _VERSION:
            raise InputError(f"{bundle} has format version {brief(version)}, not {_VERSION}; upgrade hotloop")
        if not all(re.fullmatch(rf"{KERNEL_NAME}\.kernel", name) for name in manifest["kernels"]):
            raise zipfile.BadZipFile("its manifest names something that is no kernel")
        return {name: Binary.parse(archive.read(f"kernels/{name}")).serialise() for name in manifest["kernels"]}

"""Carries compiled kernels and tuning tables to another machine as one bundle: a zip archive with a manifest."""

import io
import json
import os
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from hotloop.core.errors import CompileError, InputError, brief, reason
from hotloop.core.files import open_private, publish
from hotloop.core.logging import warn
from hotloop.device.binary import Binary
from hotloop.device.kernel_cache import KERNEL_NAME
from hotloop.device.tuning import TABLE_NAME, Table, Tuning

_MANIFEST, _VERSION = "hotloop-bundle.json", 1
MAX_BUNDLE_BYTES = 256 << 20  # unpacked
# What zipfile, json and the parsers of kernels and tables raise for bad bytes.
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, RuntimeError, CompileError


def _contents(kernels: int, tables: int) -> str:
    noun = "tuning table" if tables == 1 else "tuning tables"
    return f"{kernels} kernels and {tables} {noun}" if tables else f"{kernels} kernels"


def export_bundle(cache: Path, bundle: Path) -> str:
    """Writes a cache's kernels and tuning tables to a bundle, and returns what it holds, in words."""
    binaries, tables = {}, {}
    for path in sorted(cache.glob("kernels/*.kernel")):
        with suppress(OSError, CompileError), open_private(path) as file:
            binaries[path.name] = Binary.parse(file.read())
    for path in sorted(cache.glob("tuning/*.json")):
        with suppress(OSError, ValueError):
            if re.fullmatch(TABLE_NAME, path.stem):
                tables[path.name] = Table.parse(path.read_bytes())
    if not (binaries or tables):
        raise InputError(f"there are no kernels in {cache}; run a model first")
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps({"version": _VERSION, "kernels": [*binaries], "tuning": [*tables]}))
        for name, table in tables.items():
            archive.writestr(f"tuning/{name}", table.serialise())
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
    return _contents(len(binaries), len(tables))


def import_bundle(bundle: Path, cache: Path, processor: str) -> str:
    """Adds a bundle's contents to a cache, and returns what was added, in words.

    It takes nothing from a damaged bundle, and no table that was measured on another processor.
    """
    try:
        kernels, tables = _read(bundle)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {bundle}: {reason(error)}") from error
    except _DAMAGE as error:
        raise InputError(f"{bundle} is damaged, or not from `hotloop cache export` ({reason(error)})") from error
    for name, data in kernels.items():
        publish(cache / "kernels" / name, data)
    for table in tables:
        if (measured_on := table.identity.processor) == processor:
            Tuning(cache / "tuning", table.identity).add(table.entries)
        else:
            warn(f"refusing the tuning for {brief(measured_on)}, as this is {processor}; run `hotloop tune`")
    return _contents(len(kernels), sum(table.identity.processor == processor for table in tables))


def _read(bundle: Path) -> tuple[dict[str, bytes], list[Table]]:
    with zipfile.ZipFile(bundle) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BUNDLE_BYTES:
            raise InputError(f"{bundle} unpacks to more than the limit of {MAX_BUNDLE_BYTES >> 20} MiB")
        manifest = json.loads(archive.read(_MANIFEST))
        if (version := manifest["version"]) != _VERSION:
            raise InputError(f"{bundle} has format version {brief(version)}, not {_VERSION}; upgrade hotloop")
        if not all(re.fullmatch(rf"{KERNEL_NAME}\.kernel", name) for name in manifest["kernels"]):
            raise zipfile.BadZipFile("its manifest names something that is no kernel")
        kernels = {name: Binary.parse(archive.read(f"kernels/{name}")).serialise() for name in manifest["kernels"]}
        return kernels, [Table.parse(archive.read(f"tuning/{name}")) for name in manifest.get("tuning", ())]

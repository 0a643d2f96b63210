"""The cache of packed weights: one file per checkpoint and quantisation, which later starts map as it is.

A file is a header of `HEADER_BYTES`, then the entries at the offsets that `lay_out` gives. The header holds a
fingerprint of all that decides those bytes, so a stale file is replaced, never misread. It also holds a
digest of the bytes, taken while packing, from which KV blocks derive their identity.
"""

import errno
import hashlib
import inspect
import os
import shutil
import struct
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hotloop.core.errors import CheckpointError, reason
from hotloop.core.files import cache_folder, is_private, locked, make_label, publishing, read_label, source_digest
from hotloop.core.report import progress, warn
from hotloop.core.sizes import format_bytes
from hotloop.device.buffer import Buffer
from hotloop.device.cpu.device import CpuDevice
from hotloop.device.cpu.host import host_targets
from hotloop.device.device import Device
from hotloop.graph.ops import Parameter, describe
from hotloop.kernels import formats
from hotloop.kernels.cpu.pack import Pack
from hotloop.lang.target import Target
from hotloop.weights.calibrate import Sample
from hotloop.weights.gguf.blocks import repack
from hotloop.weights.layout import Entry, packed_size
from hotloop.weights.pack import Pieces, pack
from hotloop.weights.tensors import StoredTensor, file_identity

_MAGIC, _VERSION = b"HOTLOOPW", 2
_HEADER = struct.Struct("<8sI32sq")  # magic, version, fingerprint, the modification time that the file was given
_DIGEST = slice(_HEADER.size, _HEADER.size + 32)  # SHA-256 of the entries; the label follows
_WRITE_BYTES = 2 << 20  # Whole, aligned huge pages let the page cache keep the file in huge pages.


class PackedWeights(NamedTuple):
    buffers: dict[Parameter, Buffer]
    digest: bytes  # of their content
    whole: Buffer  # which is writable if they could not be stored

    @classmethod
    def within(cls, whole: Buffer, device: Device, entries: Sequence[Entry]) -> "PackedWeights":
        device.read(whole, header := bytearray(_DIGEST.stop))
        return cls({e.parameter: whole.slice(e.offset, e.size) for e in entries}, bytes(header[_DIGEST]), whole)


def load_weights(
    device: Device, entries: Sequence[Entry], sample: Sample | None, place: Path, name: str, quantization: str
) -> PackedWeights:
    """`place` is the checkpoint's folder, or its GGUF file."""
    stem = hashlib.sha256(os.fsencode(place.resolve())).hexdigest()[:16]
    path = cache_folder() / "weights" / f"{stem}-{quantization}.weights"
    fingerprint = _fingerprint(device, entries, sample)
    description = f"packing {name} as {quantization}"
    whole = _map(device, path, fingerprint, entries)
    if whole is None:
        try:
            with locked(path):
                whole = _map(device, path, fingerprint, entries)  # another process may have packed it meanwhile
                if whole is None:
                    with closing(_pieces(device, entries, sample, description)) as pieces:
                        _write(path, fingerprint, f"{name}, {quantization}", pieces, packed_size(entries))
                    whole = _map(device, path, fingerprint, entries)
        except OSError as error:
            warn(
                f"cannot store packed weights in {path.parent} ({reason(error)}), so they will be packed at each "
                "start; set HOTLOOP_CACHE_DIR to a writable folder with room"
            )
    if whole is None:
        whole, content = device.allocate(packed_size(entries), "the packed weights"), hashlib.sha256()
        with closing(_pieces(device, entries, sample, description)) as pieces:
            for offset, data in pieces:
                device.write(whole.slice(offset), data)
                content.update(data)
        device.write(whole.slice(_DIGEST.start), content.digest())
    return PackedWeights.within(whole, device, entries)


def packing_target(device: Device) -> Target:
    """Weights are packed on the CPU, so every device maps the same file."""
    return host_targets()[0] if device.properties.target.is_gpu else device.properties.target


def label_of(file: BinaryIO) -> str:
    return read_label(file, _MAGIC + struct.pack("<I", _VERSION), _DIGEST.stop)


def _fingerprint(device: Device, entries: Sequence[Entry], sample: Sample | None) -> bytes:
    digest = hashlib.sha256()
    if sample:  # all of the model's arithmetic has a part in the result
        digest.update(source_digest("core", "lang", "kernels") + source_digest("graph", "weights"))
        digest.update(f"{packing_target(device).fma} {describe(sample.graph)} {sample.tokens}".encode())
    for code in (Pack, formats, pack, repack, StoredTensor):
        digest.update(Path(inspect.getfile(code)).read_bytes())
    for path in sorted({path for entry in entries for source in entry.sources for path in source.paths}):
        try:
            digest.update(repr(file_identity(path)).encode())
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {reason(error)}") from error
    digest.update(repr([(entry.parameter, entry.matrix, entry.offset) for entry in entries]).encode())
    digest.update(repr([source.view for entry in entries for source in entry.sources]).encode())
    return digest.digest()


def _map(device: Device, path: Path, fingerprint: bytes, entries: Sequence[Entry]) -> Buffer | None:
    """A checksum would cost seconds at each start. Instead, any write after packing shows in the file's time."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        expected = _HEADER.pack(_MAGIC, _VERSION, fingerprint, int(status.st_mtime))
        if is_private(status) and status.st_size == packed_size(entries):
            whole = device.map_file(file)
            device.read(whole, header := bytearray(_HEADER.size))
            if header == expected:
                return whole
            device.free(whole)
    return None


def _pieces(device: Device, entries: Sequence[Entry], sample: Sample | None, description: str) -> Pieces:
    with ExitStack() as stack:
        if device.properties.target.is_gpu:
            device = stack.enter_context(CpuDevice(device.kernels, packing_target(device)))
        advance = stack.enter_context(progress(description, packed_size(entries)))
        for offset, data in stack.enter_context(closing(pack(device, entries, sample))):
            yield offset, data
            advance(len(data))


def _write(path: Path, fingerprint: bytes, label: str, pieces: Pieces, size: int) -> None:
    path.unlink(missing_ok=True)
    with publishing(path) as file:
        if (free := shutil.disk_usage(path.parent).free) < size:
            raise OSError(errno.ENOSPC, f"they need {format_bytes(size)}, and {format_bytes(free)} is free")
        stamp = int(time.time()) // 2 * 2 - 10  # in the past, and coarse enough for any file system
        pending, written = bytearray(_HEADER.pack(_MAGIC, _VERSION, fingerprint, stamp)), 0
        content = hashlib.sha256()
        for offset, data in pieces:
            content.update(data)
            pending += bytes(offset - written - len(pending))
            pending += data
            if whole := len(pending) // _WRITE_BYTES * _WRITE_BYTES:
                written += file.write(pending[:whole])
                del pending[:whole]
        file.write(pending)
        file.seek(_DIGEST.start)
        file.write(content.digest() + make_label(label))
        file.flush()
        os.utime(file.fileno(), (stamp, stamp))
        os.fsync(file.fileno())

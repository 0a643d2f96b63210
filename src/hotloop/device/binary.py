"""Defines a compiled kernel as plain bytes, which can be built, stored and carried without a device."""

import hashlib
import json
import struct
from dataclasses import astuple
from typing import Self

from hotloop.core.errors import CompileError
from hotloop.lang.llvm import Compiled, compile_kernel
from hotloop.lang.target import Target
from hotloop.lang.tracer import Argument, Kernel

_MAGIC, _VERSION = b"HOTLOOPK", 1
_HEADER = struct.Struct("<8sI32s")  # magic, version, SHA-256 of the rest: a line of JSON, then the code


class Binary(Compiled):
    """A compiled kernel that can be serialised, with a version and a checksum."""

    @classmethod
    def build(cls, kernel: Kernel, target: Target) -> Self:
        return cls(**vars(compile_kernel(kernel, target)))

    def serialise(self) -> bytes:
        description = [self.entry, self.kind, [astuple(argument) for argument in self.signature], self.workspace_bytes]
        if self.threads > 1:
            description += self.threads, self.shared_bytes
        body = json.dumps(description).encode() + b"\n" + self.code
        return _HEADER.pack(_MAGIC, _VERSION, hashlib.sha256(body).digest()) + body

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Reverses `serialise`. Raises `CompileError` if the bytes are damaged or of another version."""
        if len(data) < _HEADER.size or not data.startswith(_MAGIC):
            raise CompileError("these bytes are not a compiled kernel")
        _, version, checksum = _HEADER.unpack_from(data)
        body = data[_HEADER.size :]
        if version != _VERSION:
            raise CompileError(f"this compiled kernel has format version {version}, not {_VERSION}")
        if hashlib.sha256(body).digest() != checksum:
            raise CompileError("this compiled kernel is truncated or damaged")
        description, _, code = body.partition(b"\n")
        entry, kind, signature, workspace_bytes, *block = json.loads(description)
        return cls(entry, kind, tuple(Argument(*fields) for fields in signature), workspace_bytes, code, *block)

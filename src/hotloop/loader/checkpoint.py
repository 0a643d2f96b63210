"""From a model's name to a runner: reads the checkpoint, sizes memory, packs, compiles."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from hotloop.abi.batch import Capacity
from hotloop.abi.parallel import ALONE, Rank
from hotloop.config import EngineOptions
from hotloop.core.digest import source_digest
from hotloop.core.errors import DeviceError, InputError
from hotloop.core.json_config import Folder, JsonConfig
from hotloop.core.logging import notice
from hotloop.core.sizes import format_bytes
from hotloop.device.buffer import Buffer
from hotloop.device.cpu.device import CpuDevice
from hotloop.device.device import Device, Properties
from hotloop.executor.model_runner import ModelRunner
from hotloop.graph.lower import arithmetic_digest, by_name, lower
from hotloop.graph.lowering import ConfigSelector
from hotloop.graph.ops import Parameter, Tensor, describe, parameters
from hotloop.graph.page import lay_out_pages
from hotloop.graph.passes.fusion import fuse, quantize_kv, select_early, short_context, unstack
from hotloop.graph.passes.sharding import shard
from hotloop.graph.program import Program
from hotloop.kernels.attention_spec import KvType
from hotloop.kernels.formats import Quantized
from hotloop.lang.llvm import COMPILER_VERSION
from hotloop.lang.target import Target
from hotloop.loader.memory import RESERVE, MemoryBudget, Sizing
from hotloop.models.registry import build_model
from hotloop.offload.disk_store import CacheNamespace
from hotloop.tokenizer.tokenizer import Tokenizer
from hotloop.weights.cache.fingerprint import model_fingerprint, sampled_fingerprint
from hotloop.weights.cache.packed import PackedWeights, Source, load_weights, packing_target
from hotloop.weights.cache.packed_file import cached_path, check_ahead
from hotloop.weights.cache.reclaim import reclaim
from hotloop.weights.gguf.opening import open_gguf
from hotloop.weights.hub import resolve
from hotloop.weights.layout import AS_STORED, converted_types, lay_out, matrices_of, packed_size
from hotloop.weights.match import check_tensors, tie
from hotloop.weights.quant.calibration import CalibrationSample, sample_tokens
from hotloop.weights.quant.ggml import KEPT_FORMATS
from hotloop.weights.rules import apply_rules
from hotloop.weights.safetensors import open_safetensors
from hotloop.weights.shards import WeightShard

_COPIED_BYTES = 8 << 20


def _vet(folder: Path) -> None:
    build_model(JsonConfig.read(folder / "config.json"))


def open_folder(path: Path) -> Folder:
    """Of a checkpoint's folder or GGUF file, for a process that needs no weights."""
    return Folder(path) if path.is_dir() else open_gguf(path).folder


class Checkpoint:
    """A model that has been found and checked against its config. No weight has been read yet."""

    def __init__(self, name: str, options: EngineOptions, is_draft: bool = False, rank: Rank = ALONE) -> None:
        self.name, self.options, self._is_draft, self.rank = name, options, is_draft, rank
        path = resolve(name, vet=_vet)
        self._is_gguf = not path.is_dir()
        gguf = open_gguf(path) if self._is_gguf else None
        model = build_model((gguf.folder if gguf else Folder(path)).document("config.json"))
        self.folder, stored, self._files = gguf or open_safetensors(path)
        self.context, self.vocabulary = model.context, model.logits.dim
        if (asked := options.max_model_len or 0) > self.context:
            raise InputError(f"max_model_len is {asked}, but the model's limit is {self.context}", "max_model_len")
        needed, tensors = parameters(model.logits), apply_rules(stored, model.rules)
        tie(tensors, needed)
        check_tensors(needed, tensors, self._is_gguf)

        self.quantization = options.quantization or "q8"
        if gguf and (options.quantization in (None, "none") or not all(t.dtype for t in tensors.values())):
            self.quantization = AS_STORED
        if rank.count == 1:  # Ranks rely on their leader's check.
            check_ahead(cached_path(self.folder.path, self.quantization))
        self._logits = model.logits
        if self.quantization == AS_STORED:
            self._logits = unstack(model.logits, lambda name: tensors[name].type_name)
        # In the order of the fused calls, which is the only one in which q4 can be fitted.
        self.entries = lay_out(parameters(fuse(self._logits)), tensors, self.quantization)
        self.matrices = matrices_of(self.entries)
        self.packed_bytes = packed_size(self.entries)
        self._arithmetics: dict[KvType, Tensor] = {}
        self.groups = lay_out_pages(self._logits).groups

    @cached_property
    def fingerprint(self) -> str:
        """Tells models and formats apart by their content, wherever they are stored."""
        return model_fingerprint(self.folder, self._files, self._formats)

    @property
    def sampled_fingerprint(self) -> str:
        """What version 0.1.0 wrote in batch results."""
        return sampled_fingerprint(self.folder, self._files, self._formats)

    @property
    def _formats(self) -> str:
        defaults = "" if self.options.generation_config == "auto" else f"_{self.options.generation_config}"
        return self.quantization + "_int8" * (self.options.kv_cache_dtype == "int8") + defaults

    def _kv_type(self, target: Target, asked: str) -> KvType:
        if asked == "int8":
            return "int8"
        quantised = any(isinstance(matrix.format, Quantized) for matrix in self.matrices.values())
        return "int16" if target.word_dot and quantised else "float16"

    def _arithmetic(self, target: Target) -> Tensor:
        kv = self._kv_type(target, self.options.kv_cache_dtype)
        if kv not in self._arithmetics:
            self._arithmetics[kv] = quantize_kv(self._logits, kv)
        return self._arithmetics[kv]

    def graph(self, target: Target) -> Tensor:
        graph = self._arithmetic(target)
        return shard(select_early(fuse(graph, self.matrices) if self.options.fusion else graph), self.rank)

    def _share(self, graph: Tensor) -> WeightShard:
        return WeightShard(parameters(graph), self.matrices)

    def _sample(self, target: Target, tokenizer: Tokenizer | None) -> CalibrationSample | None:
        """The same whatever the options, so that they share one packed file."""
        if not any(entry.calibrated for entry in self.entries):
            return None
        graph = fuse(quantize_kv(self._logits, self._kv_type(target, "auto")), self.matrices)
        return CalibrationSample(
            graph, sample_tokens((tokenizer or Tokenizer(self.folder)).encode, self.vocabulary, self.context)
        )

    def announce_choices(self, length: int) -> None:
        if not self.options.max_model_len and length < self.context:
            notice(f"max_model_len is {length}, which is what the KV cache holds; the model allows {self.context}")
        if self._is_draft:
            return
        asked = self.options.quantization
        if self.quantization == "q8" and not asked:
            notice("using q8 weights, the default; set quantization to q4 for more speed, or none for full accuracy")
        if self.quantization == AS_STORED and asked in ("q8", "q4"):
            notice(f"{self.name} is quantised already, so it runs as it is stored rather than as {asked}")
        if converted := converted_types(self.entries):
            notice(
                f"{self.name} has {', '.join(converted)} tensors, which run as q8 and take that much memory; "
                f"only {', '.join(KEPT_FORMATS)} are kept, and only where a layer's experts share the type"
            )

    def program(self, device: Properties, free_memory: int, pick: ConfigSelector) -> Program:
        return self.lower(self.capacity([self.needs(device, free_memory)]), device, pick)

    def needs(self, device: Properties, free: int) -> MemoryBudget:
        if self.rank.count == 1 and not device.target.is_gpu:  # its arena costs nothing until it is touched
            return MemoryBudget(free, self.packed_bytes + RESERVE, lay_out_pages(self._arithmetic(device.target)).sizes)
        program = self.lower(self._sizing().capacity(1), device)
        if device.target.is_gpu:
            from hotloop.device.cuda.launches import workspace_budget

            free -= program.layout()[1] + workspace_budget(device.total_memory)
        weights = self._share(self.graph(device.target)).size if self.rank.count > 1 else self.packed_bytes
        return MemoryBudget(free, weights + program.symmetric_layout()[1] + RESERVE, program.page_bytes)

    def _sizing(self) -> Sizing:
        return Sizing(self.options, self.groups, self.vocabulary, self.options.max_model_len or self.context)

    def capacity(self, needs: Sequence[MemoryBudget]) -> Capacity:
        """`needs` has one entry for each memory that is drawn on."""
        sizing = self._sizing()
        for own in needs:
            if (least := own.fixed + own.cost(sizing.pools(1))) > own.free:
                remedies = {"q4": "use a smaller model", AS_STORED: "use a smaller GGUF file"}
                remedy = remedies.get(self.quantization, "try quantization q4 or a smaller model")
                raise DeviceError(
                    f"{self.name} needs {format_bytes(least)} of memory as {self.quantization}, "
                    f"and {format_bytes(max(own.free, 0))} is free; {remedy}"
                )
        return replace(sizing.fit(needs), short_context=short_context(self._logits))

    def lower(self, capacity: Capacity, device: Properties, pick: ConfigSelector | None = None) -> Program:
        graph = self.graph(device.target)
        matrices = self._share(graph).matrices if self.rank.count > 1 else self.matrices
        return lower(graph, matrices, capacity, device, pick, rank=self.rank)

    def obstacle(self, device: Device) -> str:
        """Why it cannot run there with these options, if it cannot."""
        try:
            self.program(device.properties, device.free_memory(), by_name({}))
        except (DeviceError, InputError) as error:
            return str(error)
        return ""

    def start(self, device: Device, tokenizer: Tokenizer) -> tuple[ModelRunner, CacheNamespace]:
        program = self.program(device.properties, device.free_memory(), by_name(device.tuning.tilings))
        self.announce_choices(program.capacity.context)
        weights = self._packed(device, tokenizer)
        runner = ModelRunner(program, device, weights.buffers)
        reclaim(device.kernels)  # only now, when the kernels that this model needs have been marked as used
        return runner, self._origin(weights.digest, device.properties)

    def _packed(self, device: Device, tokenizer: Tokenizer | None) -> PackedWeights:
        sample = self._sample(packing_target(device), tokenizer)
        source = Source(self.name, self.folder.path, self._files)
        weights = load_weights(device, self.entries, sample, source, self.quantization, check=self.rank.count == 1)
        self.packed_path = None if weights.whole.allocation.writable else cached_path(source.place, self.quantization)
        return weights

    def pack(self, device: Device, tokenizer: Tokenizer, spare: BinaryIO) -> None:
        """Once and on all cores, for the ranks to find: in the cache, or else in that empty file."""
        with CpuDevice(device.kernels, packing_target(device), spread=False) as host:
            whole = self._packed(host, tokenizer).whole
            for offset in range(0, whole.size * whole.allocation.writable, _COPIED_BYTES):
                host.read(whole.slice(offset), data := bytearray(min(_COPIED_BYTES, whole.size - offset)))
                spare.write(data)
        spare.flush()
        reclaim(device.kernels)

    def load_share(self, device: Device, spare: BinaryIO) -> tuple[dict[Parameter, Buffer], CacheNamespace]:
        with CpuDevice(device.kernels, packing_target(device), threads=1, spread=False) as host:
            if os.fstat(spare.fileno()).st_size:
                weights = PackedWeights.within(host.map_file(spare), host, self.entries)
            else:
                weights = self._packed(host, None)
            own = self._share(self.graph(device.properties.target)).load(device, host, weights.buffers)
        return own, self._origin(weights.digest, device.properties)

    def _origin(self, weights: bytes, device: Properties) -> CacheNamespace:
        """All but a request that decides the bytes of its KV. The graph holds the config."""
        formats = [entry.matrix for entry in self.entries]
        kv = self._kv_type(device.target, self.options.kv_cache_dtype)
        graph = describe(self._arithmetic(device.target))
        rank = self.rank
        layout = f"{rank.tensor_ranks} x {rank.context_ranks} ranks" if rank.count > 1 else "1 rank"
        model = hashlib.sha256(weights + f"{graph} {formats} {device.target!r} {layout}".encode())
        arithmetic = arithmetic_digest(device.target) + source_digest(fuse.__module__)
        root = hashlib.sha256(model.digest() + arithmetic + COMPILER_VERSION.encode()).digest()
        return CacheNamespace(
            model.hexdigest()[:16], root, f"{self.name}, {self.quantization}, {kv} KV, {device.target.name}"
        )

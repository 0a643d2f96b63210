"""From a model's name to a runner: reads the checkpoint, sizes memory, packs, compiles."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path

from hotloop.core.batch import PAGE_TOKENS, Capacity
from hotloop.core.documents import Document, Folder
from hotloop.core.errors import DeviceError, InputError
from hotloop.core.files import source_digest
from hotloop.core.report import notice
from hotloop.core.settings import EngineOptions
from hotloop.core.sizes import ceil_div, format_bytes
from hotloop.device.device import Device, Properties
from hotloop.engine.sequence import SCORED_ROWS
from hotloop.graph.lower import by_name, lower
from hotloop.graph.lowering import Picker
from hotloop.graph.ops import Tensor, describe, parameters
from hotloop.graph.page import lay_out_page
from hotloop.graph.passes import fuse, limit_context, quantize_kv, select_early, short_context, unstack
from hotloop.graph.program import Program
from hotloop.graph.runner import Runner
from hotloop.kernels.formats import Quantized
from hotloop.kernels.heads import KvType
from hotloop.lang.llvm import COMPILER_VERSION
from hotloop.lang.target import Target
from hotloop.models import build_model
from hotloop.swap.tier import Origin
from hotloop.text.tokenizer import Tokenizer
from hotloop.weights.calibrate import Sample, sample_tokens
from hotloop.weights.gguf.blocks import KEPT_FORMATS
from hotloop.weights.gguf.opening import open_gguf
from hotloop.weights.hub import resolve
from hotloop.weights.layout import AS_STORED, converted_types, lay_out, matrices_of, packed_size
from hotloop.weights.match import check_tensors, tie
from hotloop.weights.rules import apply_rules
from hotloop.weights.safetensors import open_safetensors
from hotloop.weights.store import load_weights, packing_target

_RESERVE = 200_000_000  # for Python, the compiler and packing


def _vet(folder: Path) -> None:
    build_model(Document.read(folder / "config.json"))


def open_folder(path: Path) -> Folder:
    """Of a checkpoint's folder or GGUF file, for a process that needs no weights."""
    return Folder(path) if path.is_dir() else open_gguf(path).folder


class Checkpoint:
    """A model that has been found and checked against its config. No weight has been read yet."""

    def __init__(self, name: str, options: EngineOptions, is_draft: bool = False) -> None:
        self.name, self.options, self._is_draft = name, options, is_draft
        path = resolve(name, vet=_vet)
        self._is_gguf = not path.is_dir()
        gguf = open_gguf(path) if self._is_gguf else None
        model = build_model((gguf.folder if gguf else Folder(path)).document("config.json"))
        self.folder, stored, self._files = gguf or open_safetensors(path)
        self.context, self.vocabulary = model.context, model.logits.width
        needed, tensors = parameters(model.logits), apply_rules(stored, model.rules)
        tie(tensors, needed)
        check_tensors(needed, tensors, self._is_gguf)

        self.quantization = options.quantization or "q8"
        if gguf and (options.quantization in (None, "none") or not all(t.dtype for t in tensors.values())):
            self.quantization = AS_STORED
        self._logits, self._length = model.logits, model.context
        if self.quantization == AS_STORED:
            self._logits = unstack(model.logits, lambda name: tensors[name].type_name)
            needed = parameters(self._logits)
        self.entries = lay_out(needed, tensors, self.quantization)
        self.matrices = matrices_of(self.entries)
        self.packed_bytes = packed_size(self.entries)

    @cached_property
    def fingerprint(self) -> str:
        """Tells models and formats apart, wherever they are stored. Batch results keep it, so it must never change."""
        config = {} if self._is_gguf else self.folder.document("config.json").values  # a GGUF's is derived
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        for path in self._files:
            with path.open("rb") as file:  # samples, since reading it all would take seconds
                size = os.fstat(file.fileno()).st_size
                digest.update(b"".join(os.pread(file.fileno(), 4096, size * n // 64) for n in range(64)))
        return f"fp_{digest.hexdigest()[:12]}_{self.quantization}" + "_int8" * (self.options.kv_cache_dtype == "int8")

    def _kv_type(self, target: Target, asked: str) -> KvType:
        if asked == "int8":
            return "int8"
        quantised = any(isinstance(matrix.format, Quantized) for matrix in self.matrices.values())
        return "int16" if target.word_dot and quantised else "float16"

    def _arithmetic(self, target: Target) -> Tensor:
        limited = limit_context(self._logits, self._length)
        return quantize_kv(limited, self._kv_type(target, self.options.kv_cache_dtype))

    def graph(self, target: Target) -> Tensor:
        graph = self._arithmetic(target)
        return select_early(fuse(graph, self.matrices) if self.options.fusion else graph)

    def _sample(self, target: Target, tokenizer: Tokenizer) -> Sample | None:
        """The same whatever the options, so that they share one packed file."""
        if not any(entry.fitted for entry in self.entries):
            return None
        graph = fuse(quantize_kv(self._logits, self._kv_type(target, "auto")), self.matrices)
        return Sample(graph, sample_tokens(tokenizer.encode, self.vocabulary, self.context))

    def _announce_choices(self) -> None:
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
        if not self.options.max_model_len and (short := short_context(self._logits)) and short < self._length:
            notice(
                f"RoPE is set for long texts; if none is longer than {short} tokens, max_model_len {short} is better"
            )

    def program(self, device: Properties, free_memory: int, pick: Picker) -> Program:
        if device.target.is_gpu:
            free_memory -= self._working_memory(device)
        capacity = self._capacity(free_memory, lay_out_page(self._arithmetic(device.target)).size)
        self._length = capacity.context
        return lower(self.graph(device.target), self.matrices, capacity, device, pick)

    def _working_memory(self, gpu: Properties) -> int:
        """A CPU's pages cost nothing until they are touched, but a GPU must have all of this at the start."""
        from hotloop.device.cuda.launches import workspace_budget

        capacity = self._sized(min(self.options.max_model_len or self.context, self.context), pages=1)
        return lower(self.graph(gpu.target), self.matrices, capacity, gpu).layout()[1] + workspace_budget(
            gpu.total_memory
        )

    def obstacle(self, device: Device) -> str:
        """Why it cannot run there with these options, if it cannot."""
        try:
            self.program(device.properties, device.free_memory(), by_name({}))
        except (DeviceError, InputError) as error:
            return str(error)
        return ""

    def start(self, device: Device, tokenizer: Tokenizer) -> tuple[Runner, Origin]:
        program = self.program(device.properties, device.free_memory(), by_name(device.tuning.tilings))
        if not self.options.max_model_len and self._length < self.context:
            notice(
                f"max_model_len is {self._length}, which is what the KV cache holds; the model allows {self.context}"
            )
        if not self._is_draft:
            self._announce_choices()
        sample = self._sample(packing_target(device), tokenizer)
        weights = load_weights(device, self.entries, sample, self.folder.path, self.name, self.quantization)
        return Runner(program, device, weights.buffers), self._origin(weights.digest, device.properties)

    def _origin(self, weights: bytes, device: Properties) -> Origin:
        """All but a request that decides the bytes of its KV. The graph holds the config."""
        formats = [entry.matrix for entry in self.entries]
        kv = self._kv_type(device.target, self.options.kv_cache_dtype)
        graph = describe(self._arithmetic(device.target))
        model = hashlib.sha256(weights + f"{graph} {formats} {device.target!r} 1 rank".encode())
        arithmetic = source_digest("core", "lang", "kernels") + source_digest("graph") + COMPILER_VERSION.encode()
        label = f"{self.name}, {self.quantization}, {kv} KV, {device.target.name}"
        return Origin(model.hexdigest()[:16], hashlib.sha256(model.digest() + arithmetic).digest(), label)

    def _capacity(self, free: int, page: int) -> Capacity:
        options = self.options
        if options.max_model_len and options.max_model_len > self.context:
            raise InputError(
                f"max_model_len is {options.max_model_len}, but the model's limit is {self.context}", "max_model_len"
            )
        context = options.max_model_len or self.context
        room = (free - self.packed_bytes - _RESERVE) // page
        if room < 1:
            remedies = {"q4": "use a smaller model", AS_STORED: "use a smaller GGUF file"}
            remedy = remedies.get(self.quantization, "try quantization q4 or a smaller model")
            raise DeviceError(
                f"{self.name} needs {format_bytes(self.packed_bytes + _RESERVE + page)} of memory as "
                f"{self.quantization}, and {format_bytes(max(free, 0))} is free; {remedy}"
            )

        context_pages = ceil_div(context, PAGE_TOKENS)
        if options.kv_cache_tokens:
            pages = ceil_div(options.kv_cache_tokens, PAGE_TOKENS)
            if pages > room:
                raise DeviceError(
                    f"kv_cache_tokens of {options.kv_cache_tokens} needs {format_bytes(pages * page)}, and "
                    f"{format_bytes(room * page)} is free beside the weights; lower it to {room * PAGE_TOKENS}"
                )
        else:  # Pages take memory only once they are used. Half is left for other programs, unless asked for.
            asked = min(room, context_pages) if options.max_model_len else 1
            pages = max(asked, min(room // 2, self._sized(context, 1).sequences * context_pages))
        if pages < context_pages:
            context = pages * PAGE_TOKENS
            if options.max_model_len:
                raise InputError(
                    f"max_model_len is {options.max_model_len}, but the KV cache holds {context} tokens; "
                    "lower it, or raise kv_cache_tokens",
                    "max_model_len",
                )
        return self._sized(context, pages)

    def _sized(self, context: int, pages: int) -> Capacity:
        options = self.options
        sequences = min(options.max_num_seqs, options.max_num_batched_tokens)
        samples = min(max(sequences, SCORED_ROWS), options.max_num_batched_tokens)
        logprobs = min(options.max_logprobs, self.vocabulary)
        return Capacity(options.max_num_batched_tokens, sequences, samples, context, pages, self.vocabulary, logprobs)

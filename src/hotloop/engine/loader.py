"""From a model's name to a runner: reads the checkpoint, sizes memory, packs, compiles."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path

from hotloop.core.batch import PAGE_TOKENS, Capacity
from hotloop.core.documents import Document
from hotloop.core.errors import DeviceError, InputError
from hotloop.core.files import source_digest
from hotloop.core.report import notice
from hotloop.core.settings import EngineOptions
from hotloop.core.sizes import ceil_div, format_bytes
from hotloop.device.device import Device, Properties
from hotloop.engine.sequence import SCORED_ROWS
from hotloop.graph.lower import Picker, by_name, lower
from hotloop.graph.ops import Tensor, describe, parameters
from hotloop.graph.page import lay_out_page
from hotloop.graph.passes import fuse, quantize_kv, select_early
from hotloop.graph.program import Program
from hotloop.graph.runner import Runner
from hotloop.kernels.heads import KvType
from hotloop.lang.llvm import COMPILER_VERSION
from hotloop.lang.target import Target
from hotloop.models import build_model
from hotloop.models.blocks import Model
from hotloop.swap.tier import Origin
from hotloop.text.tokenizer import Tokenizer
from hotloop.weights.calibrate import Sample, sample_tokens
from hotloop.weights.hub import resolve
from hotloop.weights.layout import check_tensors, lay_out, matrices_of, packed_size, tie
from hotloop.weights.safetensors import find_tensors, weight_files
from hotloop.weights.store import load_weights

_RESERVE = 200_000_000  # for Python, the compiler and packing


def _read_model(folder: Path) -> Model:
    return build_model(Document.read(folder / "config.json"))


class Checkpoint:
    """A model that has been found and checked against its config. No weight has been read yet."""

    def __init__(self, name: str, options: EngineOptions) -> None:
        self.name, self.options = name, options
        self.folder = resolve(name, vet=_read_model)
        model = _read_model(self.folder)
        self.context, self.vocabulary = model.context, model.logits.width
        self._logits = model.logits
        needed, tensors = parameters(model.logits), find_tensors(self.folder)
        if model.tied:
            tie(tensors, *model.tied)
        check_tensors(needed, tensors, lambda name: name.endswith(model.unused))
        self.quantization = options.quantization or "q8"
        self.entries = lay_out(needed, tensors, self.quantization)
        self.matrices = matrices_of(self.entries)
        self.packed_bytes = packed_size(self.entries)

    @cached_property
    def fingerprint(self) -> str:
        """Tells models and formats apart, wherever they are stored. Batch results keep it, so it must never change."""
        config = Document.read(self.folder / "config.json").values
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        for name in sorted(weight_files(self.folder)):
            with (self.folder / name).open("rb") as file:  # samples, since reading it all would take seconds
                size = os.fstat(file.fileno()).st_size
                digest.update(b"".join(os.pread(file.fileno(), 4096, size * n // 64) for n in range(64)))
        return f"fp_{digest.hexdigest()[:12]}_{self.quantization}" + "_int8" * (self.options.kv_cache_dtype == "int8")

    def _kv_type(self, target: Target, asked: str) -> KvType:
        if asked == "int8":
            return "int8"
        return "int16" if target.word_dot and self.quantization != "none" else "float16"

    def graph(self, target: Target) -> Tensor:
        graph = quantize_kv(self._logits, self._kv_type(target, self.options.kv_cache_dtype))
        return select_early(fuse(graph) if self.options.fusion else graph)

    def _sample(self, target: Target, tokenizer: Tokenizer) -> Sample | None:
        """The same whatever the options, so that they share one packed file."""
        if not any(entry.fitted for entry in self.entries):
            return None
        graph = fuse(quantize_kv(self._logits, self._kv_type(target, "auto")))
        return Sample(graph, sample_tokens(tokenizer.encode, self.vocabulary, self.context))

    def program(self, device: Properties, free_memory: int, pick: Picker) -> Program:
        graph = self.graph(device.target)
        return lower(graph, self.matrices, self._capacity(free_memory, lay_out_page(graph).size), device, pick)

    def start(self, device: Device, tokenizer: Tokenizer) -> tuple[Runner, Origin]:
        if self.options.quantization is None:
            notice("using q8 weights, the default; set quantization to q4 for more speed, or none for full accuracy")
        program = self.program(device.properties, device.free_memory(), by_name(device.tuning.tilings))
        sample = self._sample(device.properties.target, tokenizer)
        weights = load_weights(device, self.entries, sample, self.name, self.quantization)
        return Runner(program, device, weights.buffers), self._origin(weights.digest, device.properties)

    def _origin(self, weights: bytes, device: Properties) -> Origin:
        """All but a request that decides the bytes of its KV. The graph holds the config."""
        formats = [entry.matrix for entry in self.entries]
        kv = self._kv_type(device.target, self.options.kv_cache_dtype)
        model = hashlib.sha256(weights + f"{describe(self._logits)} {formats} {kv} {device.target!r} 1 rank".encode())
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
        sequences = min(options.max_num_seqs, options.max_num_batched_tokens)
        room = (free - self.packed_bytes - _RESERVE) // page
        if room < 1:
            remedy = "use a smaller model" if self.quantization == "q4" else "try quantization q4 or a smaller model"
            raise DeviceError(
                f"{self.name} needs {format_bytes(self.packed_bytes + _RESERVE + page)} of memory as "
                f"{self.quantization}, and {format_bytes(free)} is free; {remedy}"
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
            pages = max(asked, min(room // 2, sequences * context_pages))
        if pages < context_pages:
            context = pages * PAGE_TOKENS
            if options.max_model_len:
                raise InputError(
                    f"max_model_len is {options.max_model_len}, but the KV cache holds {context} tokens; "
                    "lower it, or raise kv_cache_tokens",
                    "max_model_len",
                )
            notice(f"max_model_len is {context}, which is what the KV cache holds; the model allows {self.context}")
        samples = min(max(sequences, SCORED_ROWS), options.max_num_batched_tokens)
        logprobs = min(options.max_logprobs, self.vocabulary)
        return Capacity(options.max_num_batched_tokens, sequences, samples, context, pages, self.vocabulary, logprobs)

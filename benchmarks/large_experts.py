"""Starts and times a model in the shape of Qwen3.5-35B-A3B beside llama.cpp, in memory and with a third of its size.

    python benchmarks/large_experts.py --llama-cpp BIN --source TREE --folder FOLDER

BIN holds llama-bench, and TREE is llama.cpp's source, for its test vocabulary. The first run writes a Q4_K file of
random weights to FOLDER, which needs 40 GB for that and for hotloop's packed copy. `--layers` makes a smaller model.
Memory is limited by a process that holds the rest, so the machine must run Linux and have no swap.
"""

import argparse
import json
import mmap
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
from peers import next_line, running

from hotloop.device.cpu.host import Host

WIDTH, VOCABULARY, EXPERTS, INNER = 2048, 248320, 256, 512
PROMPT, STEPS, ROUNDS = 512, 24, 2
F32, Q4_K, Q6_K = (gguf.GGMLQuantizationType[name] for name in ("F32", "Q4_K", "Q6_K"))
KEYS = {
    "context_length": 262144,
    "embedding_length": WIDTH,
    "attention.head_count": 16,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "rope.freq_base": 1e7,
    "expert_count": EXPERTS,
    "expert_used_count": 8,
    "expert_feed_forward_length": INNER,
    "expert_shared_feed_forward_length": INNER,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
    "full_attention_interval": 4,
}
_MLP = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
_EVERY_LAYER = {"attn_norm": (WIDTH,), "post_attention_norm": (WIDTH,), "ffn_gate_inp": (EXPERTS, WIDTH)}
_EVERY_LAYER |= {"ffn_gate_inp_shexp": (WIDTH,)} | {f"ffn_{name}_shexp": shape for name, shape in _MLP.items()}
_EVERY_LAYER |= {f"ffn_{name}_exps": (EXPERTS, *shape) for name, shape in _MLP.items()}
_ATTENTION = {"attn_q": (8192, WIDTH), "attn_k": (512, WIDTH), "attn_v": (512, WIDTH), "attn_output": (WIDTH, 4096)}
_ATTENTION |= {"attn_q_norm": (256,), "attn_k_norm": (256,)}
_DELTA = {"attn_qkv": (8192, WIDTH), "attn_gate": (4096, WIDTH), "ssm_alpha": (32, WIDTH), "ssm_beta": (32, WIDTH)}
_DELTA |= {"ssm_conv1d": (8192, 4), "ssm_norm": (128,), "ssm_out": (WIDTH, 4096)}


def shapes_of(layers: int) -> dict[str, tuple[int, ...]]:
    shapes = {"token_embd.weight": (VOCABULARY, WIDTH), "output.weight": (VOCABULARY, WIDTH)}
    for layer in range(layers):
        is_delta = (layer + 1) % 4
        own = _EVERY_LAYER | (_DELTA if is_delta else _ATTENTION)
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in own.items()}
        shapes |= {f"blk.{layer}.{name}": (32,) for name in ("ssm_a", "ssm_dt.bias") if is_delta}
    return shapes | {"output_norm.weight": (WIDTH,)}


def type_of(name: str, shape: tuple[int, ...]) -> gguf.GGMLQuantizationType:
    if len(shape) == 1 or "gate_inp" in name or "conv1d" in name:
        return F32
    return Q6_K if name == "output.weight" else Q4_K


def random_tensor(random: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Each layer adds little, so a token's own embedding picks its experts, and all are equally likely."""
    size = 1 if name == "token_embd.weight" else shape[-1] ** -0.5 * (0.1 if re.search("_out|_down", name) else 1)
    if (kind := type_of(name, shape)) == F32:
        values = random.standard_normal(shape, np.float32)
        return np.ones_like(values) if "norm" in name else -np.exp(values) if "ssm_a" in name else values * size
    stored = gguf.quant_shape_to_byte_shape(shape, kind)
    data = random.bit_generator.random_raw(np.prod(stored) // 8).view(np.uint8)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    if kind == Q4_K:  # Every scale and minimum is 63 units, which centres the weights.
        blocks[:, :16] = [*np.float16([size / 290, 7.5 * size / 290]).tobytes(), *[255] * 12]
    else:
        blocks[:, 192:] = [*[64] * 16, *np.float16(size / 1180).tobytes()]
    return data.reshape(stored)


def write_model(path: Path, vocabulary: Path, layers: int) -> None:
    writer, shapes = gguf.GGUFWriter(partial := path.with_suffix(".partial"), "qwen35moe"), shapes_of(layers)
    for name, value in (KEYS | {"block_count": layers}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"qwen35moe.{name}", value)
    for name, field in gguf.GGUFReader(vocabulary).fields.items():
        if name.startswith("tokenizer."):
            value = field.contents()
            if name.endswith((".tokens", ".token_type")):  # The test vocabulary has fewer tokens than the model.
                value += [f"[PAD{n}]" if name.endswith("s") else 5 for n in range(len(value), VOCABULARY)]
            writer.add_key_value(name, value, field.types[0], field.types[-1])
    for name, shape in shapes.items():
        stored = gguf.quant_shape_to_byte_shape(shape, kind := type_of(name, shape))
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), int(np.prod(stored)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.write_tensor_data(random_tensor(random, name, shape))
    writer.close()
    partial.replace(path)


@contextmanager
def memory_limit(size: int | None) -> Iterator[None]:
    """Holds all the free memory but for so many bytes."""
    held = Host().memory()[1] - size if size else 0
    with mmap.mmap(-1, max(held, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE):
        yield


def evict(folder: Path) -> None:
    """Drops the folder's files from the page cache, so that every start reads them from disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def process_field(process: subprocess.Popen[str], file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path(f"/proc/{process.pid}/{file}").read_text())[0])


def measure(*command: object) -> list[str]:
    """Runs an engine that prints a line for each of: one token, the prompts, the answers, and one more token."""
    start = time.perf_counter()
    with running(*command) as process:
        next_line(process, "{")
        cells = [f"{time.perf_counter() - start:.0f} s", f"{process_field(process, 'status', 'VmHWM') / 1e6:.1f} GB"]
        for tokens in PROMPT, STEPS:
            before, speeds = process_field(process, "io", "read_bytes"), []
            for _ in range(ROUNDS):
                speeds.append(json.loads(next_line(process, "{"))["avg_ts"])
            read = (process_field(process, "io", "read_bytes") - before) / ROUNDS / tokens
            cells += [" and ".join(f"{speed:.2f}" for speed in speeds), f"{read / 1e6:.0f} MB"]
    return cells


def run_hotloop(model: str) -> None:
    from hotloop import SamplingParams
    from hotloop.config import EngineOptions
    from hotloop.engine.engine import Engine
    from hotloop.profiling.benchmark import Work, speeds

    with closing(Engine(model, EngineOptions(speculative="none", kv_swap_gb=0))) as engine:
        for work in Work(1), *[Work(PROMPT)] * ROUNDS, *[Work(1, STEPS)] * ROUNDS, Work(1, STEPS):
            timed = speeds(engine, work, SamplingParams(temperature=100))  # llama-bench's tokens are random too.
            print(json.dumps({"avg_ts": timed.decode or timed.prefill}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in "--llama-cpp", "--source", "--folder":
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--layers", type=int, default=40)
    flags = parser.parse_args()
    model, cache = flags.folder / f"Qwen3.5-35B-A3B-random-{flags.layers}.gguf", flags.folder / "cache"
    if not model.exists():
        write_model(model, flags.source / "models/ggml-vocab-qwen35.gguf", flags.layers)
    shutil.rmtree(cache, ignore_errors=True)
    os.environ["HOTLOOP_CACHE_DIR"] = str(cache)

    # llama-bench runs all prompts before any answer.
    sizes = "-p", ",".join(map(str, [1, *[PROMPT] * ROUNDS])), "-n", ",".join([str(STEPS)] * (ROUNDS + 1))
    llama = flags.llama_cpp / "llama-bench", "-m", model, "-t", Host().default_threads(), *sizes
    llama += "-r", 1, "--no-warmup", "-o", "jsonl"
    ours, third = (sys.executable, __file__, "--run-hotloop", model), model.stat().st_size // 3
    runs = [
        ("hotloop, first start", third, ours),
        ("llama.cpp", third, (*llama, "--repack", 0)),  # Repacking needs memory for the whole model.
        ("hotloop", third, ours),
        ("llama.cpp", None, (*llama, "--load-mode", "none")),
        ("hotloop", None, ours),
    ]
    print("| Engine | Memory | First token | Peak memory | Prefill | Read per token | Decode | Read per token |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, limit, command in runs:
        evict(flags.folder)
        with memory_limit(limit):
            cells = [name, f"{Host().memory()[1] / 1e9:.1f} GB", *measure(*command)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    run_hotloop(sys.argv[2]) if sys.argv[1:2] == ["--run-hotloop"] else main()

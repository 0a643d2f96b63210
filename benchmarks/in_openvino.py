"""The part of the comparison that runs in OpenVINO GenAI's own environment. It prints its results."""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai
from divergence import mean_divergence


def _prompt(length: int) -> np.ndarray:
    return np.array([random.choices(range(100, 40000), k=length)])


def _tokens(count: int) -> genai.GenerationConfig:
    return genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)


class Paged:
    def __init__(self, folder: str, options: dict[str, object]) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 512
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", options)

    def seconds(self, sequences: int, prompt: int, steps: int) -> tuple[float, float]:
        """Prompts that finish early get spare tokens, so that all are decoding in every timed step."""
        pipeline, config = self._pipeline, _tokens(steps + 1 + (sequences - 1) * prompt // 256)
        handles = [pipeline.add_request(n, openvino.Tensor(_prompt(prompt)), config) for n in range(sequences)]
        start = time.perf_counter()
        while not all(handle.can_read() for handle in handles):
            pipeline.step()
        first = time.perf_counter()
        for _ in range(steps):
            pipeline.step()
        end = time.perf_counter()
        while pipeline.has_non_finished_requests():
            pipeline.step()
        return first - start, end - first


class Stateful:
    def __init__(self, folder: str, options: dict[str, object]) -> None:
        self._pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **options)

    def seconds(self, sequences: int, prompt: int, steps: int) -> tuple[float, float]:
        prompts = openvino.Tensor(np.vstack([_prompt(prompt) for _ in range(sequences)]))
        metrics = self._pipeline.generate(prompts, _tokens(steps + 1)).perf_metrics
        times = metrics.raw_metrics.m_new_token_times
        return metrics.get_ttft().mean / 1e3, (times[-1] - times[0]) / 1e3


def speeds(folder: str, threads: str, setting: str, *sizes: str) -> None:
    """Times the work once for each line of input."""
    sequences, prompt, steps = map(int, sizes)
    options: dict[str, object] = {"INFERENCE_NUM_THREADS": int(threads)}
    options |= {"KV_CACHE_PRECISION": "f16"} if "16-bit" in setting else {}
    pipeline = (Stateful if setting == "stateful" else Paged)(folder, options)
    pipeline.seconds(sequences, prompt, max(1, steps))  # it compiles for each shape when it first meets it
    for _ in sys.stdin:
        prefill, decode = pipeline.seconds(sequences, prompt, max(1, steps))
        print(json.dumps([sequences * prompt / prefill, sequences * max(1, steps) / decode]), flush=True)


def divergence(folder: str, threads: str, base: str) -> None:
    options = {"INFERENCE_NUM_THREADS": int(threads)}
    request = openvino.Core().compile_model(Path(folder, "openvino_model.xml"), "CPU", options).create_infer_request()

    def logits(tokens: np.ndarray, first: int) -> np.ndarray:
        request.reset_state()
        ids = tokens[None].astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        return request.infer(inputs | {"beam_idx": np.int32([0])})[0][0, first:]

    print(mean_divergence(logits, Path(base)))


def version() -> None:
    print(genai.__version__)


if __name__ == "__main__":
    action, *arguments = sys.argv[1:]
    {"speeds": speeds, "divergence": divergence, "version": version}[action](*arguments)

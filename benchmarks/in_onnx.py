"""The part of embeddings.py that runs in the peers' environment: ONNX Runtime, OpenVINO and the float32 reference.

It prints its settings, and then answers each line of its input with the seconds that one setting took for some texts.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
from onnxruntime.quantization import quantize_dynamic
from tokenizers import Tokenizer

MODEL, FOLDER, THREADS = sys.argv[1], Path(sys.argv[2]), len(os.sched_getaffinity(0))
Inputs = dict[str, np.ndarray]
Engine = Callable[[list[Inputs]], list[np.ndarray]]


def export() -> None:
    """Writes the model for ONNX Runtime as it is and with its layers fused, each in float32 and in int8."""
    import torch
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModel, AutoTokenizer

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained(MODEL, attn_implementation="eager", dtype=torch.float32)

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    names, encoder, plain = ["input_ids", "attention_mask"], Encoder().eval(), str(FOLDER / "plain-float32.onnx")
    example = torch.full((2, 8), 1000), torch.tensor([[1] * 8, [1] * 6 + [0] * 2])
    axes = {name: {0: "texts", 1: "tokens"} for name in names}
    torch.onnx.export(encoder, example, plain, input_names=names, dynamic_axes=axes, opset_version=17, dynamo=False)
    config = encoder.model.config
    fused = optimize_model(plain, "bert", config.num_attention_heads, config.hidden_size)
    fused.save_model_to_file(str(FOLDER / "fused-float32.onnx"))
    saturates = "vnni" not in Path("/proc/cpuinfo").read_text()  # ONNX Runtime then advises weights of 7 bits.
    for kind in "plain", "fused":
        files = FOLDER / f"{kind}-float32.onnx", FOLDER / f"{kind}-int8.onnx"
        quantize_dynamic(*files, per_channel=True, reduce_range=saturates, extra_options={"DefaultTensorType": 1})
    AutoTokenizer.from_pretrained(MODEL).backend_tokenizer.save(str(FOLDER / "tokenizer.json"))


def in_onnx_runtime(file: str) -> Engine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(FOLDER / f"{file}.onnx", options)
    return lambda batches: [session.run(None, batch)[0] for batch in batches]


def in_openvino(hint: str) -> Engine:
    options = {"PERFORMANCE_HINT": hint, "INFERENCE_NUM_THREADS": THREADS}
    model = openvino.compile_model(FOLDER / "plain-float32.onnx", "CPU", options)
    if hint == "LATENCY":
        return lambda batches: [model(batch)[0] for batch in batches]
    queue, results = openvino.AsyncInferQueue(model), {}
    queue.set_callback(lambda request, number: results.update({number: request.get_output_tensor().data.copy()}))

    def run(batches: list[Inputs]) -> list[np.ndarray]:
        for number, batch in enumerate(batches):
            queue.start_async(batch, number)
        queue.wait_all()
        return [results.pop(number) for number in range(len(batches))]

    return run


@cache
def engine(name: str, kind: str) -> Engine:
    return in_openvino(kind) if name == "OpenVINO" else in_onnx_runtime(f"{kind}-{name.split()[-1]}")


def embed(tokenizer: Tokenizer, run: Engine, texts: list[str], size: int) -> np.ndarray:
    """Sorts the texts by their tokens, so that little of a batch is padding, and takes the mean of each one's rows."""
    ids = [own.ids for own in tokenizer.encode_batch(texts)] if texts[1:] else [tokenizer.encode(texts[0]).ids]
    order, batches = sorted(range(len(ids)), key=lambda n: len(ids[n])), []
    for first in range(0, len(ids), size):
        rows = [ids[n] for n in order[first : first + size]]
        mask = np.arange(len(rows[-1])) < np.array([*map(len, rows)])[:, None]
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate(rows)
        batches.append({"input_ids": tokens, "attention_mask": mask.astype(np.int64)})
    masks = [batch["attention_mask"][:, None].astype(np.float32) for batch in batches]
    sums = np.concatenate([mask @ hidden for mask, hidden in zip(masks, run(batches), strict=True)])[:, 0]
    return (sums / np.linalg.norm(sums, axis=1, keepdims=True))[np.argsort(order)]


def reference(texts: list[str]) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL, device="cpu").float().encode(texts, batch_size=4, normalize_embeddings=True)


def main() -> None:
    if not (FOLDER / "tokenizer.json").exists():
        export()
    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    kinds = dict.fromkeys(["ONNX Runtime float32", "ONNX Runtime int8"], ("plain", "fused"))
    print("answer", json.dumps(kinds | {"OpenVINO": ("LATENCY", "THROUGHPUT")}), flush=True)
    for line in sys.stdin:
        name, kind, size, texts, repeats = json.loads(line)
        run, times = kind and engine(name, kind), []
        for _ in range(repeats):
            start = time.perf_counter()
            vectors = embed(tokenizer, run, texts, size) if run else reference(texts)
            times.append(time.perf_counter() - start)
        np.save(FOLDER / "vectors.npy", vectors)
        print("answer", np.median(times), flush=True)


if __name__ == "__main__":
    main()

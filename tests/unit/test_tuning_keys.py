"""Users' tuning tables store operations and tilings as text, so that text must stay as it was released."""

import json
from pathlib import Path

import pytest

from hotloop.abi.batch import Capacity
from hotloop.abi.dtypes import DType
from hotloop.core.json_config import JsonConfig
from hotloop.device.cuda.typical import describe_gpu
from hotloop.device.device import Properties
from hotloop.graph.lower import lower
from hotloop.graph.ops import parameters
from hotloop.graph.passes.fusion import fuse, quantize_kv
from hotloop.kernels.formats import Q4, Q8, Floats, Matrix
from hotloop.lang.target import AVX2, GPU_TARGETS
from hotloop.models.registry import build_model

# For each target, every key that the release gives this model, with the names of the tilings that it offers.
RELEASED = json.loads((Path(__file__).parents[1] / "released/tuning-keys-0.1.0.json").read_text())
CONFIG = {"model_type": "qwen3_moe", "vocab_size": 1024, "num_hidden_layers": 1, "hidden_size": 256}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
CONFIG |= {"moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2}


def matrix_of(parameter):
    format = Floats(DType.BF16) if parameter.keep_float else Q4 if parameter.experts else Q8
    return Matrix(parameter.out_features, parameter.in_features, format)


@pytest.mark.parametrize(
    ("device", "kv"),
    [(Properties("a processor", AVX2, 4, 4, 32768, 64, 0), "int16"), (describe_gpu(GPU_TARGETS["sm_90"]), "float16")],
    ids=["cpu", "gpu"],
)
def test_keys_and_tilings_are_worded_as_in_the_release(device, kv):
    graph = fuse(quantize_kv(build_model(JsonConfig(CONFIG, "config")).outputs["logits"], kv))
    matrices = {parameter: matrix_of(parameter) for parameter in parameters(graph) if parameter.in_features}
    offered = {}

    def pick(operation, tilings):
        offered[operation] = [str(tiling) for tiling in tilings]
        return tilings[0]

    lower(graph, matrices, Capacity(512, 16, 16, 1024, (64,), 1024), device, pick)
    assert {key: offered[key] for key in RELEASED[device.target.name]} == RELEASED[device.target.name]

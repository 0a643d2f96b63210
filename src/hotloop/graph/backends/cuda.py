"""Defines the back end for NVIDIA GPUs."""

from functools import cache

from hotloop.device.cuda.launches import workspace_budget
from hotloop.device.device import Device
from hotloop.graph.backend import AttentionLayer, AttentionSteps, Backend
from hotloop.graph.program import Region, Step
from hotloop.graph.routing import ExpertRouter
from hotloop.kernels.cuda.attention import PagedAttention, attention_tilings
from hotloop.kernels.cuda.fragments import rows_for
from hotloop.kernels.cuda.gated_delta import Delta
from hotloop.kernels.cuda.matmul import Matmul
from hotloop.kernels.cuda.moe import ChooseExperts, SortByExpert
from hotloop.kernels.cuda.pages import WriteKv
from hotloop.kernels.cuda.partials import MergeAttention
from hotloop.kernels.cuda.sampling import Sample
from hotloop.kernels.cuda.tiling import EXPERT_RANGES, FEW_ROWS, ROW_RANGES, SHARE_ROWS, matmul_tilings
from hotloop.lang.target import Target


def _attention(layer: AttentionLayer, target: Target) -> AttentionSteps:
    op, heads, tokens = layer.op, layer.op.heads, layer.tokens
    queries = {"queries": Region(2 * tokens.capacity * heads.num_heads * heads.padded_head_dim)}
    norms = dict(zip(("query_norm", "key_norm"), op.norms, strict=False))
    write, attention, reading = WriteKv(heads), PagedAttention(heads, layer.tiling), layer.reading | queries
    steps = AttentionSteps(
        [Step("write KV", write, layer.writing | layer.projected | queries | norms, tokens, write.tasks)],
        [Step("attention", attention, reading, layer.items, heads.num_kv_heads, operation=layer.operation)],
        [],
    )
    for slices, min_rows, max_rows in (8, 1, FEW_ROWS), (1, FEW_ROWS + 1, 2**31 - 1):
        if min_rows <= tokens.capacity:
            merge = MergeAttention(heads, op.sinks is not None, layer.outputs, slices)
            steps.merging.append(Step("merge", merge, layer.merging, tokens, merge.tasks, 1, min_rows, max_rows))
    return steps


def _peak_rate(device: Device, _: object) -> float:
    """Every product is one of 16-bit floats, whatever the format."""
    return device.peak_flops() / 2


BACKEND = Backend(
    name="cuda",
    uses_host_memory=False,
    offload="pinned",
    workspace_bytes=lambda device: workspace_budget(device.total_memory),
    default_kv_type=lambda target, quantised: "float16",
    peak_matmul_rate=_peak_rate,
    peak_attention_rate=_peak_rate,
    row_ranges=ROW_RANGES,
    matmul_input=lambda format, target: rows_for(format),
    matmul_tilings=cache(matmul_tilings),
    matmul=Matmul,
    attention_tilings=attention_tilings,
    attention=_attention,
    router=ExpertRouter(ChooseExperts, SortByExpert, EXPERT_RANGES, SHARE_ROWS),
    gated_delta=Delta,
    sampler=Sample,
)

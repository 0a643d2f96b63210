"""The CPU's part in lowering: its matmul and its attention."""

from collections.abc import Sequence
from functools import cache

from hotloop.abi.batch import PAGE_TOKENS
from hotloop.graph.lowering import Attending, AttentionSteps, Lowering
from hotloop.graph.ops import Attention, Tensor
from hotloop.graph.program import Step
from hotloop.graph.routing import ExpertRouter
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.cpu.attention import AttentionTiling, PagedAttention, attention_tilings
from hotloop.kernels.cpu.gated_delta import Delta
from hotloop.kernels.cpu.matmul import Matmul
from hotloop.kernels.cpu.pages import WriteKv
from hotloop.kernels.cpu.partials import MergeAttention
from hotloop.kernels.cpu.products import product_for
from hotloop.kernels.cpu.tiling import ROW_RANGES, SHARE_ROWS, Tiling, expert_tilings, matmul_tilings
from hotloop.kernels.formats import Matrix, WeightFormat
from hotloop.kernels.moe import ChooseExperts, SortByExpert
from hotloop.kernels.rows import RowFormat
from hotloop.kernels.rowwise import rows_per_task
from hotloop.kernels.sampling import Sample

_matmul_tilings, _expert_tilings = cache(matmul_tilings), cache(expert_tilings)


class CpuLowering(Lowering):
    row_ranges, matmul, sampler, delta = ROW_RANGES, Matmul, Sample, Delta
    router = ExpertRouter(ChooseExperts, SortByExpert, ROW_RANGES, SHARE_ROWS)

    def rows_for(self, format: WeightFormat) -> RowFormat:
        return product_for(format, self.device.target).rows

    def matmul_tilings(self, matrix: Matrix, matrices: int, rows: int, chosen: int) -> Sequence[Tiling]:
        return (
            _expert_tilings(matrix, chosen, rows, self.device) if chosen else _matmul_tilings(matrix, rows, self.device)
        )

    def attention_tilings(self, heads: AttentionSpec) -> Sequence[AttentionTiling]:
        return attention_tilings(heads, self.device.target)

    def attend(self, tensor: Tensor, op: Attention, given: Attending) -> AttentionSteps:
        heads, tokens = op.heads, self.header.token_count
        writing, reading = given.writing | given.projected, given.reading | given.projected
        for arguments, norm in zip((reading, writing), op.norms, strict=False):
            arguments["norm"] = norm
        merge = MergeAttention(heads, op.sinks is not None, tuple(self.regions[tensor]))
        attention = PagedAttention(heads, given.tiling)
        return AttentionSteps(
            [Step("write KV", WriteKv(heads), writing, tokens, heads.num_kv_heads, PAGE_TOKENS)] if heads.sides else [],
            [Step("attention", attention, reading, given.items, heads.num_kv_heads, operation=given.operation)],
            [Step("merge", merge, given.merging, tokens, block=rows_per_task(self.device.target))],
        )

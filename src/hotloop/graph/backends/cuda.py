"""A GPU's part in lowering: its matmul, attention, routing and sampler."""

from collections.abc import Sequence
from functools import cache

from hotloop.graph.lowering import Attending, AttentionSteps, Lowering
from hotloop.graph.ops import Attention, Tensor
from hotloop.graph.program import Region, Step
from hotloop.graph.routing import ExpertRouter
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.cuda.attention import AttentionTiling, PagedAttention, attention_tilings
from hotloop.kernels.cuda.fragments import rows_for
from hotloop.kernels.cuda.gated_delta import Delta
from hotloop.kernels.cuda.matmul import Matmul
from hotloop.kernels.cuda.moe import ChooseExperts, SortByExpert
from hotloop.kernels.cuda.pages import WriteKv
from hotloop.kernels.cuda.partials import MergeAttention
from hotloop.kernels.cuda.sampling import Sample
from hotloop.kernels.cuda.tiling import EXPERT_RANGES, FEW_ROWS, ROW_RANGES, SHARE_ROWS, Tiling, matmul_tilings
from hotloop.kernels.formats import Matrix, WeightFormat
from hotloop.kernels.rows import RowFormat

_matmul_tilings = cache(matmul_tilings)


class CudaLowering(Lowering):
    row_ranges, matmul, sampler, delta = ROW_RANGES, Matmul, Sample, Delta
    router = ExpertRouter(ChooseExperts, SortByExpert, EXPERT_RANGES, SHARE_ROWS)

    def rows_for(self, format: WeightFormat) -> RowFormat:
        return rows_for(format)

    def matmul_tilings(self, matrix: Matrix, matrices: int, rows: int, chosen: int) -> Sequence[Tiling]:
        return _matmul_tilings(matrix, matrices, rows, self.device, chosen)

    def attention_tilings(self, heads: AttentionSpec) -> Sequence[AttentionTiling]:
        return attention_tilings(heads, self.device)

    def attend(self, tensor: Tensor, op: Attention, given: Attending) -> AttentionSteps:
        heads, tokens, write = op.heads, self.header.token_count, WriteKv(op.heads)
        queries = {"queries": Region(2 * tokens.capacity * heads.num_heads * heads.padded_head_dim)}
        writing = (
            given.writing | given.projected | queries | dict(zip(("query_norm", "key_norm"), op.norms, strict=False))
        )
        attention = PagedAttention(heads, given.tiling)
        steps = AttentionSteps(
            [Step("write KV", write, writing, tokens, write.tasks)],
            [
                Step(
                    "attention",
                    attention,
                    given.reading | queries,
                    given.items,
                    heads.num_kv_heads,
                    operation=given.operation,
                )
            ],
            [],
        )
        for slices, least, most in (8, 1, FEW_ROWS), (1, FEW_ROWS + 1, 2**31 - 1):
            if least <= tokens.capacity:
                merge = MergeAttention(heads, op.sinks is not None, tuple(self.regions[tensor]), slices)
                steps.merging.append(Step("merge", merge, given.merging, tokens, merge.tasks, 1, least, most))
        return steps

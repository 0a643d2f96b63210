"""What lowering a rank's shard adds, on any device: barriers, and regions in the windows.

Whoever uses a region of a window, the region lives from the last barrier that it has waited for to the last that it
has signalled. Two regions share bytes only if a whole barrier lies between their lives. Then every rank is done with
the first before any starts on the second.
"""

from array import array
from dataclasses import replace
from typing import Any, NamedTuple

from hotloop.distributed import context_parallel, expert_parallel
from hotloop.distributed.all_reduce import Sum
from hotloop.distributed.barrier import Barrier
from hotloop.graph import ops
from hotloop.graph.backend import AttentionSteps
from hotloop.graph.lowering import Lowering, Scheduled
from hotloop.graph.ops import Tensor
from hotloop.graph.program import Count, Lives, Program, Region, Shared, Source, Step
from hotloop.graph.routing import Routing
from hotloop.kernels import rowwise
from hotloop.kernels.attention_metadata import Span, WorkItem
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.moe import Combine
from hotloop.kernels.rows import FLOAT_ROWS, ReturnedRows, RowFormat, SharedRows, plain, row_bytes
from hotloop.lang.tracer import Kernel


class _Hand(NamedTuple):
    """The rows that a rank is home to, and all those from which they were dealt."""

    own: Count
    all: Count


class RankLowering(Lowering):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._window: Lives = {}
        self._signalled = self._awaited = 0
        self._arriving: dict[tuple[Tensor, RowFormat], Region] = {}  # what others write for a `Gather` or a `Return`
        self._hands: dict[Count, _Hand] = {}  # by the count of all rows
        self._dealt: dict[Tensor, _Hand] = {}
        self._returns: dict[Routing, Region] = {}
        self._cursor = Region(4 * len(context_parallel.Cursor), lasting=True)

    def program(self) -> Program:
        return replace(super().program(), window=self._window)

    def _use(self, region: Region) -> Region:
        self._window[region] = self._window.get(region, (self._awaited,))[0], self._signalled
        return region

    def _barrier(self, signals: bool = True, waits: bool = True) -> None:
        arguments: dict[str, Source] = {"header": Shared.HEADER, "peers": Shared.PEERS}
        arguments |= {"first": 0, "stop": self.rank.count} if waits else {}
        label = "barrier" if signals and waits else "signal" if signals else "wait"
        self.steps.append(self.header.once(label, Barrier(signals, waits), arguments))
        self._signalled, self._awaited = self._signalled + signals, self._awaited + waits

    def _follow_rows(self, tensor: Tensor) -> None:
        super()._follow_rows(tensor)
        match tensor.op:
            case ops.Deal(shortest):
                self._dealt[tensor] = self._hand(self._count(tensor.inputs[0]), shortest)
            case ops.Pull(owned):
                routes = tensor.inputs[1]
                self.dispatched[tensor] = Routing(
                    self.routings[routes].op, len(owned), self._dealt[routes].all, self.backend.router
                )
            case ops.Gather():
                pass
            case _ if tensor.inputs and tensor.inputs[-1] in self._dealt:
                self._dealt[tensor] = self._dealt[tensor.inputs[-1]]

    def _hand(self, rows: Count, shortest: int) -> _Hand:
        if rows not in self._hands:
            kernel, words = (
                expert_parallel.DealRows(self.rank.number, self.rank.count, shortest),
                4 * len(expert_parallel.HomeRows),
            )
            own = Count(Region(words, lasting=True), expert_parallel.HomeRows.ROWS, kernel.most(rows.capacity))
            arguments: dict[str, Source] = {"row_counts": rows.region, "word": rows.word, "hand": own.region}
            self.steps.append(self.header.once("deal", kernel, arguments))
            self._hands[rows] = _Hand(own, rows)
        return self._hands[rows]

    def _count(self, tensor: Tensor) -> Count:
        return self._dealt[tensor].own if tensor in self._dealt else super()._count(tensor)

    def _formats_read(self, reader: Tensor, tensor: Tensor) -> list[RowFormat]:
        match reader.op:
            case ops.Gather(first, ranks):  # The kernel that computes a piece stores it on every rank.
                formats = map(plain, self._formats(reader))
                return [SharedRows(format, first, reader.dim, ranks, tensor in self._dealt) for format in formats]
            case ops.Pull() if tensor is reader.inputs[0]:
                return self._formats(reader)
            case ops.Return() if tensor in self.dispatched:
                return [ReturnedRows()]
        return super()._formats_read(reader, tensor)

    def _region(self, tensor: Tensor, format: RowFormat) -> Region:
        readers = self.readers[tensor]
        if isinstance(tensor.op, ops.Gather):
            return self._arriving[tensor, format]
        if isinstance(format, SharedRows | ReturnedRows):
            reader = next(reader for reader in readers if isinstance(reader.op, ops.Gather | ops.Return))
            if isinstance(format, SharedRows):
                rows = self._dealt[tensor].all.capacity if format.dealt else self._count(tensor).capacity
            else:
                rows = self._count(reader.inputs[-1]).capacity * self.dispatched[tensor].chosen
            region = Region(rows * row_bytes(format, reader.dim))
            return self._use(self._arriving.setdefault((reader, format.format), region))
        region = super()._region(tensor, format)
        fetchers = [r for r in readers if isinstance(r.op, ops.Sum | ops.Pull) and r.inputs[0] is tensor]
        return self._use(region) if any(format in self._formats_read(r, tensor) for r in fetchers) else region

    def _outputs(self, tensor: Tensor) -> dict[str, Source]:
        arguments = super()._outputs(tensor)
        for format in self.regions[tensor]:
            if isinstance(format, SharedRows):
                arguments |= {"peers": Shared.PEERS} | ({"hand": self._count(tensor).region} if format.dealt else {})
            elif isinstance(format, ReturnedRows):
                arguments["returns"] = self._returns[self.dispatched[tensor]]
        return arguments

    def _lower(self, tensor: Tensor) -> None:
        formats, width = tuple(self.regions[tensor]), tensor.dim
        match tensor.op:
            case ops.Gather():
                self._barrier()
            case ops.Sum(ranks):
                self._barrier()
                x = self._floats(tensor.inputs[0])
                self._rowwise(tensor, "sum", Sum(width, ranks, formats), x=x, sources=Shared.PEERS)
            case ops.Pull() as op:
                self._pull(tensor, op)
            case ops.Return():
                self._barrier()
                routing = self.routings[tensor.inputs[-1]]
                slots = array("i", range(routing.slot_count.capacity)).tobytes()
                given = {"slots": Region(len(slots), lasting=True, contents=slots), "weights": routing.weights}
                x = self._arriving[tensor, FLOAT_ROWS]
                self._rowwise(tensor, "combine", Combine(width, routing.chosen, formats), x=x, **given)
            case ops.AttentionShard() as op if self.rank.context_ranks > 1:
                self._attend_in_strips(tensor, op)
            case _ if not width or (isinstance(tensor.op, ops.Embed) and not tensor.op.weight.out_features):
                pass
            case ops.Deal():
                x, hand = self._floats(tensor.inputs[0]), self._count(tensor).region
                self._rowwise(tensor, "take", expert_parallel.TakeRows(width, formats), x=x, hand=hand)
            case ops.Route() if tensor in self._dealt:
                super()._lower(tensor)
                self._use(self.routings[tensor].choices)
            case _:
                super()._lower(tensor)
        # By the graph rather than by the calls, of which an empty share has none.
        for source in tensor.inputs:
            for region in self.regions[source].values():
                if region in self._window:
                    self._use(region)

    def _each_row(self, label: str, kernel: Kernel, rows: Count, arguments: dict[str, Source]) -> Step:
        return Step(label, kernel, arguments, rows, block=rowwise.rows_per_task(self.device.target))

    def _pull(self, tensor: Tensor, op: ops.Pull) -> None:
        """A rank computes its own rows between its signal and its wait."""
        (x, routes), routing = tensor.inputs, self.dispatched[tensor]
        self._barrier(signals=not op.remote, waits=op.remote)
        choices = self._use(self.routings[routes].choices)
        if not op.experts:
            return
        homes: dict[str, Source] = {
            "hand": self._count(routes).region,
            "peers": Shared.PEERS,
            "claimed": routing.choices,
        }
        claim, formats = expert_parallel.Claim(op.experts, routing.chosen, op.remote), tuple(self.regions[tensor])
        self._returns[routing] = returns = Region(8 * routing.slot_count.capacity)
        result = next(reader for reader in self.readers[routes] if isinstance(reader.op, ops.Return))
        pull = expert_parallel.PullRows(tensor.dim, result.dim, routing.chosen, formats)
        rows = {f"x{n}": self.regions[x][format] for n, format in enumerate(formats)} | self._outputs(tensor)
        self.steps += [
            self._each_row("claim", claim, routing.rows, homes | {"choices": choices}),
            routing.sort(self.header),
            self._each_row("pull", pull, routing.rows, homes | rows | {"slots": routing.slots, "returns": returns}),
        ]

    def _attend_in_strips(self, tensor: Tensor, op: ops.AttentionShard) -> None:
        heads, header, rank, slots = op.heads, self.header, self.rank, self.header.strip_slots
        partials = self._use(Region(4 * slots * op.most_queries * heads.partial_floats))
        strip: dict[str, Source] = {"strips": header.strips, "cursor": self._cursor}
        before: list[Step] = []
        between: list[Step] = []

        def plan(heads: AttentionSpec, item_tokens: int) -> Scheduled:
            items, count = Region(4 * len(WorkItem) * slots), Count(Region(4, lasting=True), 0, slots)
            spans, turn = Region(4 * len(Span) * self.capacity.tokens), self.capacity.tokens // rank.context_ranks + 1
            folded = Region(4 * turn * heads.num_heads * heads.partial_floats)
            kernel = context_parallel.ScheduleStrip(item_tokens, heads.window, rank.context_index, rank.context_ranks)
            given = {"sequences": header.sequences, "items": items, "count": count.region}
            before.append(header.once("schedule", kernel, strip | given))
            given = {"places": self._places(), "partials": partials, "folded": folded, "spans": spans}
            fold = context_parallel.FoldStrip(heads, rank)
            between.append(self._each_row("fold", fold, header.token_count, strip | given | {"peers": Shared.PEERS}))
            return Scheduled(items, count, partials, spans, folded)

        steps = self._attention_steps(tensor, op, plan) if heads.num_kv_heads else AttentionSteps([], [], [])
        self.steps += steps.writing
        start = len(self.steps)
        self.steps += before + steps.reading
        self._barrier()
        self._use(partials)
        self.steps += between
        self._barrier()  # or the next strip would overwrite what a peer is still folding
        self.steps[-1] = replace(self.steps[-1], loop=len(self.steps) - start)
        self.steps += steps.merging

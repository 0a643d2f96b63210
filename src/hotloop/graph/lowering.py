"""What lowering a graph is like for every device: the memory of each tensor, and the kernels that all share."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

from hotloop.abi.batch import Capacity
from hotloop.abi.parallel import ALONE, Rank
from hotloop.device.device import Properties
from hotloop.graph import ops
from hotloop.graph.backend import AttentionLayer, AttentionSteps, Backend
from hotloop.graph.ops import Parameter, Tensor, consumers, in_order
from hotloop.graph.page import lay_out_pages
from hotloop.graph.program import Count, Header, Program, Region, Source, Step
from hotloop.graph.routing import Routing
from hotloop.kernels import attention_metadata, moe, rope, rowwise
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.formats import Matrix
from hotloop.kernels.rows import FLOAT_ROWS, RowFormat, row_bytes
from hotloop.lang.tracer import Kernel

_T = TypeVar("_T")


class ConfigSelector(Protocol):
    def __call__(self, operation: str, tilings: Sequence[_T], /) -> _T:
        """The first is the cost rule's."""


def _label(parameters: tuple[Parameter, ...]) -> str:
    """The checkpoint's names without their layer: `q_proj+k_proj+v_proj`."""
    names = [name for parameter in parameters for name in parameter.name.split("+")]
    return "+".join(name.removesuffix(".weight").rpartition(".")[2] for name in names)


class Scheduled(NamedTuple):
    """Attention works through `items`, and writes `partials`. The merge reads `merged`, where `spans` point."""

    items: Region
    item_count: Count
    partials: Region
    spans: Region
    merged: Region


class Lowering:
    def __init__(
        self,
        backend: Backend,
        output: Tensor,
        matrices: Mapping[Parameter, Matrix],
        capacity: Capacity,
        device: Properties,
        pick: ConfigSelector,
        keeps_state: bool,
        rank: Rank = ALONE,
    ) -> None:
        self.matrices, self.capacity, self.device, self.pick = matrices, capacity, device, pick
        self.backend, self.header, self.rank = backend, Header(capacity), rank
        self.steps: list[Step] = []
        self.page = lay_out_pages(output, keeps_state)
        recurs = any(group.recurrent for group in self.page.groups)
        if self.page.groups and (len(self.page.groups) - recurs, recurs) != (
            len(capacity.pages),
            bool(capacity.states),
        ):
            raise ValueError(f"{capacity} does not have a pool for each of {self.page.groups}")
        self._located: dict[int, Region] = {}
        self.regions: dict[Tensor, dict[RowFormat, Region]] = {}
        self.schedules: dict[Kernel, tuple[Region, Region, Count]] = {}
        self.routings: dict[Tensor, Routing] = {}  # of each `Route`
        self.dispatched: dict[Tensor, Routing] = {}  # of each tensor whose rows are slots
        self.readers = consumers(in_order(output))

    def program(self) -> Program:
        for tensor in self.readers:
            self._follow_rows(tensor)
            self.regions[tensor] = {
                format: self._region(tensor, format) for format in dict.fromkeys(self._formats(tensor))
            }
            self._lower(tensor)
        logits = self._floats(tensor)
        if tensor.rows == "samples" and self.rank.number == 0:
            self._sample(logits)
        return Program(self.capacity, self.header, self.page.groups, self.page.sizes, logits, self.steps, self.rank)

    def _follow_rows(self, tensor: Tensor) -> None:
        if isinstance(tensor.op, ops.Dispatch):
            self.dispatched[tensor] = self.routings[tensor.inputs[1]]
        elif isinstance(tensor.op, ops.FusedLinear | ops.Gather | ops.Slice) and tensor.inputs[0] in self.dispatched:
            self.dispatched[tensor] = self.dispatched[tensor.inputs[0]]

    def _region(self, tensor: Tensor, format: RowFormat) -> Region:
        return Region(self._count(tensor).capacity * row_bytes(format, tensor.dim))

    def _formats(self, tensor: Tensor) -> list[RowFormat]:
        readers = self.readers[tensor]
        return [format for reader in readers for format in self._formats_read(reader, tensor)] or [FLOAT_ROWS]

    def _formats_read(self, reader: Tensor, tensor: Tensor) -> list[RowFormat]:
        """A matmul's input is quantised by the kernel that produces it."""
        if isinstance(reader.op, ops.Dispatch):
            return self._formats(reader)
        formats: list[RowFormat] = [FLOAT_ROWS] * len(reader.inputs)
        if isinstance(reader.op, ops.FusedLinear) and reader.op.weights:
            formats[0] = self._multiplied_format(reader.op)
        return [format for format, source in zip(formats, reader.inputs, strict=True) if source is tensor]

    def _multiplied_format(self, op: ops.FusedLinear) -> RowFormat:
        return self.backend.matmul_input(self.matrices[op.weights[0]].format, self.device.target)

    def _count(self, tensor: Tensor) -> Count:
        if tensor in self.dispatched:
            return self.dispatched[tensor].slot_count
        return self.header.token_count if tensor.rows == "tokens" else self.header.sample_count

    def _floats(self, tensor: Tensor) -> Region:
        return self.regions[tensor][FLOAT_ROWS]

    def _outputs(self, tensor: Tensor) -> dict[str, Source]:
        return {f"out{n}": region for n, region in enumerate(self.regions[tensor].values())}

    def _rowwise(self, tensor: Tensor, label: str, kernel: Kernel, **arguments: Source) -> None:
        arguments |= self._outputs(tensor)
        rows = self._count(tensor.inputs[0] if isinstance(tensor.op, ops.Dispatch) else tensor)
        self.steps.append(Step(label, kernel, arguments, rows, block=rowwise.rows_per_task(self.device.target)))

    def _lower(self, tensor: Tensor) -> None:
        formats, width, header = tuple(self.regions[tensor]), tensor.dim, self.header
        match tensor.op:
            case ops.Embed(weight, by):
                first = weight.runs[0].start if isinstance(weight, ops.ParameterShard) else None
                if by == "position":  # which is the first word of a place
                    kernel = rowwise.Embed(self.matrices[weight], formats, len(attention_metadata.SlotMapping), first)
                    self._rowwise(tensor, "embed position", kernel, weight=weight, indices=self._places())
                else:
                    kernel = rowwise.Embed(self.matrices[weight], formats, first=first)
                    self._rowwise(tensor, "embed", kernel, weight=weight, indices=header.tokens)
            case ops.RmsNorm(weight, epsilon):
                x = self._floats(tensor.inputs[0])
                self._rowwise(tensor, "norm", rowwise.RmsNorm(width, epsilon, formats), x=x, weight=weight)
            case ops.LayerNorm(weight, bias, epsilon):
                x = self._floats(tensor.inputs[0])
                self._rowwise(tensor, "norm", rowwise.LayerNorm(width, epsilon, formats), x=x, weight=weight, bias=bias)
            case ops.Join():
                sources = [source for source in tensor.inputs if source.dim]
                join = rowwise.Join(tuple(source.dim for source in sources), formats)
                self._rowwise(tensor, "join", join, **{f"x{n}": self._floats(x) for n, x in enumerate(sources)})
            case ops.Slice(runs):
                widths, firsts = zip(*((len(run), run.start) for run in runs if run), strict=True)
                cut = rowwise.Slice(widths, formats, firsts, tensor.inputs[0].dim)
                self._rowwise(tensor, "slice", cut, x=self._floats(tensor.inputs[0]))
            case ops.Broadcast():
                self._rowwise(tensor, "broadcast", rowwise.Broadcast(width, formats), x=self._floats(tensor.inputs[0]))
            case ops.GatedDeltaRule() as op:
                self._recur(tensor, op, formats)
            case ops.Select():
                x = self._floats(tensor.inputs[0])
                self._rowwise(tensor, "select", rowwise.Select(width, formats), x=x, samples=header.samples)
            case ops.Rope(frequencies, factor, long):
                contents = array("f", frequencies + (long[1] if long else ())).tobytes()
                table, flags = Region(len(contents), lasting=True, contents=contents), {"is_long": header.long_rope}
                angles = rope.Rotation(len(frequencies), factor, switches=long is not None)
                self._rowwise(
                    tensor, "rotation", angles, places=self._places(), frequencies=table, **flags if long else {}
                )
            case ops.FusedLinear() as op:
                self._compute(tensor, op, formats)
            case ops.Attention() as op:
                self._attend(tensor, op)
            case ops.Route() as op:
                self.routings[tensor] = routing = Routing(op, width, self._count(tensor), self.backend.router)
                self.steps.append(routing.choose(self._floats(tensor.inputs[0]), self.device.target))
                if any(isinstance(reader.op, ops.Dispatch) for reader in self.readers[tensor]):
                    self.steps.append(routing.sort(header, stable=self.rank.count > 1))
            case ops.Dispatch() | ops.Combine():
                self._move_rows(tensor, formats)

    def _move_rows(self, tensor: Tensor, formats: tuple[RowFormat, ...]) -> None:
        rows, routing = self.regions[tensor.inputs[0]], self.routings[tensor.inputs[1]]
        shape = tensor.dim, routing.chosen, formats
        if isinstance(tensor.op, ops.Dispatch):
            copied = {f"x{n}": rows[format] for n, format in enumerate(formats)}
            self._rowwise(tensor, "dispatch", moe.Dispatch(*shape), slots=routing.slots, **copied)
        else:
            summed = {"x": rows[FLOAT_ROWS], "slots": routing.slots, "weights": routing.weights}
            self._rowwise(tensor, "combine", moe.Combine(*shape), **summed)

    def _compute(self, tensor: Tensor, op: ops.FusedLinear, formats: tuple[RowFormat, ...]) -> None:
        operands = tensor.inputs[1:] if op.weights else tensor.inputs
        arguments: dict[str, Source] = {f"operand{n}": self._floats(operand) for n, operand in enumerate(operands)}
        arguments |= {f"vector{n}": vector for n, vector in enumerate(op.vectors)}
        if not op.weights:
            self._rowwise(tensor, "elementwise", rowwise.Elementwise(op.expression, tensor.dim, formats), **arguments)
            return
        matrix, count = self.matrices[op.weights[0]], self._count(tensor)
        if self.matrices[op.weights[-1]] != matrix:
            raise ValueError(f"fused matrices differ in format: {_label(op.weights)}")
        arguments |= {f"weight{n}": weight for n, weight in enumerate(op.weights)}
        arguments |= {"x": self.regions[tensor.inputs[0]][self._multiplied_format(op)], **self._outputs(tensor)}
        shape = f"matmul of {len(op.weights)} x {matrix.out_features} x {matrix.in_features} in {matrix.format}"
        if routing := self.dispatched.get(tensor):
            for rows, shares, count, mixture in routing.shares():
                operation = f"{routing.chosen} experts' {shape}, {rows.name}"
                tiling = self.pick(
                    operation,
                    self.backend.matmul_tilings(matrix, len(op.weights), rows.typical, self.device, routing.chosen),
                )
                kernel = self.backend.matmul(matrix, tiling, op.expression, formats, routing.experts)
                step = Step(_label(op.weights), kernel, arguments | {"shares": shares}, count, tiling.tasks(matrix))
                self.steps.append(replace(step, operation=operation, mixture=mixture))
            return
        # All of these calls are in the plan, and the step's count of rows decides which one runs.
        for rows in self.backend.row_ranges:
            if rows.least <= count.capacity:
                operation = f"{shape}, {rows.name}"
                tiling = self.pick(
                    operation, self.backend.matmul_tilings(matrix, len(op.weights), rows.typical, self.device, 0)
                )
                kernel = self.backend.matmul(matrix, tiling, op.expression, formats)
                sizes = tiling.tasks(matrix), tiling.rows, rows.least, rows.most
                self.steps.append(Step(_label(op.weights), kernel, arguments, count, *sizes, operation=operation))

    def _once_per_step(self, label: str, kernel: Kernel, **arguments: Source) -> None:
        self.steps.append(self.header.once(label, kernel, {"sequences": self.header.sequences, **arguments}))

    def _places(self, group: int = 0) -> Region:
        if group not in self._located:
            self._located[group] = places = Region(4 * len(attention_metadata.SlotMapping) * self.capacity.tokens)
            locate = attention_metadata.Locate(self.rank.context_index, self.rank.context_ranks)
            self._once_per_step("locate", locate, pages=self.header.tables[group], places=places)
        return self._located[group]

    def _attend(self, tensor: Tensor, op: ops.Attention) -> None:
        self.steps.extend(chain(*self._attention_steps(tensor, op, self._schedule)))

    def _schedule(self, heads: AttentionSpec, item_tokens: int) -> Scheduled:
        spare, tokens = attention_metadata.spare_slots(self.capacity.context), self.capacity.tokens
        slots, scheduler = tokens + spare, attention_metadata.ScheduleAttention(item_tokens, heads.window)
        if scheduler not in self.schedules:
            items, spans = (
                Region(4 * len(attention_metadata.WorkItem) * slots),
                Region(4 * len(attention_metadata.Span) * tokens),
            )
            self.schedules[scheduler] = items, spans, Count(made := Region(4, lasting=True), 0, slots)
            self._once_per_step("schedule", scheduler, items=items, spans=spans, count=made, spare=spare)
        items, spans, count = self.schedules[scheduler]
        results = Region(4 * slots * heads.num_heads * heads.partial_floats)
        return Scheduled(items, count, results, spans, results)

    def _attention_steps(
        self, tensor: Tensor, op: ops.Attention, plan: Callable[[AttentionSpec, int], Scheduled]
    ) -> AttentionSteps:
        heads = op.heads
        operation = (
            f"attention of {heads.num_heads} on {heads.num_kv_heads} heads of {heads.head_dim} in {heads.storage}"
        )
        tiling = self.pick(operation, self.backend.attention_tilings(heads, self.device))
        items, item_count, partials, spans, merged = plan(heads, tiling.item_tokens)
        data, scales = self.page.states[tensor]
        cache: dict[str, Source] = {"page_bytes": self.page.sizes[data.group], "cache": data, "scales": scales}
        projected: dict[str, Source] = dict(zip(("qkv", "rotation"), map(self._floats, tensor.inputs), strict=False))
        writing = cache | {"places": self._places(data.group)} if heads.sides else {}
        reading = cache | {"items": items, "pages": self.header.tables[data.group], "partials": partials}
        merging = (
            self._outputs(tensor) | {"spans": spans, "partials": merged} | ({"sinks": op.sinks} if op.sinks else {})
        )
        outputs, tokens = tuple(self.regions[tensor]), self.header.token_count
        layer = AttentionLayer(op, outputs, tiling, operation, tokens, item_count, projected, writing, reading, merging)
        return self.backend.attention(layer, self.device.target)

    def _recur(self, tensor: Tensor, op: ops.GatedDeltaRule, formats: tuple[RowFormat, ...]) -> None:
        header, (state, _), (x, gates) = self.header, self.page.states[tensor], map(self._floats, tensor.inputs)
        arguments = self._outputs(tensor) | {f"tap{n}": tap for n, tap in enumerate(op.taps)}
        arguments |= {"x": x, "gates": gates, "log_rates": op.log_rates, "biases": op.biases, "norm": op.norm}
        arguments |= {"sequences": header.sequences, "resumes": header.resumes, "saves": header.saves}
        arguments |= {"cache": state, "page_bytes": self.page.sizes[state.group]}
        self.steps.append(
            Step("delta", self.backend.gated_delta(op.heads, formats), arguments, header.sequence_count, op.heads.keys)
        )

    def _sample(self, logits: Region) -> None:
        header = self.header
        arguments = {"logits": logits, "samples": header.samples, "adjustments": header.adjustments}
        arguments |= {"masks": header.masks, "results": header.results}
        kernel = self.backend.sampler(self.capacity.vocabulary, self.capacity.logprobs)
        self.steps.append(Step("sample", kernel, arguments, header.sample_count, reads_masks=True))

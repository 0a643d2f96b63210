"""The pass that cuts one rank's share out of a graph.

Ranks divide outputs, never a sum, so no bit depends on how many they are. Each takes some columns of every matmul and
some heads of every attention, and their results are gathered where whole rows are needed. Norms are repeated on all.

Every rank's graph has the same nodes in the same order, though some have no width. So all meet at the same barriers.
"""

from dataclasses import replace
from itertools import accumulate
from typing import TypeAlias

from hotloop.abi.parallel import Rank, partition
from hotloop.core.sizes import round_up
from hotloop.graph import ops
from hotloop.graph.ops import Parameter, ParameterShard, Tensor, consumers, in_order
from hotloop.kernels.formats import GROUP
from hotloop.kernels.gated_delta import DeltaHeads

Cut: TypeAlias = tuple[range, ...]  # runs of columns
# An owner reads an expert once for its own rows and once for the others'. With fewer than this in each pass, that
# costs more than a second home saves.
ROWS_PER_EXPERT = 32


def shard(output: Tensor, rank: Rank) -> Tensor:
    """After fusion. Only rank 0 gets the output."""
    return _Sharding(output, rank).output if rank.count > 1 else output


def _piece(whole: Parameter, cut: Cut) -> ParameterShard:
    return ParameterShard(**vars(whole), whole=whole, runs=cut, matrices=range(max(1, whole.experts)))


def _owned(whole: Parameter, experts: range) -> ParameterShard:
    return replace(_piece(whole, (range(whole.out_features),)), experts=len(experts), matrices=experts)


def _width(cut: Cut) -> int:
    return sum(map(len, cut))


def _scaled(run: range, factor: int, offset: int = 0) -> range:
    return range(offset + run.start * factor, offset + run.stop * factor)


class _Sharding:
    def __init__(self, output: Tensor, rank: Rank) -> None:
        self._rank, self._readers = rank, consumers(in_order(output))
        self._cuts: dict[Tensor, Cut] = {}  # of those that are not cut evenly
        self._routing: set[Tensor] = set()  # those that serve only to route and dispatch rows
        for tensor in reversed(self._readers):
            self._look_ahead(tensor)

        # Each maps the whole graph's tensors to the rank's.
        self._wholes: dict[Tensor, Tensor] = {}
        self._pieces: dict[tuple[Tensor, Cut], Tensor] = {}
        self._dealt: dict[Tensor, Tensor] = {}
        self._pulled: dict[Tensor, tuple[Tensor, ...]] = {}  # of its own rows, and of the others'
        for tensor in self._readers:
            if not (rank.expert_parallel and self._spread_experts(tensor)):
                self._rewrite(tensor)
        self.output = self._whole(output, ranks=1)

    def _look_ahead(self, tensor: Tensor) -> None:
        op, readers = tensor.op, self._readers[tensor]
        if isinstance(op, ops.Attention):
            heads, kv = op.heads, partition(op.heads.num_kv_heads, self._rank.tensor_index, self._rank.tensor_ranks)
            sides = (
                _scaled(kv, heads.head_dim, (heads.num_heads + n * heads.num_kv_heads) * heads.head_dim)
                for n in range(heads.sides)
            )
            self._cuts[tensor.inputs[0]] = _scaled(kv, heads.group * heads.head_dim), *sides
        elif isinstance(op, ops.GatedDeltaRule):
            self._cuts |= zip(tensor.inputs, self._delta_cuts(op.heads), strict=True)
        elif cut := self._cuts.get(tensor):
            if isinstance(op, ops.Join):
                for x, end in zip(tensor.inputs, accumulate(x.dim for x in tensor.inputs), strict=True):
                    start = end - x.dim
                    self._cuts[x] = tuple(range(max(r.start, start) - start, min(r.stop, end) - start) for r in cut)
            elif isinstance(op, ops.FusedLinear):
                self._cuts |= dict.fromkeys(tensor.inputs[bool(op.weights) :], cut)
        is_small = not isinstance(op, ops.FusedLinear) or all(weight.keep_float for weight in op.weights)
        may_route = is_small and isinstance(op, ops.FusedLinear | ops.RmsNorm | ops.LayerNorm) and readers
        if isinstance(op, ops.Route) or (
            may_route and all(reader in self._routing or isinstance(reader.op, ops.Dispatch) for reader in readers)
        ):
            self._routing.add(tensor)

    def _delta_cuts(self, heads: DeltaHeads) -> tuple[Cut, Cut]:
        """A state has no parts to deal out, so its heads go to all ranks."""
        own, keys = partition(heads.keys, self._rank.number, self._rank.count), heads.keys * heads.key_size
        values = [_scaled(own, heads.group * heads.value_size, first) for first in (2 * keys, heads.convolved)]
        gates = _scaled(own, heads.group), _scaled(own, heads.group, heads.values)
        return (_scaled(own, heads.key_size), _scaled(own, heads.key_size, keys), *values), gates

    def _cut(self, tensor: Tensor) -> Cut:
        return self._cuts.get(tensor) or (partition(tensor.dim, self._rank.number, self._rank.count, GROUP),)

    def _whole(self, tensor: Tensor, ranks: int = 0) -> Tensor:
        if tensor not in self._wholes:
            (run,) = cut = self._cut(tensor)
            gather = ops.Gather(run.start, ranks or self._rank.count)
            self._wholes[tensor] = self._pieces[tensor, cut].then(gather, width=tensor.dim)
        return self._wholes[tensor]

    def _columns(self, tensor: Tensor, cut: Cut) -> Tensor:
        if (tensor, cut) not in self._pieces:
            self._pieces[tensor, cut] = Tensor(ops.Slice(cut), (self._whole(tensor),), _width(cut), tensor.rows)
        return self._pieces[tensor, cut]

    def _rewrite(self, tensor: Tensor) -> None:
        op, inputs, cut = tensor.op, tensor.inputs, self._cut(tensor)
        is_split = tensor in self._cuts or not all(source in self._wholes for source in inputs)
        match op:
            case ops.Embed():
                self._embed(tensor, op)
                return
            case ops.Attention():
                self._attend(tensor, op)
                return
            case ops.GatedDeltaRule():
                self._recur(tensor, op)
                return
            case ops.FusedLinear(_, weights, vectors) if (weights or is_split) and tensor not in self._routing:
                weights, vectors = (tuple(_piece(whole, cut) for whole in own) for own in (weights, vectors))
                op = replace(op, weights=weights, vectors=vectors)
                inputs = tuple(
                    self._whole(x) if weights and n == 0 else self._columns(x, cut) for n, x in enumerate(inputs)
                )
            case ops.Join() if tensor in self._cuts:
                inputs = tuple(self._columns(x, self._cuts[x]) for x in inputs)
            case ops.Combine():
                inputs = self._columns(inputs[0], cut), self._whole(inputs[1])
            case _:
                self._wholes[tensor] = replace(tensor, inputs=tuple(map(self._whole, inputs)))
                return
        self._pieces[tensor, cut] = Tensor(op, inputs, _width(cut), tensor.rows)

    def _embed(self, tensor: Tensor, op: ops.Embed) -> None:
        """The rows are those that the rank holds for the logits, so a tied matrix stays one."""
        runs = [
            partition(op.weight.out_features, number, self._rank.count, GROUP) for number in range(self._rank.count)
        ]
        own = replace(tensor, op=replace(op, weight=_piece(op.weight, (runs[self._rank.number],))))
        self._wholes[tensor] = own.then(ops.Sum(tuple(number for number, run in enumerate(runs) if run)))

    def _attend(self, tensor: Tensor, op: ops.Attention) -> None:
        rank, heads, (qkv, *angles) = self._rank, op.heads, tensor.inputs
        queries = [
            _scaled(partition(heads.num_kv_heads, n, rank.tensor_ranks), heads.group) for n in range(rank.tensor_ranks)
        ]
        runs = [_scaled(run, heads.head_dim) for run in queries]
        share = queries[rank.tensor_index]
        fewer = replace(heads, num_heads=len(share), num_kv_heads=len(share) // heads.group)
        own = ops.AttentionShard(
            fewer, op.sinks and _piece(op.sinks, (share,)), op.norms, op.shares, most_queries=len(queries[0])
        )
        inputs = self._columns(qkv, self._cuts[qkv]), *map(self._whole, angles)
        piece = Tensor(own, inputs, len(runs[rank.tensor_index]))
        if all(run.start % GROUP == 0 for run in runs if run):
            self._wholes[tensor] = piece.then(ops.Gather(runs[rank.tensor_index].start, rank.count), width=tensor.dim)
        else:  # A group is quantised as one, so its columns must meet first.
            room = round_up(len(runs[0]), GROUP)
            spaced = piece.then(ops.Gather(rank.tensor_index * room, rank.count), width=len(runs) * room)
            closed = ops.Slice(tuple(range(n * room, n * room + len(run)) for n, run in enumerate(runs)))
            self._wholes[tensor] = spaced.then(closed, width=tensor.dim)

    def _recur(self, tensor: Tensor, op: ops.GatedDeltaRule) -> None:
        channels, (values, _) = self._delta_cuts(op.heads)
        heads, taps = (
            replace(op.heads, keys=len(values) // op.heads.group),
            tuple(_piece(t, channels[:3]) for t in op.taps),
        )
        own = ops.GatedDeltaRule(heads, taps, _piece(op.log_rates, (values,)), _piece(op.biases, (values,)), op.norm)
        piece = Tensor(
            own, tuple(self._columns(x, self._cuts[x]) for x in tensor.inputs), len(values) * heads.value_room
        )
        self._wholes[tensor] = piece.then(
            ops.Gather(values.start * heads.value_room, self._rank.count), width=tensor.dim
        )

    def _spread_experts(self, tensor: Tensor) -> bool:
        """Returns whether the tensor is part of a mixture, and so is dealt with."""
        op, inputs = tensor.op, tensor.inputs
        if tensor in self._routing:
            self._dealt[tensor] = replace(tensor, inputs=tuple(map(self._own_rows, inputs)))
        elif isinstance(op, ops.Dispatch):
            experts, rows = (
                partition(inputs[1].dim, self._rank.number, self._rank.count),
                tuple(map(self._own_rows, inputs)),
            )
            width = tensor.dim * bool(experts)
            self._pulled[tensor] = tuple(
                Tensor(ops.Pull(experts, far), rows, width, tensor.rows) for far in (False, True)
            )
        elif isinstance(op, ops.Combine):
            summed = replace(tensor, op=ops.Return(), inputs=(*self._pulled[inputs[0]], self._dealt[inputs[1]]))
            self._wholes[tensor] = summed.then(ops.Gather(0, self._rank.count))
        elif isinstance(op, ops.FusedLinear) and inputs[0] in self._pulled:
            self._pulled[tensor] = self._for_owned_experts(tensor, op)
        else:
            return False
        return True

    def _for_owned_experts(self, tensor: Tensor, op: ops.FusedLinear) -> tuple[Tensor, ...]:
        def owned(whole: Parameter) -> ParameterShard:
            return _owned(whole, partition(whole.experts, self._rank.number, self._rank.count))

        op = replace(op, weights=tuple(map(owned, op.weights)), vectors=tuple(map(owned, op.vectors)))
        passes = zip(*(self._pulled[source] for source in tensor.inputs), strict=True)
        return tuple(Tensor(op, inputs, tensor.dim * bool(inputs[0].dim), tensor.rows) for inputs in passes)

    def _own_rows(self, tensor: Tensor) -> Tensor:
        if tensor not in self._dealt:
            routes = next(other for other in self._readers if isinstance(other.op, ops.Route))
            assert isinstance(routes.op, ops.Route)
            shortest = max(1, ROWS_PER_EXPERT * routes.dim // routes.op.top_k)
            self._dealt[tensor] = self._whole(tensor).then(ops.Deal(shortest))
        return self._dealt[tensor]

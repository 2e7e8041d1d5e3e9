"""Materialization: which values the GPU's kernels write to memory, and which they compute again."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from ortclip.backends.gpu.schedule.attention_masks import add_hints
from ortclip.backends.gpu.schedule.elements import immediate
from ortclip.backends.gpu.schedule.inlining import REDUCTIONS, data_inputs, scatters_many
from ortclip.backends.gpu.schedule.intrinsics import IMPLICIT_GEMM, OVER_TAPS, PARTIAL_SUMS, WINDOWS
from ortclip.backends.gpu.schedule.trace import GpuTrace
from ortclip.fusion.canonical.trace import atoms_of, operand, operator_of, typical, unwidened, volume
from ortclip.fusion.patterns.attention import Scores, find_scores
from ortclip.fusion.patterns.elementwise import Chain, Chains
from ortclip.fusion.patterns.matmul import links_after
from ortclip.fusion.regions import is_update, place_of
from ortclip.graph import traits
from ortclip.graph.constant_propagation import MOST_ELEMENTS
from ortclip.graph.tensor import DOUBLE, Call, Tensor
from ortclip.iterables import reachable

_FREE = frozenset({"Reshape", "Identity", "Transpose", "Expand", "Slice", WINDOWS})
_LOOPS = frozenset({*REDUCTIONS, OVER_TAPS, IMPLICIT_GEMM})
# What may be done again for each element that a value is broadcast to.
_MOST_REPEATED_WORK = 12


class Storage(Chains):
    def __init__(self, trace: GpuTrace, arithmetic: Collection[str]) -> None:
        super().__init__()
        self.trace = trace
        calls = needed_for(trace, trace.outputs)
        # For each call that a kernel can do, the inputs whose elements it reads.
        self.fusible = _fusible(trace, calls, arithmetic)
        self.scores = find_scores(trace, calls, self.fusible)
        self.maskings = add_hints(trace, self.scores)
        self._hints = [x for masking in self.maskings.values() for x in masking.hints()]
        self.calls = needed_for(trace, [*trace.outputs, *self._hints])
        self._for_hints = set(self.calls).difference(calls)
        self.fusible |= _fusible(trace, self._for_hints, arithmetic)
        passes = [call for call in self.calls if not is_update(place_of(call.node))]
        awaited = [y for call in passes for y in call.outputs if not _ends_a_sum(y)]
        # What neither pass waits for.
        self.update = set(self.calls).difference(needed_for(trace, awaited))
        matmuls = (y for scores in self.scores for y in (*scores.tiles, *scores.results) if operator_of(y) == "MatMul")
        self.fusible |= {y.producer: [operand(y), operand(y, 1)] for y in matmuls if y.producer is not None}
        self._readers: dict[Tensor, list[Call]] = defaultdict(list)
        self.on_host: set[Tensor] = set()
        for call in self.calls:
            for x in dict.fromkeys(self.fusible.get(call, call.operands)):
                self._readers[x].append(call)  # type: ignore[index]
            if self._is_arithmetic_on_sizes(call):
                self.on_host.update(call.outputs)
                if call.operator in REDUCTIONS or scatters_many(call.outputs[0]):
                    self.fusible.pop(call, None)
        # For each value that an attention kernel writes: the scores, and the sum or matmul that it comes from.
        self.written_by: dict[Tensor, tuple[Scores, Tensor]] = {
            self._in_final_order(y): (scores, y) for scores in self.scores for y in scores.results
        }
        tiles = {x for scores in self.scores for x in scores.tiles}
        self._fixed = tiles | {y for root, (_, result) in self.written_by.items() for y in _between(root, result)}
        self._wanted = {*trace.outputs, *trace.kept, *self._hints, *self._wanted_whole(tiles)}
        self.decide(self.calls, self.fusible)

    def behind_reshapes(self, x: Tensor) -> Tensor:
        """The runtime gives a reshaped tensor the same memory."""
        return operand(x) if operator_of(x) == "Reshape" and x in self.inlined else x

    def hints_for(self, root: Tensor) -> list[Tensor]:
        """What an attention kernel reads beyond its formula."""
        scores, result = self.written_by.get(root, (None, root))
        if scores is None or scores not in self.maskings:
            return []
        return self.maskings[scores].hints_for(result, along_keys=scores.runs_along_keys(result))

    def is_loaded(self, x: Tensor) -> bool:
        return immediate(self.trace, x) is None

    def is_free(self, call: Call) -> bool:
        return call.operator in _FREE or call.outputs[0] in self.on_host

    def is_stored(self, call: Call, chain: Chain) -> bool:
        y = call.outputs[0]
        if call.operator in _LOOPS or scatters_many(y) or y in self.written_by:
            return True
        may_choose = y not in self._fixed and y not in self.on_host
        return may_choose and (y in self._wanted or self._is_worth_storing(call, chain))

    def _wanted_whole(self, tiles: Collection[Tensor]) -> Iterator[Tensor]:
        """What the runtime reads, and what a matmul reads once for each of its tiles."""
        for call in self.calls:
            by_runtime = call not in self.fusible
            if by_runtime or call.operator == "MatMul":
                views = ("Reshape",) if by_runtime else _FREE
                for x in (x for x in call.operands if x is not None):
                    while x.producer in self.fusible and operator_of(x) in views:
                        x = operand(x)
                    if x not in tiles:
                        yield x

    def _is_worth_storing(self, call: Call, chain: Chain) -> bool:
        y = call.outputs[0]
        if _is_view(call) or call in self._for_hints:
            return False
        size, readers = typical(volume(y)), list(self._readers_past_views(y))
        if call in self.update and size > 1:
            return len(chain.work) > 4 * self.most_work  # a copy of every parameter costs more than any arithmetic
        if any(reader in self.fusible and typical(volume(reader.outputs[0])) > 2 * size for reader in readers):
            is_wide = any(inner.outputs[0].dtype == DOUBLE for inner in chain.work)
            is_square = y.rank > 1 and y.dims[-1] == y.dims[-2] != 1  # a mask, which would grow with the length squared
            # The small kernel that ends a sum can do this too, once for each channel.
            read = [x for x, _ in chain.reads]
            follows_sum = all(volume(x) == volume(y) for x in read) and any(map(_is_second_stage, read))
            is_dear = len(chain.work) > _MOST_REPEATED_WORK * (3 if is_square else 1)
            if call in self.update or is_wide or follows_sum or is_dear:
                return True
        # A sum in parts and what follows it are two kernels. Storing it for them costs a write and a read.
        is_summed = any(reader.operator == PARTIAL_SUMS for reader in readers)
        return self.is_dearer_than_memory(y, chain, len(readers), y.dtype.itemsize, slack=is_summed)

    def _readers_past_views(self, x: Tensor) -> Iterator[Call]:
        for call in self._readers[x]:
            if call in self.fusible and _is_view(call) and call.outputs[0] not in self._wanted:
                yield from self._readers_past_views(call.outputs[0])
            else:
                yield call

    def _is_arithmetic_on_sizes(self, call: Call) -> bool:
        """The runtime does this on the host, or once and for all. Reading it from a kernel's result would wait."""
        if call.operator in traits.SHAPE_READERS:
            return True
        small = all(y.static_dims is not None and typical(volume(y)) <= MOST_ELEMENTS for y in call.outputs)
        fixed = all(x is None or x in self.on_host or x.value.is_initializer() for x in call.operands)
        return small and fixed and call.operator not in traits.RANDOM and not call.node.domain

    def _in_final_order(self, y: Tensor) -> Tensor:
        """Attention writes its result with the heads joined, which spares a copy."""
        last = y
        for link in links_after(self.trace, y, self._only_reader) if operator_of(y) == "MatMul" else ():
            scales = link.factor in self.on_host
            if link.call not in self.fusible or not (scales or link.call.operator in ("Cast", "Transpose")):
                break
            last = link.result if link.call.operator == "Transpose" else last
        return last

    def _only_reader(self, y: Tensor) -> Call | None:
        return self._readers[y][0] if len(self._readers[y]) == 1 and not y.value.is_graph_output() else None


def _fusible(trace: GpuTrace, calls: Iterable[Call], arithmetic: Collection[str]) -> dict[Call, Sequence[Tensor]]:
    return {call: data for call in calls if (data := data_inputs(trace, call, arithmetic)) is not None}


def _is_view(call: Call) -> bool:
    """Storing its operand is never worse than storing its result."""
    return call.operator in _FREE or unwidened(call.outputs[0]) is not call.outputs[0]


def _is_second_stage(y: Tensor) -> bool:
    return operator_of(y) == "ReduceSum" and y.rank == 1 and operand(y).rank == 2


def _ends_a_sum(y: Tensor) -> bool:
    """The small second stage of a bias's gradient can wait for the update, where one launch does all of them."""
    y = operand(y) if operator_of(y) == "Reshape" else y
    return operator_of(y) == "ReduceSum" and operator_of(operand(y)) == PARTIAL_SUMS and y.static_dims is not None


def _between(last: Tensor, first: Tensor) -> Iterator[Tensor]:
    while last is not first:
        yield (last := operand(last))


def needed_for(trace: GpuTrace, values: Sequence[Tensor]) -> list[Call]:
    """The calls that these values depend on, with those that measure their sizes."""

    def sources(y: Tensor) -> list[Tensor]:
        sizes = (trace.measured[atom] for atom in atoms_of(y.known_dims or ()) if atom in trace.measured)
        return [x for x in (*y.producer.operands, *sizes) if x is not None] if y.producer else []

    found = {x.producer for x in reachable(values, sources)}
    return [call for call in trace.calls if call in found]

"""The scheduler: fuses the stored values into loop nests, and the update's nests into a few multi-tensor launches."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ortclip.backends.gpu.schedule.flash_attention import FlashAttention
from ortclip.backends.gpu.schedule.inlining import REDUCTIONS, scatters_many
from ortclip.backends.gpu.schedule.intrinsics import IMPLICIT_GEMM, PARTIAL_SUMS
from ortclip.backends.gpu.schedule.loop_fusion import FusedLoop, LoopNest
from ortclip.backends.gpu.schedule.loops import Expr, Kind, Loop, LoopStore, Shape
from ortclip.backends.gpu.schedule.storage import Storage
from ortclip.backends.gpu.schedule.templates import ImplicitGemm, Scatter
from ortclip.backends.gpu.schedule.trace import GpuTrace
from ortclip.format.signature import NEXT
from ortclip.fusion.canonical.trace import atoms_of, operand, operator_of, typical, volume
from ortclip.fusion.regions import Region, stage_of
from ortclip.graph.tensor import Call, Tensor
from ortclip.iterables import grouped, reachable

# A kernel's arguments must fit 4 KiB, and its values the registers.
_MOST_MEMBERS, _MOST_SCALARS, _MOST_TENSORS = 16, 96, 256
_MOST_CANDIDATES = 8
# The gradients of keys and of values share their scores, which is worth putting off a few readers of the first.
_MOST_DELAYED = 16
_TITLES = {Kind.MAP: "Elementwise", Kind.ROWS: "Reduction", Kind.MANY: "MultiTensor"}


@dataclass(eq=False, kw_only=True)
class LoopRegion(Region):
    """Loops that run one after another, or, if it is of the kind MANY, all at once."""

    kind: Kind
    title: str
    loops: Sequence[Loop]
    read: Sequence[Tensor]
    written: Sequence[Tensor]
    # What it reads that its body does not. They follow from the other inputs, and only spare work.
    hints: Sequence[Tensor]

    @property
    def kernel(self) -> str:
        return self.title


@dataclass(eq=False)
class _Unit:
    """A nest, or a node of the runtime's. Each comes later than all that it waits for."""

    time: float
    phase: str
    nest: LoopNest | None = None
    call: Call | None = None
    waits_for: set["_Unit"] = field(default_factory=set)
    reads: dict[Tensor, None] = field(default_factory=dict)
    followers: set["_Unit"] = field(default_factory=set)

    @property
    def members(self) -> Sequence[Tensor]:
        return self.nest.members if self.nest else self.call.outputs if self.call else ()


def find_loops(trace: GpuTrace, arithmetic: Collection[str]) -> list[LoopRegion]:
    """`arithmetic` names the elementwise operators that the backend can generate."""
    return list(_Scheduler(Storage(trace, arithmetic)).regions())


class _Scheduler:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._trace = storage, storage.trace
        self._order = {call: index for index, call in enumerate(storage.calls)}
        self._tasks: list[_Unit] = []
        self._maker: dict[Tensor, _Unit] = {}
        self._readers: dict[Tensor, list[_Unit]] = defaultdict(list)
        self._scalars: _Unit | None = None
        self._sizes = set(self._trace.measured.values())
        self._log_sums = {masking.log_sum_exp for masking in storage.maskings.values()}
        for time, call in enumerate(storage.calls):
            in_pass = "backward" if stage_of(call.node) == "backward" else "forward"
            phase = "update" if call in storage.update else in_pass
            if call.outputs[0] in storage.roots:
                self._place(call.outputs[0], time, phase)
            elif call.outputs[0] not in storage.inlined:
                read = [storage.behind_reshapes(x) for x in call.operands if x is not None]
                self._tasks.append(task := _Unit(time, phase, call=call))
                self._enter(task, call.outputs, self._sources(read, self._inlined_in(read)))

    def regions(self) -> Iterator[LoopRegion]:
        levels, tasks = self._levels(), (task for task in self._tasks if task.nest is not None)
        launches = grouped(tasks, lambda task: levels.get(task, task) if self._can_share_launch(task) else task)
        return map(self._region, launches.values())

    def _place(self, root: Tensor, time: int, phase: str) -> None:
        """A nest takes the value in at its own time if the value is ready then. Otherwise it may move to now."""
        reads = self._sources(self._storage.hints_for(root), [root, *self._inlined_in(self._data_of(root))])
        makers = {self._maker[x] for x in reads if x in self._maker}
        for task in self._candidates(root, reads, phase):
            is_ready = all(other is task or other.time < task.time for other in makers)
            most_delayed = _MOST_DELAYED if isinstance(task.nest, FlashAttention) else 0
            moved = [] if is_ready else _with_followers(task, most_delayed)
            can_move = bool(moved) and makers.isdisjoint(moved[1:])
            most = _MOST_SCALARS if volume(root) == 1 else _MOST_MEMBERS
            has_room = len(task.members) < most and len(task.members) + len(task.reads.keys() | reads) < _MOST_TENSORS
            if (is_ready or can_move) and has_room and task.nest is not None and task.nest.admit(root):
                for rank, other in enumerate(moved):
                    other.time = time + rank / len(moved)
                break
        else:
            self._tasks.append(task := _Unit(time, phase, self._nest_for(root)))
            self._scalars = task if volume(root) == 1 and operator_of(root) not in REDUCTIONS else self._scalars
        self._enter(task, [root], reads)

    def _candidates(self, root: Tensor, reads: Sequence[Tensor], phase: str) -> list[_Unit]:
        """The tasks that `root` might join: those that make what it reads, and then those that read the same."""
        if root in self._storage.written_by or root in self._log_sums:
            recent = self._tasks[-64:][::-1]
            return [task for task in recent if isinstance(task.nest, FlashAttention) and task.phase == phase]
        if operator_of(root) == IMPLICIT_GEMM or scatters_many(root):
            return []
        is_sum = operator_of(root) in REDUCTIONS
        size = typical(volume(operand(root) if is_sum else root))
        large = [x for x in reads if x.known_dims is not None and 1 < size <= 4 * typical(volume(x))]
        makers = [self._maker[x] for x in reads if x in self._maker]
        is_second_stage = is_sum and operator_of(operand(root)) == PARTIAL_SUMS
        siblings = [x for task in makers if is_second_stage for x in task.members] + large
        found = [*_latest_first(makers), *_latest_first(task for x in siblings for task in self._readers[x][-4:])]
        found += [self._scalars] if self._scalars is not None and size == 1 else []
        found = [task for task in dict.fromkeys(found) if task.phase == phase and isinstance(task.nest, FusedLoop)]
        if phase == "update" and size > 1 and not is_sum:  # state is written last, when no sum needs its old value
            found = [task for task in found if task.nest is not None and task.nest.kind is Kind.MAP]
        return found[:_MOST_CANDIDATES]

    def _nest_for(self, root: Tensor) -> LoopNest:
        if root in self._storage.written_by:
            return FlashAttention(self._storage, root)
        if operator_of(root) == IMPLICIT_GEMM:
            return ImplicitGemm(self._storage, root)
        return (Scatter if scatters_many(root) else FusedLoop)(self._storage, root)

    def _enter(self, task: _Unit, made: Sequence[Tensor], reads: Iterable[Tensor]) -> None:
        for x in reads:
            if (maker := self._maker.get(x)) is not task and x not in task.reads:
                task.reads[x] = None
                self._readers[x].append(task)
                if maker is not None:
                    task.waits_for.add(maker)
                    maker.followers.add(task)
        self._maker |= dict.fromkeys(made, task)

    def _data_of(self, y: Tensor) -> Sequence[Tensor]:
        return () if y.producer is None else self._storage.fusible[y.producer]

    def _inlined_in(self, values: Iterable[Tensor]) -> list[Tensor]:
        def inlined(some: Iterable[Tensor]) -> Iterator[Tensor]:
            return (x for x in some if x in self._storage.inlined and self._storage.is_loaded(x))

        return reachable(inlined(values), lambda x: inlined(self._data_of(x)))

    def _sources(self, read: Iterable[Tensor], computed: Sequence[Tensor]) -> list[Tensor]:
        """The stored tensors, and the measured sizes, that it takes to read some values and compute others."""
        data = [*read, *(x for y in computed for x in self._data_of(y))]
        sizes = [
            size for x in data if x.contents is not None and x.contents.dtype == object for size in x.contents.flat
        ]
        atoms = atoms_of([*sizes, *(dim for x in (*data, *computed) for dim in x.known_dims or ())])
        stored = [x for x in data if x not in self._storage.inlined and self._storage.is_loaded(x)]
        return list(dict.fromkeys([*stored, *(self._trace.measured[a] for a in atoms if a in self._trace.measured)]))

    def _levels(self) -> dict[_Unit, int]:
        """How many launches must follow each task of the update. All are as late as can be: state is written last."""
        levels: dict[_Unit, int] = defaultdict(int)
        update = [task for task in self._tasks if task.phase == "update"]
        for task in _latest_first(update):
            for other in task.waits_for:
                levels[other] = max(levels[other], levels[task] + (other.nest is not None))
        return {task: levels[task] for task in update}

    def _can_share_launch(self, task: _Unit) -> bool:
        return isinstance(task.nest, FusedLoop) and not any(x in self._sizes for x in task.reads)

    def _region(self, tasks: Sequence[_Unit]) -> LoopRegion:
        members = [y for task in tasks for y in task.members]
        slots, joins = self._slots(set(members)) if len(tasks) > 1 else ({}, set())
        needed = {y for y in members if y.value.is_graph_output() or not joins.issuperset(self._readers[y])}
        loops = [
            replace(loop, stores=tuple(_with_slots(loop.stores, slots, needed)))
            for task in tasks
            if task.nest is not None
            for loop in task.nest.loops({y for y in task.members if y in needed or y in slots})
        ]
        written = list(dict.fromkeys(store.tensor for loop in loops for store in loop.stores))
        read = list(dict.fromkeys(x for loop in loops for x in loop.loaded() if x not in written))
        results = [y for y in written if y.producer is not None]
        nest = tasks[0].nest
        assert nest is not None
        kind = Kind.MANY if len(tasks) > 1 else nest.kind
        return LoopRegion(
            kind=kind,
            title=_TITLES.get(kind, type(nest).__name__),
            nodes=[call.node for call in self._body(results, {*members, *results}, read)],
            inputs=[x.value for x in read],
            outputs=[y.value for y in results],
            overwrites=dict(_overwrites(loops)),
            loops=loops,
            read=read,
            hints=[x for x in read if any(x in self._storage.hints_for(y) for y in members)],
            written=[*results, *(y for y in written if y.producer is None)],
        )

    def _slots(self, members: Collection[Tensor]) -> tuple[dict[Tensor, list[tuple[Tensor, int]]], set[_Unit]]:
        """A Concat whose parts all come from one launch needs no copy: each part is written to its place."""
        slots, joins = defaultdict(list), set()
        for task in {task for y in members for task in self._readers[y]}:
            if task.call is not None and task.call.operator == "Concat" and task.call.outputs[0].rank == 1:
                parts = [self._storage.behind_reshapes(x) for x in task.call.inputs if x is not None]
                if all(x in members and volume(x) == 1 for x in parts):
                    joins.add(task)
                    for start, x in enumerate(parts):
                        slots[x].append((task.call.outputs[0], start))
        return slots, joins

    def _body(self, results: Sequence[Tensor], members: Collection[Tensor], read: Sequence[Tensor]) -> list[Call]:
        given, storage = {*read, *self._sizes}, self._storage

        def makers(values: Iterable[Tensor | None]) -> Iterator[Call]:
            inside = (x for x in values if x in members or x in storage.inlined or x in storage.on_host)
            return (x.producer for x in inside if x is not None and x not in given and x.producer is not None)

        return sorted(reachable(makers(results), lambda call: makers(call.inputs)), key=self._order.__getitem__)


def _with_followers(task: _Unit, most: int) -> list[_Unit]:
    """The task and all that wait for it, in their order. Empty if more than `most` wait."""
    found, pending = {task}, [task]
    while pending and len(found) <= most + 1:
        new = pending.pop().followers - found
        pending += new
        found |= new
    return _latest_first(found)[::-1] if len(found) <= most + 1 else []


def _latest_first(tasks: Iterable[_Unit]) -> list[_Unit]:
    return sorted(tasks, key=lambda task: -task.time)


def _with_slots(
    stores: Iterable[LoopStore], slots: Mapping[Tensor, Sequence[tuple[Tensor, int]]], needed: Collection[Tensor]
) -> Iterator[LoopStore]:
    for store in stores:
        yield from [store] if store.tensor in needed or store.tensor not in slots else []
        yield from (replace(store, tensor=joined, start=start) for joined, start in slots.get(store.tensor, ()))


def _overwrites(loops: Sequence[Loop]) -> Iterator[tuple[ir.Value, ir.Value]]:
    """State may be updated in place if only its own map reads it, and each element only where that is written."""
    places: dict[str, set[tuple[int, Expr, ir.Value]]] = defaultdict(set)
    for number, loop in enumerate(loops):
        for x in (x for x in loop.expressions() if x.op == "load" and x.detail[0].value.is_graph_input()):
            places[x.detail[0].name + NEXT].add((number, x.args[0], x.detail[0].value))
    for number, loop in enumerate(loops):
        for store in loop.stores if loop.shape is Shape.MAP and loop.rows != 1 and not loop.stores[0].adds else ():
            match list(places[store.tensor.name]):
                case [(reader, offset, old)] if reader == number and offset is store.offset:
                    yield store.tensor.value, old

"""The fusion plan of one graph: the regions that have kernels, and the calls that are left."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import onnx_ir as ir

from ortclip.fusion.canonical.trace import Trace
from ortclip.fusion.regions import Declined, Region
from ortclip.graph.builder import Builder
from ortclip.graph.dataflow import reads
from ortclip.graph.tensor import Call, Tensor
from ortclip.iterables import postorder, reachable

# What runs as one node.
Unit: TypeAlias = Region | ir.Node


def inputs_of(unit: Unit) -> Iterable[ir.Value]:
    return unit.inputs if isinstance(unit, Region) else reads(unit)


class Plan:
    """Planning replaces no node. `op` has the calls: it is the trace itself, or one of its subgraphs."""

    def __init__(self, trace: Trace, op: Builder | None = None) -> None:
        self.trace, self.op = trace, op or trace
        self.regions: list[Region] = []
        # The region that writes each value, and all that regions and the host read. Both must lie in memory.
        self.written: dict[ir.Value, Region] = {}
        self.read: set[ir.Value] = set()
        self.order = {call.node: place for place, call in enumerate(self.op.calls)}
        # The plan of each branch and loop body, by its graph.
        bodies = (x for call in self.op.calls for x in call.attributes.values() if isinstance(x, Builder))
        self.inner = {body.graph: Plan(trace, body) for body in bodies}
        self.drop_covered()

    def add(self, region: Region) -> None:
        self.regions.append(region)
        self.written |= dict.fromkeys((*region.outputs, *region.extras), region)
        self.read.update(region.inputs)

    def drop_covered(self) -> None:
        """Forgets the calls that only regions need. A reader that is gone no longer keeps a value in memory."""
        live = set(reachable(self._makers(self.op.graph.outputs), lambda unit: self._makers(inputs_of(unit))))
        self.calls = [call for call in self.op.calls if call.node in live]
        self.regions = [region for region in self.regions if region in live]
        self.read = {*self.op.graph.outputs, *(x for region in self.regions for x in region.inputs)}
        vars(self).pop("readers", None)

    @functools.cached_property
    def readers(self) -> dict[Tensor | None, list[Call]]:
        readers = defaultdict(list)
        for call in self.calls:
            for x in dict.fromkeys(call.operands):
                readers[x].append(call)
        return readers

    def unit_making(self, value: ir.Value) -> Unit | None:
        """None for a value from outside this graph."""
        if value in self.written:
            return self.written[value]
        return node if (node := value.producer()) is not None and node.graph is self.op.graph else None

    def units(self) -> list[Unit]:
        """All that is left to run. A region runs where its last node did, and each unit earlier if it is needed."""
        self.drop_covered()
        places: dict[Unit, int] = {region: self.order.get(region.nodes[-1], len(self.order)) for region in self.regions}
        places |= {call.node: self.order[call.node] for call in self.calls if call.node in self.order}
        return list(postorder(sorted(places, key=places.__getitem__), lambda unit: self._makers(inputs_of(unit))))

    def _makers(self, values: Iterable[ir.Value]) -> list[Unit]:
        return [unit for unit in map(self.unit_making, values) if unit is not None]

    def only_reader(self, x: Tensor) -> Call | None:
        """The one call that reads `x`, if no region does, nor the host."""
        readers = self.readers[x]
        return readers[0] if len(readers) == 1 and x.value not in self.read else None

    def maker(self, x: Tensor) -> Call | None:
        """The call that makes `x`, if a kernel in this graph could do its work instead of reading `x`."""
        return None if x.value in self.written or x.owner is not self.op else x.producer

    @contextmanager
    def attempt(self, pattern: str, call: Call) -> Iterator[None]:
        """Records why, if the backend declines the pattern at this call."""
        try:
            yield
        except Declined as reason:
            self.trace.decline(pattern, call, reason)

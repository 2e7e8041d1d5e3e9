"""The fusion plan of one graph: the regions that have kernels, and the calls that are left."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from ortclip.fusion.canonical.trace import Trace
from ortclip.fusion.regions import Declined, Region
from ortclip.graph.builder import Builder
from ortclip.graph.dataflow import reads
from ortclip.graph.tensor import Call, Tensor


class Plan:
    """Planning replaces no node. `op` has the calls: it is the trace itself, or one of its subgraphs."""

    def __init__(self, trace: Trace, op: Builder | None = None) -> None:
        self.trace, self.op = trace, op or trace
        self.regions: list[Region] = []
        # The region that writes each value, and all that regions and the host read. Both must lie in memory.
        self.written: dict[ir.Value, Region] = {}
        self.read: set[ir.Value] = set()
        self.calls = list(self.op.calls)
        self.order = {call.node: place for place, call in enumerate(self.calls)}
        self.drop_covered()

    def add(self, region: Region) -> None:
        self.regions.append(region)
        self.written |= dict.fromkeys((*region.outputs, *region.extras), region)
        self.read.update(region.inputs)

    def drop_covered(self) -> None:
        """Forgets the calls that only regions need. A reader that is gone no longer keeps a value in memory."""
        live: set[Region | ir.Node] = set()
        pending = list(self.op.graph.outputs)
        while pending:
            value = pending.pop()
            maker = self.written.get(value) or value.producer()
            if maker is not None and maker not in live and (isinstance(maker, Region) or maker.graph is self.op.graph):
                live.add(maker)
                pending += maker.inputs if isinstance(maker, Region) else reads(maker)
        self.calls = [call for call in self.calls if call.node in live]
        self.regions = [region for region in self.regions if region in live]
        self.read = {*self.op.graph.outputs, *(x for region in self.regions for x in region.inputs)}
        self.readers: dict[Tensor | None, list[Call]] = defaultdict(list)
        for call in self.calls:
            for x in dict.fromkeys(call.operands):
                self.readers[x].append(call)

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

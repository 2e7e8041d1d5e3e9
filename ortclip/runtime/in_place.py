"""Which state a run may overwrite where it lies.

The runtime lets one buffer be both an input and an output, and a reader that runs late then sees the new value.
So a tensor is updated in place only if the graph forces every read of it to come before the write.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir

from ortclip.format.signature import NEXT
from ortclip.fusion.regions import may_overwrite
from ortclip.graph.dataflow import reads
from ortclip.graph.functions import DOMAIN
from ortclip.graph.traits import SHAPE_READERS, VIEWS

LAUNCH = (DOMAIN, "Launch", "")
# The runtime may alias these, or fold them into the next node, which then does the reading.
_MAY_VANISH = VIEWS | {"Expand", "Slice"}


def updatable_in_place(graph: ir.Graph) -> set[str]:
    """The graph is sorted."""
    writes = {old: (new, node) for old, new in _state(graph) if (node := new.producer()) and _can_overwrite(node)}
    order = _Order(graph, (writer for _, writer in writes.values()))

    def is_safe(old: ir.Value, new: ir.Value, writer: ir.Node) -> bool:
        for value, reader in order.readers(old):
            if reader is writer and writer.op_identifier() == LAUNCH:
                if value is not old or not may_overwrite(new, old):
                    return False
            elif reader is None or not order.precedes(reader, writer):
                return False
        return True

    return {old.name or "" for old, write in writes.items() if is_safe(old, *write)}


def after_a_write(graph: ir.Graph, keys: set[str]) -> list[ir.Node]:
    """The nodes that may run when some of this state has been written already."""
    writers = {node for old, new in _state(graph) if old.name in keys and (node := new.producer())}
    order = _Order(graph, writers)
    return [node for node in graph if node in writers or not order.precedes_all(node)]


def _state(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value]]:
    outputs = {value.name: value for value in graph.outputs}
    return ((old, new) for old in graph.inputs if (new := outputs.get(f"{old.name}{NEXT}")) is not None)


def _can_overwrite(node: ir.Node) -> bool:
    return node.op_type == "Where" or node.domain == DOMAIN


class _Order:
    """One pass from the graph's end marks each node with the writers that wait for it, a bit for each."""

    def __init__(self, graph: ir.Graph, writers: Iterable[ir.Node]) -> None:
        self._bits = {writer: 1 << index for index, writer in enumerate(dict.fromkeys(writers))}
        self._all = (1 << len(self._bits)) - 1
        waiting: dict[ir.Node | None, int] = defaultdict(int, self._bits.items())
        readers = defaultdict(list)
        for node in reversed(graph):
            if node.op_type not in SHAPE_READERS:  # these may be folded away, and then they order nothing
                for value in reads(node):
                    waiting[value.producer()] |= waiting[node]
                    readers[value].append(node)
        self._waiting: Mapping[ir.Node | None, int] = waiting
        self._readers: Mapping[ir.Value, list[ir.Node]] = readers

    def precedes(self, node: ir.Node, writer: ir.Node) -> bool:
        return bool(self._waiting[node] & self._bits[writer])

    def precedes_all(self, node: ir.Node) -> bool:
        return self._waiting[node] == self._all

    def readers(self, value: ir.Value) -> Iterator[tuple[ir.Value, ir.Node | None]]:
        """Of the value and of its views. None stands for the host, which reads after everything."""
        if value.is_graph_output():
            yield value, None
        for node in self._readers[value]:
            yield value, node
            if node.op_type in _MAY_VANISH:
                yield from self.readers(node.outputs[0])

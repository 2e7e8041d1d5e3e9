"""Where a graph looks rows up by indices that come from its batch, and which indices are right there."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.graph.dataflow import reads, subgraphs
from ortclip.graph.tensor import qualified_name
from ortclip.graph.traits import GATHERS, MATMULS, SHAPE_READERS, VIEWS, behind, draws_random_numbers

# Begins the name of a lookup that serves as an assertion, which ONNX lacks. The condition follows.
CONDITION = "The module was traced for batches with "
_GATHERS = GATHERS | {"com.microsoft::GatherBlockQuantized"}
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
# A larger float constant is a frozen weight, and what reads it is part of the network.
_MOST_FLOATS = 1024


@dataclass(frozen=True)
class Lookup:
    node: ir.Node
    indices: ir.Value
    # Of the indexed axis, or for GatherND of each. A string names a dynamic size.
    sizes: tuple[int | str | None, ...]
    # The inputs whose elements the indices depend on. With none, they follow from the batch's sizes.
    sources: frozenset[str]
    # Counting from the end is a way to pick a position. In a table of weights, it trains some other token's row.
    wraps: bool

    def allowed(self, size: int) -> range:
        return range(-size if self.wraps else 0, size)

    @property
    def direct(self) -> tuple[str, range] | None:
        """The input that holds the indices as they are, and the values that it may hold."""
        value = self.indices
        while (node := value.producer()) and qualified_name(node) in VIEWS and value.dtype in (*_INDEX_TYPES, None):
            if not node.inputs or node.inputs[0] is None or node.attributes.get_int("to") not in (*_INDEX_TYPES, None):
                return None
            value = node.inputs[0]
        whole = value.is_graph_input() and value.dtype and value.dtype.is_integer()
        if whole and self.node.op_type != "GatherND" and isinstance(size := self.sizes[0], int):
            return value.name or "", self.allowed(size)
        return None


def find_lookups(graph: ir.Graph, batch: Collection[ir.Value]) -> Iterator[Lookup]:
    """Those whose indices follow from the batch and from constants, without running the network."""
    # For each value that varies with the batch, the inputs whose elements it depends on.
    sources = {value: frozenset([value.name or ""]) for value in batch}
    known = {*batch, *(value for value in graph.initializers.values() if not _is_weight(value))}
    named = size_names(batch)
    for node in graph:
        inputs = list(reads(node))
        if qualified_name(node) in _GATHERS and len(inputs) > 1 and inputs[1] in known and inputs[1] in sources:
            table, indices = inputs[:2]
            wraps = bool(sources.get(table)) or not sources[indices]
            if any(sizes := indexed_sizes(node, table)):
                yield Lookup(node, indices, sizes, sources[indices], wraps)
        if varying := [sources[value] for value in inputs if value in sources]:
            read = frozenset[str]().union(*([] if node.op_type in SHAPE_READERS else varying))
            sources |= dict.fromkeys(node.outputs, read)
        nodes = [node, *(inner for body in subgraphs(node) for inner in body.all_nodes())]
        costly = any(x.domain or x.op_type in MATMULS or draws_random_numbers(x) for x in nodes)
        if (not costly and known.issuperset(x for x in inputs if x.graph is graph)) or foreseen_shape(
            node, named
        ) is not None:
            known.update(node.outputs)


def size_names(batch: Collection[ir.Value]) -> set[str]:
    return {dim for value in batch for dim in _dims(value.shape) if isinstance(dim, str)}


def foreseen_shape(node: ir.Node, named: Collection[str]) -> tuple[int | str | None, ...] | None:
    """The result of a Shape node, if it holds only fixed and `named` sizes. What it measures then need not run."""
    if qualified_name(node) != "Shape" or not node.inputs or node.inputs[0] is None or not node.inputs[0].shape:
        return None
    dims = _dims(node.inputs[0].shape)[node.attributes.get_int("start") : node.attributes.get_int("end")]
    return dims if all(isinstance(dim, int) or dim in named for dim in dims) else None


def _dims(shape: ir.Shape | None) -> tuple[int | str | None, ...]:
    return tuple(dim if isinstance(dim, int) else dim.value for dim in shape or ())


def _is_weight(value: ir.Value) -> bool:
    data = value.const_value
    return data is None or (data.dtype.is_floating_point() and data.size > _MOST_FLOATS)


def indexed_sizes(node: ir.Node, table: ir.Value) -> tuple[int | str | None, ...]:
    dims = _dims(table.shape or behind(table, ("Identity", "Cast", "DequantizeLinear")).shape)
    if node.op_type == "GatherND":
        return dims[node.attributes.get_int("batch_dims", 0) :]
    return dims[node.attributes.get_int("gather_axis" if node.domain else "axis", 0) :][:1]

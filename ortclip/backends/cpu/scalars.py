"""One kernel for a step's arithmetic on single numbers. The runtime's cost per node far exceeds such work."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import onnx_ir as ir

from ortclip.backends.cpu.kernel import Kernel
from ortclip.fusion.patterns.nodes import dims_of, scalars_joined_in
from ortclip.fusion.regions import stage_of
from ortclip.graph.dataflow import reads
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import BOOL, DOUBLE, FLOAT, INT64

_REAL = (FLOAT, DOUBLE)
TYPES = (*_REAL, INT64, BOOL)
# In the order of scalars.c, with the types of operand that it takes.
OPERATIONS = {
    "Cast": TYPES,
    **dict.fromkeys(("Add", "Sub"), (*_REAL, INT64)),
    **dict.fromkeys(("Mul", "Div", "Neg", "Abs", "Sqrt"), _REAL),
    "Pow": (DOUBLE,),
    **dict.fromkeys(("Min", "Max"), _REAL),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "And", "Or", "Not", "Where"), TYPES),
}
_MIRRORED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual"}
# These take any number of operands, and are applied to them in turn.
_FOLDED = {"ReduceSum": "Add", "Min": "Min", "Max": "Max"}


class Program:
    """Instructions for scalars.c. A number's place counts the `known` ones, and then the instructions' results."""

    def __init__(self, known: int) -> None:
        self.known, self.table = known, list[int]()

    def apply(self, op_type: str, dtype: ir.DataType | None, first: int, *rest: int) -> int:
        """Returns the result's place."""
        if op_type in _FOLDED:
            for other in rest:
                first = self._emit(_FOLDED[op_type], dtype, first, other)
            return first
        if op_type in _MIRRORED:
            return self._emit(_MIRRORED[op_type], dtype, *rest, first)
        return first if op_type == "Identity" else self._emit(op_type, dtype, first, *rest)

    def _emit(self, operation: str, dtype: ir.DataType | None, *places: int) -> int:
        self.table += [list(OPERATIONS).index(operation), int(dtype or 0), *places, 0, 0][:5]
        self.known += 1
        return self.known - 1


@dataclass(eq=False, kw_only=True)
class Scalars(Kernel):
    # What each node reads. For a sum, that is the scalars from which its vector was joined.
    sources: Mapping[ir.Node, Sequence[ir.Value]]

    def operands(self, edit: Editor) -> Sequence[object]:
        program, places = Program(len(self.inputs)), {value: index for index, value in enumerate(self.inputs)}
        for node in self.nodes:
            y = node.outputs[0]
            places[y] = program.apply(node.op_type, y.dtype, *(places[x] for x in self.sources[node]))
        return [[*program.table, *(places[y] for y in self.outputs)], *self.inputs]


def scalar_kernels(graph: ir.Graph) -> Iterator[Scalars]:
    """A group is the scalar nodes behind equally many detours through other nodes, so no group waits for itself."""
    operands = {node: values for node in graph if (values := _scalar_operands(node))}
    detours: dict[ir.Node | None, int] = {}
    groups = defaultdict(list)
    for node in graph:
        sources = [value.producer() for value in operands.get(node) or reads(node)]
        leaves = node not in operands
        detours[node] = max((detours.get(x, 0) + (leaves and x in operands) for x in sources), default=0)
        if node in operands:
            groups[detours[node]].append(node)
    for nodes in groups.values():
        if len(nodes) > 1:
            members, results = set(nodes), (node.outputs[0] for node in nodes)
            inputs = dict.fromkeys(x for node in nodes for x in operands[node] if x.producer() not in members)
            outputs = [y for y in results if y.is_graph_output() or not members.issuperset(y.consumers())]
            yield Scalars(nodes=nodes, inputs=list(inputs), outputs=outputs, sources=operands)


def can_compute(op_type: str, result: ir.DataType | None, operands: Iterable[ir.DataType | None]) -> bool:
    if op_type == "Cast" and result not in _REAL:
        return False
    operation = "Cast" if op_type == "Identity" else (_MIRRORED | _FOLDED).get(op_type, op_type)
    return operation in OPERATIONS and result in TYPES and all(dtype in OPERATIONS[operation] for dtype in operands)


def _is_scalar(value: ir.Value | None) -> TypeGuard[ir.Value]:
    return value is not None and isinstance(value.type, ir.TensorType) and dims_of(value) == ()


def _scalar_operands(node: ir.Node) -> list[ir.Value]:
    """None at all, unless the kernel can stand in for the node."""
    # The runtime folds the sizes that a model computes, and other gains follow from that.
    if node.domain or stage_of(node) in ("", "forward") or not _is_scalar(node.outputs[0]):
        return []
    inputs = scalars_joined_in(node.inputs[0]) if node.op_type == "ReduceSum" else node.inputs
    operands = list(filter(_is_scalar, inputs))
    fits = can_compute(node.op_type, node.outputs[0].dtype, (x.dtype for x in operands))
    return operands if fits and len(operands) == len(inputs) else []

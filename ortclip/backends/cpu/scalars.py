"""Merges a step's arithmetic on single numbers into a few nodes. The runtime's cost per node far exceeds such work."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from ortclip.backends.cpu.rewriting import dims_of, made_by, new_constant, stage_of
from ortclip.graph.builder import NAMESPACE
from ortclip.graph.flow import reads
from ortclip.graph.functions import DOMAIN
from ortclip.graph.tensor import BOOL, DOUBLE, FLOAT, INT64

_REAL = (FLOAT, DOUBLE)
_ANY = (*_REAL, INT64, BOOL)
# In the order of scalars.c, with the types of operand that it takes.
OPERATIONS = {
    "Cast": _ANY,
    **dict.fromkeys(("Add", "Sub"), (*_REAL, INT64)),
    **dict.fromkeys(("Mul", "Div", "Neg", "Abs", "Sqrt"), _REAL),
    "Pow": (DOUBLE,),
    **dict.fromkeys(("Min", "Max"), _REAL),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "And", "Or", "Not", "Where"), _ANY),
}
_MIRRORED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual"}
# These take any number of operands, and are applied to them in turn.
_FOLDED = {"ReduceSum": "Add", "Min": "Min", "Max": "Max"}


def fuse_scalars(graph: ir.Graph) -> None:
    """A group is the scalar nodes behind equally many detours through other nodes, so no group waits for itself."""
    operands = {node: found for node in graph if (found := _scalar_operands(node))}
    detours: dict[ir.Node | None, int] = {}
    groups = defaultdict(list)
    for node in graph:
        sources = [value.producer() for value in operands.get(node) or reads(node)]
        leaves = node not in operands
        detours[node] = max((detours.get(x, 0) + (leaves and x in operands) for x in sources), default=0)
        if node in operands:
            groups[detours[node]].append(node)
    for number, nodes in groups.items():
        if len(nodes) > 1:
            _merge(graph, nodes, f"fused/Scalars_{number}")
    graph.sort()


def _is_scalar(value: ir.Value | None, types: Sequence[ir.DataType] = _ANY) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in types and dims_of(value) == ()


def _scalar_operands(node: ir.Node) -> list[ir.Value]:
    """None at all, unless the kernel can stand in for the node."""
    # The runtime folds the sizes that a model computes, and other gains follow from that.
    if node.domain or stage_of(node) in ("", "forward") or not _is_scalar(node.outputs[0]):
        return []
    operation, inputs = _MIRRORED.get(node.op_type, node.op_type), list(node.inputs)
    if operation == "ReduceSum":
        operation, inputs = "Add", _joined(inputs[0])
    elif operation == "Identity":
        operation = "Cast"
    elif operation == "Cast" and node.outputs[0].dtype not in _REAL:
        return []
    fits = operation in OPERATIONS and all(_is_scalar(value, OPERATIONS[operation]) for value in inputs)
    return [value for value in inputs if value is not None] if fits else []


def _joined(vector: ir.Value | None) -> list[ir.Value | None]:
    """The scalars that a vector was put together from."""
    concat = made_by(vector, "Concat")
    parts = [made_by(part, "Unsqueeze") for part in concat.inputs] if concat else []
    return [part.inputs[0] if part else None for part in parts]


def _merge(graph: ir.Graph, nodes: Sequence[ir.Node], name: str) -> None:
    members = set(nodes)
    operands = {node: _scalar_operands(node) for node in nodes}  # anew: earlier merges have replaced some
    inputs = list(dict.fromkeys(x for node in nodes for x in operands[node] if x.producer() not in members))
    numbers = {value: index for index, value in enumerate(inputs)}
    instructions: list[list[int]] = []

    def emit(operation: str, result: ir.Value, *arguments: int) -> int:
        instructions.append([list(OPERATIONS).index(operation), int(result.dtype or 0), *arguments, 0, 0][:5])
        return len(inputs) + len(instructions) - 1

    for node in nodes:
        (first, *rest), y = (numbers[x] for x in operands[node]), node.outputs[0]
        if node.op_type in _FOLDED:
            for other in rest:
                first = emit(_FOLDED[node.op_type], y, first, other)
        elif node.op_type in _MIRRORED:
            first = emit(_MIRRORED[node.op_type], y, *rest, first)
        elif node.op_type != "Identity":
            first = emit(node.op_type, y, first, *rest)
        numbers[y] = first
    results = (node.outputs[0] for node in nodes)
    outputs = [y for y in results if y.is_graph_output() or not members.issuperset(y.consumers())]
    table = [*(number for instruction in instructions for number in instruction), *(numbers[y] for y in outputs)]
    inputs.insert(0, new_constant(nodes[-1], f"{name}/program", table))
    fused = ir.Node(DOMAIN, "Scalars", inputs, num_outputs=len(outputs), name=name, metadata_props={NAMESPACE: "fused"})
    ir.convenience.replace_nodes_and_values(graph, nodes[-1], nodes, [fused], outputs, fused.outputs)

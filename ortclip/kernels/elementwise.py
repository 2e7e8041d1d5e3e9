"""Merges chains of elementwise operators into programs for one kernel, which reads and writes memory once.

A value is left unstored if only elementwise operators read it, and it has one reader or is cheap to compute again.
So an activation's inner values are recomputed in the backward pass rather than kept.
"""

import math
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.graph.builder import NAMESPACE
from ortclip.graph.tensor import FLOAT
from ortclip.kernels.rewriting import constant_of, dims_of, is_float32, replace

# In the order of elementwise.c.
OPERATIONS = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Neg",
    "Sqrt",
    "Exp",
    "Tanh",
    "Erf",
    "Sigmoid",
    "Relu",
    "Greater",
    "Less",
    "Where",
)
_COMPARISONS = ("Greater", "Less")
# The update stays as it is, so that its writes to the state can be seen to be safe in place.
_STAGES = ("forward", "backward", "loss")
_FEWEST_ELEMENTS, _MOST_AXES = 1024, 8
# With three operands to an instruction, these keep a program within the kernel's 48 inputs and 96 values.
_LONGEST_PROGRAM, _LONGEST_REPEAT, _MOST_INPUTS = 46, 16, 16


@dataclass(frozen=True)
class _Chain:
    """The nodes that compute a value, in order, and the stored values that they read."""

    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]

    @property
    def length(self) -> int:
        return sum(2 if node.op_type == "Pow" else 1 for node in self.nodes)


def fuse_elementwise(graph: ir.Graph) -> None:
    fusible = dict.fromkeys(node for node in graph if _is_fusible(node))
    unstored: dict[ir.Value, _Chain] = {}
    stored = []
    for node in fusible:
        chain, value = _chain(node, unstored), node.outputs[0]
        readers = value.consumers()
        absorbed = all(reader in fusible and dims_of(reader.outputs[0]) == dims_of(value) for reader in readers)
        large_inputs = sum(dims_of(x) == dims_of(value) for x in chain.inputs)
        worthwhile = len(readers) == 1 or (large_inputs <= 1 and chain.length <= _LONGEST_REPEAT)
        has_room = chain.length <= _LONGEST_PROGRAM // 2 and len(chain.inputs) <= _MOST_INPUTS
        if absorbed and worthwhile and has_room and not value.is_graph_output():
            unstored[value] = chain
        elif node.op_type not in _COMPARISONS and (chain.length > 1 or node.op_type == "Where"):
            stored.append(chain)
    for chain in reversed(stored):  # readers first, while the values that their chains name are still in the graph
        if chain.length <= _LONGEST_PROGRAM:
            root = chain.nodes[-1]
            replace(root, "Elementwise", _program(chain), [_as_float(x, root, i) for i, x in enumerate(chain.inputs)])


def _is_fusible(node: ir.Node) -> bool:
    dims = dims_of(node.outputs[0])
    if node.domain or node.metadata_props.get(NAMESPACE, "").partition("/")[0] not in _STAGES or dims is None:
        return False
    large = (None in dims and len(dims) > 1) or math.prod(size or 1 for size in dims) >= _FEWEST_ELEMENTS
    numbers = node.inputs[1:] if node.op_type == "Where" else _operands(node)
    known = node.op_type in OPERATIONS or _small_power(node) is not None
    return known and large and len(dims) <= _MOST_AXES and all(map(is_float32, numbers))


def _small_power(node: ir.Node) -> int | None:
    exponent = constant_of(node.inputs[1]) if node.op_type == "Pow" else None
    return int(exponent) if exponent is not None and exponent.ndim == 0 and exponent in (2, 3) else None


def _operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[: 1 if node.op_type == "Pow" else None] if value is not None]


def _chain(node: ir.Node, unstored: dict[ir.Value, _Chain]) -> _Chain:
    parts = [unstored.get(value, _Chain((), (value,))) for value in _operands(node)]
    nodes = dict.fromkeys(inner for part in parts for inner in part.nodes)
    return _Chain((*nodes, node), tuple(dict.fromkeys(value for part in parts for value in part.inputs)))


def _program(chain: _Chain) -> list[int]:
    numbers = {value: index for index, value in enumerate(chain.inputs)}
    instructions: list[list[int]] = []

    def emit(operation: str, *operands: int) -> int:
        instructions.append([OPERATIONS.index(operation), *operands, 0, 0][:4])
        return len(chain.inputs) + len(instructions) - 1

    for node in chain.nodes:
        operands = [numbers[value] for value in _operands(node)]
        result = operands[0]
        for _ in range((_small_power(node) or 1) - 1):
            result = emit("Mul", result, operands[0])
        numbers[node.outputs[0]] = result if node.op_type == "Pow" else emit(node.op_type, *operands)
    return [number for instruction in instructions for number in instruction]


def _as_float(value: ir.Value, root: ir.Node, index: int) -> ir.Value:
    if value.dtype == FLOAT:
        return value
    cast = ir.node("Cast", [value], {"to": int(FLOAT)}, name=f"{root.outputs[0].name}/condition{index}")
    cast.outputs[0].name = cast.name
    root.prepend(cast)
    return cast.outputs[0]

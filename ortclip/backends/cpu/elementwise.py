"""One kernel for any chain of elementwise operators, which it runs as a program that reads and writes memory once.

A chain may end in a sum or a mean. A value is left unstored if only such operators read it, and it has one reader or
is cheap to compute again. So an activation's inner values are recomputed in the backward pass rather than kept.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortclip.backends.cpu.kernel import Kernel
from ortclip.fusion.patterns.nodes import dims_of, integers_of, is_a, is_float32, number_of, operands_of
from ortclip.fusion.regions import Kind, stage_of
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import BOOL, FLOAT

# In the order of operations.h. Chains take the first lot.
OPERATIONS = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Exp", "Tanh", "Erf", "Sigmoid", "Relu"),
    *("Greater", "Less", "Where", "IsNaN", "Gelu", "GeluTanh", "Clip", "And", "Or", "Not"),
)
ALL_OPERATIONS = (
    *OPERATIONS,
    *("Identity", "Abs", "Sign", "Min", "Max", "Equal", "GreaterOrEqual", "LessOrEqual", "Pow", "Log", "Floor", "Ceil"),
)
_LOGIC = ("And", "Or", "Not")
_TESTS = ("Greater", "Less", "IsNaN", *_LOGIC)
_SUMS = ("ReduceSum", "ReduceMean")
_COSTLY = ("Exp", "Tanh", "Erf", "Sigmoid", "Gelu")
# The runtime may merge these into the product or convolution before them.
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Clip")
# The update stays as it is, so that its writes to the state can be seen to be safe in place.
_STAGES = ("forward", "backward", "loss")
_FEWEST_ELEMENTS, _MOST_AXES = 16, 8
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


@dataclass(eq=False, kw_only=True)
class Elementwise(Kernel):
    kind: Kind = Kind.MAP

    def operands(self, edit: Editor) -> Sequence[object]:
        return [_program(self.nodes, self.inputs), *self.inputs]


@dataclass(eq=False, kw_only=True)
class Reduction(Kernel):
    kind: Kind = Kind.ROWS
    # The first axis that is kept, and the one after the last.
    kept: tuple[int, int]

    def operands(self, edit: Editor) -> Sequence[object]:
        total = self.nodes[-1]
        header = [*self.kept, total.attributes.get_int("keepdims", 1), total.op_type == "ReduceMean"]
        return [header + _program(self.nodes, self.inputs), *self.inputs]


def find_chains(graph: ir.Graph, found: Sequence[Kernel]) -> Iterator[Elementwise | Reduction]:
    fusible = dict.fromkeys(node for node in graph if _is_fusible(node))
    unstored: dict[ir.Value, _Chain] = {}
    for node in fusible:
        chain, value = _chain(node, unstored), node.outputs[0]
        absorbed = all(reader in fusible and _extent(reader) == dims_of(value) for reader in value.consumers())
        has_room = chain.length <= _LONGEST_PROGRAM // 2 and len(chain.inputs) <= _MOST_INPUTS
        if absorbed and has_room and node.op_type not in _SUMS and _is_cheap(chain) and not value.is_graph_output():
            unstored[value] = chain
        elif _is_worth_a_kernel(chain):
            if kept := _kept_axes(node):
                yield Reduction(nodes=chain.nodes, inputs=chain.inputs, outputs=[value], kept=kept)
            else:
                yield Elementwise(nodes=chain.nodes, inputs=chain.inputs, outputs=[value])


def operation_of(node: ir.Node) -> str | None:
    """Its name among ALL_OPERATIONS, if it works element by element on floats and truth values."""
    types = {value and isinstance(value.type, ir.TensorType) and value.dtype for value in (*node.inputs, *node.outputs)}
    if not is_a(node, *ALL_OPERATIONS, "Cast") or not types <= {FLOAT, BOOL}:
        return None
    if node.op_type == "Cast":
        return "Identity" if node.outputs[0].dtype == FLOAT else None
    if len(node.inputs) != {"Clip": 3, "Min": 2, "Max": 2}.get(node.op_type, len(node.inputs)):
        return None
    return "GeluTanh" if node.attributes.get_string("approximate") == "tanh" else node.op_type


def _is_worth_a_kernel(chain: _Chain) -> bool:
    last = chain.nodes[-1].op_type
    return last not in _TESTS and (chain.length > 1 or last not in _ACTIVATIONS) and chain.length <= _LONGEST_PROGRAM


def _is_cheap(chain: _Chain) -> bool:
    """Whether computing the chain for each of its readers beats storing it."""
    node = chain.nodes[-1]
    readers = node.outputs[0].consumers()
    large_inputs = sum(dims_of(x) == dims_of(node.outputs[0]) for x in chain.inputs)
    if len(readers) == 1:
        return True
    if any(stage_of(reader) != stage_of(node) for reader in readers):  # its inputs would be kept in its place
        return large_inputs <= 1 and chain.length <= _LONGEST_REPEAT
    costly = stage_of(node) == "backward" and any(inner.op_type in _COSTLY for inner in chain.nodes)
    return (large_inputs <= 1 or large_inputs == len(readers) == 2) and chain.length <= _LONGEST_REPEAT and not costly


def _extent(node: ir.Node) -> tuple[int | None, ...] | None:
    """The shape that the node works through."""
    return dims_of(node.inputs[0] if node.op_type in _SUMS else node.outputs[0])


def _is_fusible(node: ir.Node) -> bool:
    if node.domain or stage_of(node) not in _STAGES or (dims := _extent(node)) is None:
        return False
    large = (None in dims and len(dims) > 1) or math.prod(size or 1 for size in dims) >= _FEWEST_ELEMENTS
    if not large or len(dims) > _MOST_AXES:
        return False
    if node.op_type == "Cast":
        return node.outputs[0].dtype == FLOAT and all(x.dtype == BOOL for x in _operands(node))
    if node.op_type in _LOGIC:
        return True
    if node.op_type == "Clip" and len(_operands(node)) < 3:
        return False
    numbers = node.inputs[1:] if node.op_type == "Where" else _operands(node)
    known = node.op_type in OPERATIONS or _small_power(node) or _kept_axes(node)
    return bool(known) and all(map(is_float32, numbers))


def _small_power(node: ir.Node) -> int | None:
    exponent = number_of(node.inputs[1]) if node.op_type == "Pow" else None
    return int(exponent) if exponent is not None and exponent in (2, 3) else None


def _kept_axes(node: ir.Node) -> tuple[int, int] | None:
    """Where they start and end, if the node is a sum or a mean and the axes that it keeps are neighbours."""
    if node.op_type not in _SUMS or "axes" in node.attributes:
        return None
    rank, given = len(_extent(node) or ()), node.inputs[1] if len(node.inputs) > 1 else None
    axes = [] if given is None else integers_of(given)
    if axes is None or not rank or (len(axes) == 0 and node.attributes.get_int("noop_with_empty_axes")):
        return None
    kept = [axis for axis in range(rank) if len(axes) and axis not in axes and axis - rank not in axes]
    first, end = (kept[0], kept[-1] + 1) if kept else (0, 0)
    return (first, end) if end - first == len(kept) else None


def _operands(node: ir.Node) -> list[ir.Value]:
    return operands_of(node)[: 1 if node.op_type in ("Pow", *_SUMS) else None]


def _chain(node: ir.Node, unstored: dict[ir.Value, _Chain]) -> _Chain:
    parts = [unstored.get(value, _Chain((), (value,))) for value in _operands(node)]
    nodes = dict.fromkeys(inner for part in parts for inner in part.nodes)
    return _Chain((*nodes, node), tuple(dict.fromkeys(value for part in parts for value in part.inputs)))


def _program(nodes: Sequence[ir.Node], inputs: Sequence[ir.Value]) -> list[int]:
    numbers = {value: index for index, value in enumerate(inputs)}
    instructions: list[list[int]] = []

    def emit(operation: str, *operands: int) -> int:
        instructions.append([OPERATIONS.index(operation), *operands, 0, 0][:4])
        return len(inputs) + len(instructions) - 1

    for node in nodes:
        operands = [numbers[value] for value in _operands(node)]
        result = operands[0]  # which is all that a Cast of a truth value does
        for _ in range((_small_power(node) or 1) - 1):
            result = emit("Mul", result, operands[0])
        if node.op_type in OPERATIONS:
            result = emit(
                "GeluTanh" if node.attributes.get_string("approximate") == "tanh" else node.op_type, *operands
            )
        numbers[node.outputs[0]] = result
    return [number for instruction in instructions for number in instruction]

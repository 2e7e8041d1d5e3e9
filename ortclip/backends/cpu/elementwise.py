"""One kernel for any chain of elementwise operators, which it runs as a program that reads and writes memory once.

A chain may end in a sum or a mean. A value is left unstored if only such operators read it, and it has one reader or
is cheap to compute again. So an activation's inner values are recomputed in the backward pass rather than kept.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from ortclip.backends.cpu.library import MOST_AXES
from ortclip.fusion.patterns.elementwise import Chain, Chains
from ortclip.fusion.patterns.nodes import dims_of, is_a, number_of
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Region, stage_of
from ortclip.graph.axes import reduced_axes
from ortclip.graph.tensor import BOOL, FLOAT, Call, Tensor, qualified_name
from ortclip.graph.traits import ROUNDED

# In the order of operations.h.
OPERATIONS = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Exp", "Tanh", "Erf", "Sigmoid", "Relu"),
    *("Greater", "Less", "Where", "IsNaN", "Gelu", "GeluTanh", "Clip", "And", "Or", "Not"),
    *("Identity", "Abs", "Sign", "Min", "Max", "Equal", "GreaterOrEqual", "LessOrEqual", "Pow", "Log", "Floor", "Ceil"),
    *("RoundToFLOAT16", "RoundToBFLOAT16"),
)
_SUMS = ("ReduceSum", "ReduceMean")
_COSTLY = ("Exp", "Tanh", "Erf", "Sigmoid", "Gelu", "Log")
# The runtime may merge these into the matmul or convolution before them.
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Clip")
# The update stays as it is, so that its writes to the state can be seen to be safe in place.
_STAGES = ("forward", "backward", "loss", "cast")
_FEWEST_ELEMENTS = 16
# With three operands to an instruction, these keep a program within the kernel's 48 inputs and 96 values.
_LONGEST_PROGRAM, _LONGEST_REPEAT = 46, 16


class Elementwise(Region):
    pass


class Reduction(Region):
    pass


def operation_of(node: ir.Node) -> str | None:
    """Its name among OPERATIONS, if it works element by element on floats and truth values."""
    if qualified_name(node) == ROUNDED:
        return f"RoundTo{ir.DataType(node.attributes.get_int('to', 0)).name}"
    if not is_a(node, *OPERATIONS, "Cast"):
        return None
    types = {value and isinstance(value.type, ir.TensorType) and value.dtype for value in (*node.inputs, *node.outputs)}
    arity = {"Clip": 3, "Min": 2, "Max": 2}.get(node.op_type, len(node.inputs))
    if not types <= {FLOAT, BOOL} or len(node.inputs) != arity:
        return None
    if node.op_type == "Cast":
        return "Identity" if node.outputs[0].dtype == FLOAT else None
    return "GeluTanh" if node.attributes.get_string("approximate") == "tanh" else node.op_type


def elementwise_kernels(plan: Plan) -> list[Region]:
    fusible = {call: _operands(call) for call in plan.calls if _is_fusible(call)}
    chains = _Chains(plan, fusible)
    chains.decide(plan.calls, fusible)
    kernels: list[Region] = []
    for y, chain in chains.roots.items():
        calls = sorted(chain.work, key=lambda call: plan.order[call.node])
        last, length = calls[-1], _length(chain)
        if y.dtype == BOOL or (length == 1 and last.operator in _ACTIVATIONS) or length > _LONGEST_PROGRAM:
            continue
        inputs = list(dict.fromkeys(x for call in calls for x in fusible[call] if x not in chains.inlined))
        kept = _kept_axes(last)
        header = [*kept, last.attributes.get("keepdims", 1), last.operator == "ReduceMean"] if kept else []
        nodes, settings = [call.node for call in calls], header + _program(calls, inputs)
        kind = Reduction if kept else Elementwise
        read, written = [x.value for x in inputs], [y.value]
        narrowable = read if kept else read + written
        kernels.append(kind(nodes=nodes, inputs=read, outputs=written, settings=settings, narrowable=narrowable))
    return kernels


class _Chains(Chains):
    most_work = _LONGEST_PROGRAM // 2

    def __init__(self, plan: Plan, fusible: dict[Call, list[Tensor]]) -> None:
        super().__init__()
        self._plan, self._fusible = plan, fusible

    def is_stored(self, call: Call, chain: Chain) -> bool:
        y = call.outputs[0]
        readers, stage = self._plan.readers[y], stage_of(call.node)
        is_absorbed = all(reader in self._fusible and _extent(reader) == dims_of(y.value) for reader in readers)
        if not is_absorbed or call.operator in _SUMS or y.value in self._plan.read or _length(chain) > self.most_work:
            return True
        # For a reader in another pass, the chain's inputs would be kept in its place.
        is_local = all(stage_of(reader.node) == stage for reader in readers)
        is_costly = is_local and stage == "backward" and any(inner.operator in _COSTLY for inner in chain.work)
        if len(readers) > 1 and (is_costly or _length(chain) > _LONGEST_REPEAT):
            return True
        return self.is_dearer_than_memory(y, chain, len(readers), FLOAT.itemsize, slack=is_local and len(readers) == 2)


def _length(chain: Chain) -> int:
    return sum(2 if call.operator == "Pow" else 1 for call in chain.work)


def _extent(call: Call) -> tuple[int | None, ...] | None:
    """The shape that the call works through."""
    return dims_of(call.node.inputs[0] if call.operator in _SUMS else call.node.outputs[0])


def _is_fusible(call: Call) -> bool:
    is_accumulation = stage_of(call.node) == "accumulate" and call.operator in ("Mul", "Add", "Where")
    if (
        not (is_accumulation or stage_of(call.node) in _STAGES)
        or (dims := _extent(call)) is None
        or len(dims) > MOST_AXES
    ):
        return False
    if not (None in dims and len(dims) > 1) and math.prod(size or 1 for size in dims) < _FEWEST_ELEMENTS:
        return False
    if call.operator in ("Pow", *_SUMS):  # the runtime's own powers are quicker
        return call.outputs[0].dtype == FLOAT and bool(_small_power(call) or _kept_axes(call))
    return operation_of(call.node) is not None and call.operator != "Identity"


def _small_power(call: Call) -> int | None:
    exponent = number_of(call.node.inputs[1]) if call.operator == "Pow" else None
    return int(exponent) if exponent is not None and exponent in (2, 3) else None


def _kept_axes(call: Call) -> tuple[int, int] | None:
    """Where they start and end, if the call is a sum or a mean and the axes that it keeps are neighbours."""
    if call.operator not in _SUMS or not (axes := reduced_axes(call)):
        return None
    kept = [axis for axis in range(len(_extent(call) or ())) if axis not in axes]
    first, end = (kept[0], kept[-1] + 1) if kept else (0, 0)
    return (first, end) if end - first == len(kept) else None


def _operands(call: Call) -> list[Tensor]:
    return [x for x in call.inputs[: 1 if call.operator in ("Pow", *_SUMS) else None] if x is not None]


def _program(calls: Sequence[Call], inputs: Sequence[Tensor]) -> list[int]:
    numbers = {x: index for index, x in enumerate(inputs)}
    instructions: list[list[int]] = []

    def emit(operation: str, *operands: int) -> int:
        instructions.append([OPERATIONS.index(operation), *operands, 0, 0][:4])
        return len(inputs) + len(instructions) - 1

    for call in calls:
        operands = [numbers[x] for x in _operands(call)]
        result = operands[0]  # which is all that a Cast of a truth value does
        for _ in range((_small_power(call) or 1) - 1):
            result = emit("Mul", result, operands[0])
        if (operation := operation_of(call.node)) not in (None, "Identity", "Pow"):
            result = emit(operation or "", *operands)
        numbers[call.outputs[0]] = result
    return [number for instruction in instructions for number in instruction]

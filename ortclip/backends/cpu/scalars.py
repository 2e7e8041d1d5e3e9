"""One kernel for a step's arithmetic on single numbers. The runtime's cost per node far exceeds such work."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeGuard

import onnx_ir as ir

from ortclip.fusion.patterns.nodes import dims_of, scalars_joined_in
from ortclip.fusion.plan import Plan, Unit, inputs_of
from ortclip.fusion.regions import Region, stage_of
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


class Scalars(Region):
    pass


def add_scalar_kernels(plan: Plan) -> None:
    """A group is the scalar nodes behind equally many detours through other units, so no group waits for itself."""
    units = plan.units()
    operands: dict[Unit | None, list[ir.Value]] = {
        node: values for node in units if isinstance(node, ir.Node) and (values := _scalar_operands(node))
    }
    detours: dict[Unit | None, int] = {}
    groups, wanted = defaultdict(list), set(plan.op.graph.outputs)
    for unit in units:
        sources, leaves = {x: plan.unit_making(x) for x in operands.get(unit) or inputs_of(unit)}, unit not in operands
        detours[unit] = max((detours.get(x, 0) + (leaves and x in operands) for x in sources.values()), default=0)
        wanted.update(x for x, maker in sources.items() if maker in operands and detours[maker] < detours[unit])
        if isinstance(unit, ir.Node) and not leaves:
            groups[detours[unit]].append(unit)
    for nodes in (nodes for nodes in groups.values() if len(nodes) > 1):
        results = dict.fromkeys(node.outputs[0] for node in nodes)
        inputs = list(dict.fromkeys(x for node in nodes for x in operands[node] if x not in results))
        program, places = Program(len(inputs)), {value: index for index, value in enumerate(inputs)}
        for node, y in zip(nodes, results, strict=True):
            places[y] = program.apply(node.op_type, y.dtype, *(places[x] for x in operands[node]))
        outputs = [y for y in results if y in wanted]
        plan.add(
            Scalars(
                nodes=nodes,
                inputs=inputs,
                outputs=outputs,
                settings=[*program.table, *map(places.__getitem__, outputs)],
            )
        )


def can_compute(op_type: str, result: ir.DataType | None, operands: Iterable[ir.DataType | None]) -> bool:
    if op_type == "Cast" and result not in _REAL:
        return False
    operation = "Cast" if op_type == "Identity" else (_MIRRORED | _FOLDED).get(op_type, op_type)
    return operation in OPERATIONS and result in TYPES and all(dtype in OPERATIONS[operation] for dtype in operands)


def _is_scalar(value: ir.Value | None) -> TypeGuard[ir.Value]:
    return value is not None and isinstance(value.type, ir.TensorType) and dims_of(value) == ()


def _scalar_operands(node: ir.Node) -> list[ir.Value]:
    """None, unless the kernel can stand in for the node. A sum reads the scalars that its vector was joined from."""
    # The runtime folds the sizes that a model computes, and other gains follow from that.
    if node.domain or stage_of(node) in ("", "forward") or not _is_scalar(node.outputs[0]):
        return []
    inputs = scalars_joined_in(node.inputs[0]) if node.op_type == "ReduceSum" else node.inputs
    operands = list(filter(_is_scalar, inputs))
    fits = can_compute(node.op_type, node.outputs[0].dtype, (x.dtype for x in operands))
    return operands if fits and len(operands) == len(inputs) else []

"""Which values lie in memory as bfloat16: those that are exact in it, and that only kernels write and read."""

from collections import defaultdict

import onnx_ir as ir

from ortclip.backends.cpu.lowering import MOVES, exact_in
from ortclip.fusion.canonical.trace import volume
from ortclip.fusion.patterns.nodes import is_a
from ortclip.fusion.plan import Plan, Unit, inputs_of
from ortclip.fusion.regions import Region
from ortclip.graph.tensor import BFLOAT16
from ortclip.iterables import reachable


def store_in_bfloat16(plan: Plan) -> None:
    """This changes the types of the plan's values, so it comes last."""
    exact = {y.value for call in plan.op.calls for y in call.outputs if exact_in(y) == BFLOAT16 and volume(y) != 1}
    readers: dict[ir.Value, list[Unit]] = defaultdict(list)
    for unit in plan.units() if exact else ():
        for value in inputs_of(unit):
            readers[value].append(unit)

    def moved(x: ir.Value) -> list[ir.Value]:
        return [y for unit in readers[x] if isinstance(unit, ir.Node) and is_a(unit, *MOVES) for y in unit.outputs]

    def can_read(unit: Unit, x: ir.Value) -> bool:
        return x in unit.narrowable if isinstance(unit, Region) else is_a(unit, *MOVES, "Shape")

    for y in (y for region in plan.regions for y in region.outputs if y in exact and y in region.narrowable):
        copies = reachable([y], moved)
        if all(not x.is_graph_output() and all(can_read(unit, x) for unit in readers[x]) for x in copies):
            for x in copies:
                x.type = ir.TensorType(BFLOAT16)

"""Keeps the reports of the last steps on the device, so that the host fetches them when it likes, in one copy."""

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.format.signature import NEXT, PREFIX
from ortclip.graph.tensor import FLOAT, INT64

# The newest step is in row 0. The host must fetch at least this often.
DEPTH = 64
HISTORY, RUNS = PREFIX + "trainer/history", PREFIX + "trainer/runs"


def add_history(model: ir.Model, outputs: list[str]) -> dict[str, Array]:
    """Gives these scalar outputs a column each, and returns the state that this takes. No checkpoint holds it."""
    graph, tape = model.graph, ir.tape.Tape(model.graph)
    by_name = {value.name: value for value in graph.outputs}

    def add(operator: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        name = f"{HISTORY}/{operator}_{len(graph)}"
        result = tape.op(operator, inputs, attributes, name=name)  # type: ignore[arg-type]
        result.name = name
        return result

    def constant(*numbers: int) -> ir.Value:
        return add("Constant", value=ir.tensor(np.array(numbers, np.int64)))

    history, runs = ir.val(HISTORY, FLOAT, [DEPTH, len(outputs)]), ir.val(RUNS, INT64, [1])
    graph.inputs.extend([history, runs])
    cell = constant(1, 1)
    row = add("Concat", *(add("Reshape", add("Cast", by_name[n], to=int(FLOAT)), cell) for n in outputs), axis=1)
    shifted = add("Concat", row, add("Slice", history, constant(0), constant(DEPTH - 1), constant(0)), axis=0)
    for old, new in ((history, shifted), (runs, add("Add", runs, constant(1)))):
        new.name, new.type, new.shape = f"{old.name}{NEXT}", old.type, old.shape
        graph.outputs.append(new)
    return {HISTORY: np.zeros((DEPTH, len(outputs)), np.float32), RUNS: np.zeros(1, np.int64)}

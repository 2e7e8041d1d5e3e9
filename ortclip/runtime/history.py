"""Keeps the reports of the last steps on the device, so that the host fetches them when it likes, in one copy."""

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.format.signature import NEXT, PREFIX
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import FLOAT, INT64

# The newest step is in row 0. The host must fetch at least this often.
DEPTH = 64
HISTORY, RUNS = PREFIX + "trainer/history", PREFIX + "trainer/runs"


def add_history(model: ir.Model, outputs: list[str]) -> dict[str, Array]:
    """Gives these scalar outputs a column each, and returns the state that this takes. No checkpoint holds it."""
    edit, by_name = Editor(model), {value.name: value for value in model.graph.outputs}
    history, runs = edit.input(HISTORY, FLOAT, [DEPTH, len(outputs)]), edit.input(RUNS, INT64, [1])
    with edit.before(None, HISTORY, "history"):
        cells = (edit.Reshape(edit.Cast(by_name[name], to=int(FLOAT)), [1, 1]) for name in outputs)
        shifted = edit.Concat(edit.Concat(*cells, axis=1), edit.Slice(history, [0], [DEPTH - 1], [0]), axis=0)
        edit.output(HISTORY + NEXT, shifted, history)
        edit.output(RUNS + NEXT, edit.Add(runs, [1]), runs)
    return {HISTORY: np.zeros((DEPTH, len(outputs)), np.float32), RUNS: np.zeros(1, np.int64)}

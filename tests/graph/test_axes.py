"""The table of axes, held to what the runtime computes."""

import numpy as np
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose

from ortclip.graph.axes import axes_after, inputs_along
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import FLOAT
from tests.support import infer, normal

SHAPE = (2, 3, 4, 5)
# Each formula, the axes of its result whose positions it treats apart, and where the input's second axis goes.
CASES = {
    "Transpose": (lambda op, x: op.Transpose(x, perm=[3, 0, 1, 2]), [0, 1, 2, 3], [2]),
    "Reshape": (lambda op, x: op.Reshape(x, [2, 3, 20]), [0, 1], [1]),
    "Softmax": (lambda op, x: op.Softmax(x, axis=1), [0, 2, 3], [1]),
    "ReduceSum": (lambda op, x: op.ReduceSum(x, [0], keepdims=0), [0, 1, 2], [0]),
    "ReduceMean": (lambda op, x: op.ReduceMean(x, [1]), [0, 2, 3], []),
    "CumSum": (lambda op, x: op.CumSum(x, 2), [0, 1, 3], [1]),
    "Pad": (lambda op, x: op.Pad(x, [0, 1, 0, 0, 0, 0, 0, 0]), [0, 2, 3], [1]),
    "Slice": (lambda op, x: op.Slice(x, [1], [3], [3]), [0, 1, 2], [1]),
    "Gather": (lambda op, x: op.Gather(x, 1, axis=0), [0, 1, 2], [0]),
    "MatMul": (lambda op, x: op.MatMul(x, normal(5, 6)), [0, 1, 2], [1]),
    "Conv": (lambda op, x: op.Conv(x, normal(3, 3, 2, 2)), [0], []),
    "LayerNormalization": (lambda op, x: op.LayerNormalization(x, normal(5)), [0, 1, 2], [1]),
    "BatchNormalization": (lambda op, x: op.BatchNormalization(x, *[np.ones(3, np.float32)] * 4), [], [1]),
}


@pytest.mark.parametrize(("formula", "apart", "second"), CASES.values(), ids=CASES)
def test_positions_that_are_treated_apart_can_be_permuted(formula, apart, second):
    op = Builder()
    y = op.output("y", formula(op, op.input("x", FLOAT, SHAPE)))
    model, x = ir.to_proto(ir.Model(op.graph, ir_version=10)), normal(*SHAPE)
    found = {axis: along[0] for axis in range(y.rank) if 0 in (along := inputs_along(y.producer, axis))}
    assert list(found) == apart and axes_after(y.producer, 0, 1) == second
    for axis, own in found.items():
        assert_allclose(infer(model, x=np.roll(x, 1, own))["y"], np.roll(infer(model, x=x)["y"], 1, axis), atol=1e-5)

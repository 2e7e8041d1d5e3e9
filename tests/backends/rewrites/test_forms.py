"""Each rewrite of one operator, against the runtime's own kernel for the original."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortclip.backends.registry import BACKENDS
from ortclip.graph.builder import Builder
from ortclip.graph.dims import symbol
from ortclip.graph.io import to_proto
from tests.support import infer, normal, parse

TIED = np.round(normal(2, 3, 7, 6))
ODD = np.float32([1, np.nan, np.inf, -np.inf, -2])
KERNEL = normal(3, 2, 3, 3)


def pool(**attributes):
    return "web", "MaxPool", [TIED], {"kernel_shape": [3, 2], **attributes}


def mean(**attributes):
    return "rocm", "AveragePool", [TIED], {"kernel_shape": [3, 2], **attributes}


CASES = {
    "mean uneven": mean(pads=[1, 0, 2, 1], strides=[2, 1]),
    "mean uneven with pads": mean(pads=[1, 0, 2, 1], count_include_pad=1),
    "mean dilated": mean(dilations=[2, 3], pads=[1, 1, 1, 1], strides=[1, 2]),
    "mean ceil": mean(strides=[3, 2], ceil_mode=1, pads=[1, 0, 1, 0]),
    "mean ceil with pads": mean(
        strides=[3, 2], ceil_mode=1, pads=[1, 0, 1, 0], kernel_shape=[4, 3], count_include_pad=1
    ),
    "mean upper": mean(auto_pad="SAME_UPPER", strides=[2, 1]),
    "mean lower": mean(auto_pad="SAME_LOWER", strides=[2, 1], count_include_pad=1),
    "cuda pool dilated": ("cuda", *pool(dilations=[2, 3], pads=[1, 1, 1, 1])[1:]),
    "cuda pool dilated ceil": ("cuda", *pool(dilations=[2, 2], pads=[1, 1, 1, 0], strides=[3, 2], ceil_mode=1)[1:]),
    "size": ("cuda", "Size", [TIED], {}),
    "size of a scalar": ("cuda", "Size", [np.float32(3)], {}),
    "many": ("cuda", "Concat", [TIED + i for i in range(65)], {"axis": -2}),
    "matrix by batch": ("cuda", "MatMul", [normal(4, 7), TIED], {}),
    "vector by batch": ("cuda", "MatMul", [normal(7), TIED], {}),
    "batch by batch": ("cuda", "MatMul", [normal(5, 2, 1, 4, 7), TIED], {}),
    "pool": pool(),
    "pool padded": pool(strides=[2, 2], pads=[1, 0, 2, 1]),
    "pool ceil": pool(strides=[3, 2], ceil_mode=1),
    "pool dilated": pool(dilations=[2, 3], pads=[1, 1, 1, 1]),
    "pool upper": pool(auto_pad="SAME_UPPER", strides=[2, 1]),
    "pool lower": pool(auto_pad="SAME_LOWER", strides=[2, 1]),
    "pool 1-d": ("migraphx", "MaxPool", [TIED[0]], {"kernel_shape": [2]}),
    "pool 3-d": ("migraphx", "MaxPool", [TIED[None]], {"kernel_shape": [2, 2, 2]}),
    "uneven": (
        "cuda",
        "ConvTranspose",
        [TIED, KERNEL],
        {"pads": [0, 2, 1, 1], "strides": [2, 2], "output_padding": [1, 0]},
    ),
    "clip": ("cuda", "Clip", [ODD, np.float32(-1), np.float32(0.5)], {}),
    "nan": ("migraphx", "IsNaN", [ODD], {}),
    "inf": ("migraphx", "IsInf", [ODD], {}),
    "negative inf": ("rocm", "IsInf", [ODD], {"detect_positive": 0}),
    "pad axes": ("migraphx", "Pad", [TIED, [1, 2, 3, 0], None, [-1, 1]], {"mode": "reflect"}),
    "pad labels": ("cuda", "Pad", [np.array([2**40 + 1, 5]), [0, 1], -100], {}),
    "gelu": ("rocm", "Gelu", [normal(9)], {}),
    "gelu tanh": ("rocm", "Gelu", [normal(9)], {"approximate": "tanh"}),
    "grid": ("rocm", "GridSample", [TIED, normal(2, 2, 2, 2)], {"mode": "cubic"}),
    "double sum": ("rocm", "ReduceSum", [np.float64(normal(2, 3, 4))], {"keepdims": 0}),
    "double scalar": ("rocm", "ReduceSum", [np.float64(3)], {"keepdims": 0}),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_other_form_gives_the_same(case, dynamic):
    target, operator, operands, attributes = CASES[case]
    op, feeds = Builder(), {}

    def fed(array):
        feeds[name := f"x{len(feeds)}"] = np.asarray(array)
        dims = [symbol() if dynamic and len(feeds) == 1 else size for size in array.shape]
        return op.input(name, ir.DataType.from_numpy(array.dtype), dims)

    inputs = [fed(x) if isinstance(x, np.ndarray | np.generic) else x for x in operands]
    results = op.emit(operator, inputs, attributes, 2 if operator == "MaxPool" else 1)
    for index, result in enumerate(results):
        op.output(f"y{index}", result)
    model = ir.Model(op.graph, ir_version=10)
    expected, original = infer(to_proto(model), **feeds), results[0].producer.node
    BACKENDS[target].adapt(model, replayed=True)
    assert original.graph is None
    onnx.checker.check_model(to_proto(model), full_check=True)
    for name, actual in infer(to_proto(model), **feeds).items():
        exact = actual.dtype.kind != "f"
        np.testing.assert_allclose(
            actual, expected[name], rtol=0 if exact else 1e-5, atol=0 if exact else 1e-6, strict=True
        )


def test_an_uneven_split_becomes_slices():
    text = "g (float[2, 6] x) => (float[2, 1] a, float[2, 5] b) { a, b = Split <axis = -1> (x, sizes) }"
    model, x = ir.from_proto(parse(text, sizes=[1, 5])), normal(2, 6)
    BACKENDS["cuda"].adapt(model)
    parts = infer(to_proto(model), x=x)
    assert "Split" not in {node.op_type for node in model.graph}
    assert np.array_equal(parts["a"], x[:, :1]) and np.array_equal(parts["b"], x[:, 1:])

"""Graphs and values that a kernel's random trial would not meet, or could not be run on."""

import numpy as np
import pytest

import ortclip
from tests.support import normal, parse

pytestmark = pytest.mark.usefixtures("cuda")

# The inputs beside x[batch, n, 4], nodes that make h, and their values.
CASES = {
    "a short table of positions": (
        "",
        "s = Shape(x)  n = Gather(s, one)  r = Range(zero, n, one)  p = Gather(table, r)  h = Add(x, p)",
        {},
    ),
    "a table's first rows, for a length without a name": (
        "",
        """joined = Concat<axis=1>(x, x)  n = Shape<start=1, end=2>(joined)  p = Slice(table, first, n, first)
           sum = Add(joined, p)  mean = ReduceMean(sum, along)  h = Add(x, mean)""",
        {},
    ),
    "a lookup by two indices": (", int64[1, 2] i", "p = GatherND(cube, i)  h = Add(x, p)", {"i": np.array([[7, 2]])}),
    "no keys": (
        ", float[batch, 4, m] k, float[batch, m, 4] v",
        "q = Mul(x, w)  s = MatMul(q, k)  p = Softmax(s)  a = MatMul(p, v)  h = Add(a, x)",
        {"k": normal(2, 4, 0), "v": normal(2, 0, 4)},
    ),
    "integer quotients and remainders": (
        ", int32[4] i, int32[4] j",
        """q = Div(i, j)  r = Mod(i, j)  a = Cast<to=1>(q)  b = Cast<to=1>(r)  c = Cast<to=1>(j)
           share = Div(b, c)  both = Add(a, share)  h = Add(x, both)""",
        {"i": np.int32([1500000000, -7, 7, -7]), "j": np.int32([2000000011, 2, -3, -5])},
    ),
    "whole powers": (
        ", float[4] base, float[4] exponent",
        "p = Pow(base, exponent)  f = Floor(p)  h = Add(x, f)",
        {"base": np.float32([2, -3, 7, 0]), "exponent": np.float32([3, 3, 2, 0])},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_agree_with_the_portable_step(name):
    inputs, nodes, values = CASES[name]
    graph = f"""g (float[batch, n, 4] x {inputs}) => (float y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}, int64[1] along = {{1}}> {{
        {nodes}  z = Mul(h, w)  squares = Mul(z, z)  y = ReduceMean<keepdims=0>(squares)
    }}"""
    model = parse(graph, w=normal(4), table=normal(20, 4, seed=1), cube=normal(20, 3, 4, seed=2))
    step, batch = ortclip.transform(model, loss="y", train="w"), {"x": normal(2, 5, 4), **values}
    actual, expected = (ortclip.Trainer(step, where, fused=where == "cuda").step(batch) for where in ("cuda", "cpu"))
    assert actual.updated
    np.testing.assert_allclose([actual.loss, actual.grad_norm], [expected.loss, expected.grad_norm], rtol=1e-5)

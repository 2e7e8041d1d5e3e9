import numpy as np
import pytest
from numpy.testing import assert_allclose

import ortclip
from tests.support import normal, parse

CELL = "p = MatMul(s, w)  q = Add(p, row)  gate = Sigmoid(q)  t = Tanh(q)  kept = Mul(gate, s)  next = Add(kept, t)"
LOOPS = {
    "Loop": f"""last, all = Loop(steps, on, h) <body = cell (int64 i, bool go, s) => (still, next, out) {{
        still = Identity(go)  row = Gather<axis=1>(x, i)  {CELL}  out = Sin(next)
    }}>""",
    "Scan": f"""last, all = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[1], body = cell (s, row) => (next, out) {{
        {CELL}  out = Sin(next)
    }}>""",
    "nested": f"""last, all = Loop(steps, on, h) <body = outer (int64 i, bool go, u) => (still, v, out) {{
        still = Identity(go)  row = Gather<axis=1>(x, i)
        v = Loop(i, on, u) <body = cell (int64 j, bool g, s) => (more, next) {{ more = Identity(g)  {CELL} }}>
        out = Sin(v)
    }}>""",
}


def recurrent_step(kind):
    graph = f"""g (float[batch, time, 6] x, float[batch, 6] h) => (float[batch, 6] y)
        <bool on = {{1}}, int64 one = {{1}}, int64[1] first = {{0}}> {{
        sizes = Shape(x)  steps = Gather(sizes, one)  {LOOPS[kind]}
        sum = ReduceSum<keepdims=0>(all, first)  y = Add(sum, last)
    }}"""
    return ortclip.transform(parse(graph, w=normal(6, 6, scale=0.4)), loss="mse", optimizer=ortclip.SGD(lr=0.1))


def operators_in_bodies(trainer):
    graph = trainer._bound.session.model.graph
    return {node.op_type for body in graph.subgraphs() for node in body}


def assert_follows_the_portable_step(trainer, step):
    portable = ortclip.Trainer(step, "cpu", fused=False)
    for rows, time in [(5, 3), (2, 1)]:
        batch = {"x": normal(rows, time, 6), "h": normal(rows, 6, seed=1), "labels": np.ones((rows, 6), np.float32)}
        assert trainer.step(batch).loss == pytest.approx(portable.step(batch).loss, rel=1e-5)
    assert_allclose(trainer.weights()["w"], portable.weights()["w"], atol=1e-6)


@pytest.mark.parametrize("kind", LOOPS)
def test_a_body_has_kernels_in_both_passes(kind):
    trainer = ortclip.Trainer(step := recurrent_step(kind), "cpu", fused=True)
    ran = operators_in_bodies(trainer)
    assert {"FusedMatMul", "Elementwise"} <= ran and not {"MatMul", "Gemm"} & ran
    assert_follows_the_portable_step(trainer, step)

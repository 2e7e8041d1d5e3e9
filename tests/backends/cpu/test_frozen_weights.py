import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ortclip
from ortclip.graph import io
from tests.backends.cpu.comparison import opened
from tests.support import normal, parse

TIED = """g (int64[n, t] ids) => (float[n, t, 1100] y) {
    rows = Gather(table, ids)  m = MatMul(rows, frozen)  h = Mul(m, gain)
    turned = Transpose(table)  y = MatMul(h, turned)
}"""


@pytest.fixture
def tied(tmp_path, monkeypatch):
    monkeypatch.setattr(io, "_LEAST_STREAMED_BYTES", 0)
    model = parse(TIED, table=normal(1100, 130, scale=0.1), frozen=normal(130, 130, seed=1), gain=normal(130, seed=2))
    ortclip.transform(model, loss="cross_entropy", train="gain").save(tmp_path / "step.onnx")
    return tmp_path / "step.onnx"


def test_the_kernels_read_the_steps_own_arrays(tied):
    step = ortclip.Step.load(tied)
    session = ortclip.Trainer(step, "cpu", fused=True)._bound.session
    for name in ("table", "frozen"):
        assert session.model.graph.initializers[name] in session.added.read_in_place
        assert (
            session.runtime.lent[name].data_ptr() == step.model.graph.initializers[name].const_value.numpy().ctypes.data
        )


def test_they_outlive_the_step_and_its_file(tied):
    fused, portable = (ortclip.Trainer(tied, "cpu", fused=choice) for choice in (True, False))
    tied.write_bytes(b"")
    gc.collect()
    batch = dict(zip(("ids", "labels"), np.random.default_rng(0).integers(1100, size=(2, 3, 5)), strict=True))
    for _ in range(2):
        actual, expected = fused.step(batch), portable.step(batch)
        assert_allclose([actual.loss, actual.grad_norm], [expected.loss, expected.grad_norm], rtol=1e-5)


def test_a_weight_that_the_runtime_turns_under_its_own_name_is_not_read_in_place():
    x, w = normal(150, 150), normal(150, 150, seed=1)
    graph = "g (float[150, 150] x) => (float[150, 150] y) { t = Transpose(x)  m = Max(t, w)  y = Transpose(m) }"
    assert_allclose(opened(parse(graph, w=w)).run({"x": x})[0], np.maximum(x, w.T))

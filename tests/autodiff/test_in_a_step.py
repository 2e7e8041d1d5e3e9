"""Backward passes that hold control flow, inside a whole training step in every precision."""

import numpy as np
import onnx
import pytest

import ortclip
from tests.autodiff.harness import parsed, run

BODIES = {
    "LSTM": "p = MatMul(x, a)  s, h = LSTM<hidden_size=2>(p, w, w)  r = MatMul(h, a)",
    "If": """m = ReduceSum<keepdims=0>(x)  z = Constant<value_float=0.0>()  c = Greater(m, z)
        r = If(c) <then_branch = t () => (u) { p = MatMul(x, a)  q = Relu(p)  u = MatMul(q, a) },
                   else_branch = f () => (v) { v = Neg(x) }>""",
    "sequence": "p = MatMul(x, a)  s = SplitToSequence(p)  j = ConcatFromSequence<axis=1>(s)  r = MatMul(j, a)",
}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("bf16", 4e-2)])
@pytest.mark.parametrize("name", BODIES)
def test_the_step_has_the_norm_that_differences_give(name, precision, tolerance):
    random = np.random.default_rng(0)
    model = parsed(f"g (float[t, b, 2] x) => (float loss) {{ {BODIES[name]}  loss = ReduceSumSquare<keepdims=0>(r) }}")
    weights = {"a": random.uniform(0.3, 1, (2, 2)), "w": random.standard_normal((1, 8, 2))}
    weights = {key: np.float32(array) for key, array in weights.items() if key == "a" or name == "LSTM"}
    batch = {"x": np.float32(random.uniform(0.1, 1, (3, 2, 2)))}

    def with_weights(changes):
        del model.graph.initializer[:]
        model.graph.initializer.extend(onnx.numpy_helper.from_array(a, key) for key, a in (weights | changes).items())
        return model

    def slope(key, unit, step=2**-6):
        losses = [run(with_weights({key: weights[key] + k * step * unit}), batch)[0] for k in (2, 1, -1, -2)]
        return np.dot([-1, 8, -8, 1], losses) / (12 * step)

    slopes = [slope(key, u.reshape(a.shape)) for key, a in weights.items() for u in np.eye(a.size, dtype=np.float32)]
    step = ortclip.transform(with_weights({}), precision=precision, loss_scale=None)
    report = ortclip.Trainer(step, provider="cpu").step(batch)
    assert report.grad_norm == pytest.approx(np.linalg.norm(slopes), rel=tolerance)

"""Random numbers from the state's counter. The bounds are five standard deviations, or p = 1e-6."""

import numpy as np
import onnx_ir as ir
import pytest
from scipy import stats

import ortclip
from ortclip.backends.registry import BACKENDS
from ortclip.backends.rewrites.randomness import COUNTER
from ortclip.graph.io import to_proto
from tests.support import infer, normal, parse, same_bits

SIDE = 300


def draw(nodes, count=0, fill=1):
    graph = f"g (float[{SIDE}, {SIDE}] x) => (float[{SIDE}, {SIDE}] a, float[{SIDE}, {SIDE}] b) {{ {nodes} }}"
    model = ir.from_proto(parse(graph, rate=np.float32(0.3), on=np.True_))
    for node in model.graph:
        node.outputs[0].dtype = ir.DataType.FLOAT
    assert BACKENDS["migraphx"].adapt(model) == {COUNTER: 0}
    results = infer(to_proto(model), x=np.full((SIDE, SIDE), fill, np.float32), **{COUNTER: np.array(count)})
    assert results[COUNTER + ".next"] == count + 1
    return results["a"], results["b"]


@pytest.mark.parametrize("count", [0, 1, 2**40])
def test_uniform_numbers_are_independent_across_places_nodes_and_steps(count):
    nodes = "a = RandomUniformLike(x) b = RandomUniformLike(x)"
    (a, b), (later, _) = draw(nodes, count), draw(nodes, count + 1)
    assert a.min() >= 0 and a.max() < 1 and stats.kstest(a.ravel(), "uniform").pvalue > 1e-6
    for other in (b, later, np.roll(a, 1, 0), np.roll(a, 1, 1), np.roll(later, -1, 1), np.roll(a, (1, 1), (0, 1))):
        pairs = np.histogram2d(a.ravel(), other.ravel(), bins=10, range=[(0, 1), (0, 1)])[0]
        assert stats.chisquare(pairs.ravel()).pvalue > 1e-6
    # Any structure by rows or columns would show as a singular value beyond the edge of a random matrix's.
    assert np.linalg.norm((a - 0.5) * 12**0.5, 2) < 2.1 * SIDE**0.5


def test_the_distributions():
    dropped, chosen = draw("a = Dropout(x, rate, on) b = Bernoulli(x)", fill=0.2)
    assert set(np.unique(dropped)) == {0, np.float32(0.2) * (1 / (1 - np.float32(0.3)))}
    assert abs((dropped == 0).mean() - 0.3) < 2.5 / SIDE and abs(chosen.mean() - 0.2) < 2.5 / SIDE
    bell, flat = draw(
        f"a = RandomNormalLike <mean = 1.0, scale = 2.0> (x) "
        f"b = RandomUniform <low = -1.0, high = 3.0, shape = [{SIDE}, {SIDE}]> ()"
    )
    assert stats.kstest(bell.ravel(), "norm", (1, 2)).pvalue > 1e-6
    assert stats.kstest(flat.ravel(), "uniform", (-1, 4)).pvalue > 1e-6


@pytest.mark.parametrize("target", ["migraphx", "cuda"])
def test_a_step_draws_fresh_masks_uses_them_backwards_and_resumes(target, tmp_path):
    graph = (
        "g (float[n, 64] x) => (float y) { h = Mul(x, w) d = Dropout(h, rate, on) y = ReduceSum <keepdims = 0> (d) }"
    )
    model = parse(graph, w=normal(64), rate=np.float32(0.5), on=np.True_)
    step = ortclip.transform(model, optimizer=ortclip.SGD(lr=1), max_norm=None, target=target, shapes={"n": 1})
    assert "Dropout" not in {node.op_type for node in step.model.graph}
    trainer, batch, masks = ortclip.Trainer(step, "cpu"), {"x": np.ones((1, 64), np.float32)}, set()
    for _ in range(4):
        before = trainer.weights()["w"]
        loss = trainer.step(batch).loss
        gradient = np.round(before - trainer.weights()["w"])
        assert set(gradient) == {0, 2} and loss == pytest.approx(gradient @ before, abs=1e-3)
        masks.add(gradient.tobytes())
    assert len(masks) == 4
    trainer.save(tmp_path / "run.safetensors")
    (resumed := ortclip.Trainer(step, "cpu")).load(tmp_path / "run.safetensors")
    assert resumed.step(batch) == trainer.step(batch) and same_bits(resumed.state(), trainer.state())

"""Each mean in a sum of losses is weighed by its own count, so small batches add up to the large one."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import ortclip
from ortclip import Loss
from tests.support import normal, parse, relative_error

WEIGHTS = {"w": normal(4, 5, seed=1), "u": normal(5, 3, seed=2), "v": normal(5, 3, seed=3)}
HEADS = "z = MatMul(x, w)  h = Tanh(z)  a = MatMul(h, u)  b = MatMul(h, v)"
TWO_HEADS = f"g (float[batch, 4] x) => (float[batch, 3] a, float[batch, 3] b) {{ {HEADS} }}"
OWN_SUM = f"""g (float[batch, 4] x, int64[batch] first, int64[batch] second, float[batch, 3] wanted) => (float loss)
    <float half = {{0.5}}, int64 zero = {{0}}, int64[1] last = {{-1}}> {{ {HEADS}
    one = SoftmaxCrossEntropyLoss<ignore_index = -100>(a, first)
    known = GreaterOrEqual(second, zero)  mask = Cast<to = 1>(known)  safe = Max(second, zero)
    each = SoftmaxCrossEntropyLoss<reduction = "none">(b, safe)  kept = Mul(each, mask)
    summed = ReduceSum<keepdims = 0>(kept)  count = ReduceSum<keepdims = 0>(mask)  two = Div(summed, count)
    error = Sub(b, wanted)  squares = Mul(error, error)  three = ReduceMean<keepdims = 0>(squares)
    less = Mul(half, two)  both = Add(one, less)  loss = Add(both, three) }}"""
THREE = [
    Loss("cross_entropy", output="a", labels="first"),
    Loss("cross_entropy", output="b", labels="second", weight=0.5),
    Loss("mse", output="b", labels="wanted"),
]
ALL = {
    "x": normal(9, 4),
    "first": np.array([0, 1, 2, 0, -100, -100, 1, -100, -100]),
    "second": np.array([-100, -100, -100, 1, 2, 0, -100, 1, 1]),
    "wanted": normal(9, 3, seed=4),
}
# The first has no label of the second kind, and the last none of the first.
BATCHES = [{name: x[rows] for name, x in ALL.items()} for rows in (slice(3), slice(3, 7), slice(7, 9))]


def in_pytorch():
    weights = {name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in WEIGHTS.items()}
    x, first, second, wanted = map(torch.tensor, ALL.values())
    h = (x.double() @ weights["w"]).tanh()
    a, b = h @ weights["u"], h @ weights["v"]
    loss = functional.cross_entropy(a, first) + 0.5 * functional.cross_entropy(b, second) + (b - wanted).square().mean()
    loss.backward()
    return loss.item(), {name: weight.grad.numpy() for name, weight in weights.items()}


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"accumulate": 5}, {"accumulate": 3, "recompute": 2}])
@pytest.mark.parametrize(("graph", "loss"), [(TWO_HEADS, THREE), (OWN_SUM, None)], ids=["listed", "in the graph"])
def test_small_batches_add_up_to_the_large_one(graph, loss, options, fused):
    model = parse(graph, **WEIGHTS)
    step = ortclip.transform(model, loss=loss, optimizer=ortclip.SGD(lr=1), max_norm=None, **options)
    trainer, (expected, gradients) = ortclip.Trainer(step, "cpu", fused=fused), in_pytorch()
    assert trainer.evaluate(BATCHES).loss == pytest.approx(expected, rel=1e-5)
    ortclip.train(trainer, BATCHES)
    assert all(relative_error(WEIGHTS[name] - x, gradients[name]) < 1e-5 for name, x in trainer.weights().items())


def test_the_audit_follows_every_term():
    step = ortclip.transform(parse(TWO_HEADS, **WEIGHTS), loss=THREE, accumulate=2)
    assert len(step.signature.cut.terms) == 3
    assert [finding["faults"] for finding in ortclip.inspect(step).to_json()["audit"]] == [[]] * 8


@pytest.mark.parametrize(
    "losses",
    [
        [Loss("cross_entropy", output="a"), Loss("cross_entropy", output="b", label_smoothing=0.1)],
        [Loss("mse", output="a"), Loss("distillation", output="b", labels="teacher")],
    ],
    ids=["the same labels", "rows"],
)
def test_counts_in_proportion_share_one_backward_pass(losses):
    step = ortclip.transform(parse(TWO_HEADS, **WEIGHTS), loss=losses, accumulate=2)
    assert not step.signature.cut.terms

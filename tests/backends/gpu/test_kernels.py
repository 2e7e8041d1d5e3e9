"""Single kernels, at sizes of several tiles, against PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ortclip
from tests.support import normal, parse

pytestmark = pytest.mark.usefixtures("cuda")


def gradients_of(model, batch, **options):
    """With plain SGD at a rate of 1, a weight moves by its gradient."""
    step = ortclip.transform(model, optimizer=ortclip.SGD(lr=1), max_norm=None, loss_scale=None, train="*", **options)
    trainer = ortclip.Trainer(step, "cuda", fused=True)
    loss = trainer.step(batch).loss
    return loss, {name: step.state[name] - w for name, w in trainer.weights().items()}


def assert_same(actual, loss, weights):
    loss.backward()
    assert actual[0] == pytest.approx(loss.item(), rel=1e-5)
    for name, w in weights.items():
        assert_allclose(actual[1][name], w.grad, atol=2e-6, rtol=1e-4, err_msg=name)


def tensors(arrays):
    return {name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in arrays.items()}


@pytest.mark.parametrize("hidden", [-3e38, pytest.param(-np.inf, marks=pytest.mark.slow)])
def test_causal_attention_skips_tiles_and_spreads_over_a_row_that_sees_nothing(hidden):
    """The text is padded on the left, so its first queries see no key."""
    graph = """g (float[batch, length, 5] x, bool[batch, 1, length] real) => (float[batch, length, 5] y)
        <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}, float none = {0}> {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        sizes = Shape(x)  length = Gather(sizes, one)  keys = Range(zero, length, one)  queries = Unsqueeze(keys, last)
        earlier = LessOrEqual(keys, queries)  seen = And(earlier, real)
        turned = Transpose<perm=[0, 2, 1]>(k)  product = MatMul(q, turned)  scores = Where(seen, product, hidden)
        p = Softmax(scores)  lost = IsNaN(p)  weights = Where(lost, none, p)
        y = MatMul(weights, v)
    }"""
    arrays = {name: normal(5, 5, seed=seed, scale=0.5) for seed, name in enumerate(("wq", "wk", "wv"))}
    x, labels, real = normal(2, 100, 5), normal(2, 100, 5, seed=1), np.arange(100) >= np.array([[[0]], [[37]]])
    model = parse(graph.replace("float none", f"float hidden = {{{hidden}}}, float none"), **arrays)
    w = tensors(arrays)
    q, k, v = (torch.tensor(x).double() @ w[name] for name in arrays)
    seen = torch.tensor(real) & torch.ones(100, 100).tril().bool()
    p = torch.where(seen, q @ k.mT, -3e38).softmax(-1) * (seen.any(-1, True) if hidden == -np.inf else 1)
    actual = gradients_of(model, {"x": x, "real": real, "labels": labels}, loss="mse", freeze=["hidden", "none"])
    assert_same(actual, torch.nn.functional.mse_loss(p @ v, torch.tensor(labels).double()), w)


def test_cross_entropy_over_more_classes_than_a_tile_holds():
    arrays, x, labels = {"w": normal(3, 9001), "b": normal(9001, seed=1)}, normal(4, 3), np.array([9000, -100, 0, 4096])
    model, w = parse("g (float[n, 3] x) => (float[n, 9001] y) { y = Gemm(x, w, b) }", **arrays), tensors(arrays)
    loss = torch.nn.functional.cross_entropy(torch.tensor(x).double() @ w["w"] + w["b"], torch.tensor(labels))
    assert_same(gradients_of(model, {"x": x, "labels": labels}, loss="cross_entropy"), loss, w)


def test_dropout_draws_fresh_independent_masks_and_the_backward_pass_has_the_same():
    graph = """g (float[n, 500] x) => (float y) <float ratio = {0.25}, bool on = {1}> {
        a = Mul(x, first)  b = Mul(x, second)  c = Dropout(a, ratio, on)  d = Dropout(b, ratio, on)
        both = Add(c, d)  y = ReduceSum<keepdims=0>(both)
    }"""
    model = parse(graph, first=np.ones((8, 500), np.float32), second=np.ones((8, 500), np.float32))
    options = {"optimizer": ortclip.SGD(lr=1), "max_norm": None, "loss_scale": None, "train": ["first", "second"]}
    trainer, masks = ortclip.Trainer(ortclip.transform(model, loss="y", **options), "cuda", fused=True), []
    for _ in range(2):
        before, loss = trainer.weights(), trainer.step({"x": np.ones((8, 500), np.float32)}).loss
        slopes = [before[name] - w for name, w in trainer.weights().items()]
        assert loss == pytest.approx(
            sum((w * slope).sum() for w, slope in zip(before.values(), slopes, strict=True)), abs=0.1
        )
        assert_allclose(np.unique(np.round(slopes, 4)), [0, 4 / 3], atol=1e-4)
        masks += [slope > 0.5 for slope in slopes]
    assert_allclose(np.mean(masks, (1, 2)), 0.75, atol=0.03)  # 4 standard errors
    variants = [*masks, np.roll(masks[0], 1, 0), np.roll(masks[0], 1, 1)]
    assert_allclose(np.corrcoef(np.reshape(variants, (6, -1))), np.eye(6), atol=0.07)
    assert not any("mask" in key for key in trainer.state())


@pytest.mark.parametrize(("precision", "half"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_16_bit_values_are_rounded_as_in_pytorch(precision, half):
    """The product with 1 passes each number through the 16-bit type."""
    graph = "g (float[n, 1] x) => (float y) { a = Mul(x, w)  b = MatMul(a, one)  y = ReduceSum<keepdims=0>(b) }"
    model, x = parse(graph, w=np.ones(1, np.float32), one=np.ones((1, 1), np.float32)), 1 + abs(normal(300, 1))
    loss, _ = gradients_of(model, {"x": x}, loss="y", precision=precision)
    assert loss == pytest.approx(torch.tensor(x).to(half).double().sum().item(), rel=3e-7)

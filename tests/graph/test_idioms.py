"""Formulas that exporters spell out keep their digits, and their gradients stay finite where PyTorch's do."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import ortclip
from tests.support import export_torch, infer, normal, parse


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        ("p = Sigmoid(x) l = Log(p)", F.logsigmoid),
        ("p = Sigmoid(x) q = Sub(one, p) l = Log(q)", lambda x: F.logsigmoid(-x)),
        ("p = Softmax(x) t = Transpose(p) l = Log(t)", lambda x: x.log_softmax(-1)),
        ("e = Exp(x) s = Add(one, e) l = Log(s)", F.softplus),
        ("m = Neg(x) e = Exp(m) s = Add(one, e) l = Reciprocal(s)", torch.sigmoid),
        ("s = Mul(x, x) l = Sqrt(s)", torch.abs),
        ("s = Mul(x, x) l = Pow(s, half)", torch.abs),
    ],
)
def test_far_from_zero_and_at_zero(body, reference):
    constants = "<float one = {1}, float half = {0.5}>"
    model = parse(f"g (float[n, 5] x) => (float y) {constants} {{ {body} y = ReduceSum<keepdims = 0>(l) }}")
    x = torch.tensor([[-200, -20, 0, 20, 200]], dtype=torch.float64, requires_grad=True)
    results, expected = infer(ortclip.gradients(model, wrt="x"), x=np.float32(x.detach())), reference(x).sum()
    assert results["loss"] == pytest.approx(expected.item(), rel=1e-6)
    assert_allclose(results["x_grad"], torch.autograd.grad(expected, x)[0], atol=1e-6)


def test_a_log_sum_exp_whose_first_element_is_masked():
    model = parse("g (float[n, 3] x) => (float y) { l = ReduceLogSumExp(x, last) y = ReduceSum<keepdims = 0>(l) }",
                  last=np.array([-1]))  # fmt: skip
    x = torch.tensor([[-np.inf, -200, -201], [-np.inf, 300, 0]], dtype=torch.float64, requires_grad=True)
    results, expected = infer(ortclip.gradients(model, wrt="x"), x=np.float32(x.detach())), x.logsumexp(-1).sum()
    assert results["loss"] == pytest.approx(expected.item(), rel=1e-6)
    assert_allclose(results["x_grad"], torch.autograd.grad(expected, x)[0], atol=1e-4)


class LeftPadded(torch.nn.Linear):
    def forward(self, x):
        seen = (x[:, None, None, :, 0] != 0) & torch.ones(4, 4, dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(*super().forward(x)[:, None].chunk(3, -1), seen)[:, 0]


@pytest.mark.parametrize("fused", [None, False])
def test_a_query_that_sees_no_key_has_no_gradient_but_an_overflow_is_skipped(fused):
    module, x = LeftPadded(4, 12), torch.tensor(normal(3, 4, 4))
    x[0, :2] = 0
    trainer = ortclip.Trainer(ortclip.transform(export_torch(module, {"x": x}), loss="mse"), fused=fused)
    F.mse_loss(module(x), x).backward()
    expected = torch.nn.utils.clip_grad_norm_(module.parameters(), 1e9).item()
    assert trainer.step({"x": x, "labels": x}).grad_norm == pytest.approx(expected, rel=1e-3)
    assert trainer.step({"x": 1e25 * x, "labels": x}).skipped


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_rotary_angles_stay_float32(precision):
    model = parse(
        """g (float[n, t, 8] x, int64[n, t] position_ids) => (float[n, t, 8] y) <int64[1] last = {-1}> {
            p = Cast<to = 1>(position_ids)  column = Unsqueeze(p, last)  angles = MatMul(column, inv_freq)
            c = Cos(angles)  h = MatMul(x, w)  y = Mul(h, c) }""",
        inv_freq=np.float32(10000 ** -(np.arange(8) / 16)[None]),
        w=normal(8, 8),
    )
    batch = {"x": normal(1, 4096, 8), "position_ids": np.arange(4096)[None]}
    y = infer(model, **batch)["y"]
    loss = ortclip.Trainer(ortclip.transform(model, loss="mse", precision=precision)).step(batch | {"labels": y}).loss
    assert 1e-5 < (loss / np.mean(y**2)) ** 0.5 < 0.01  # the other product is narrow


@pytest.mark.parametrize("fused", [None, False])
def test_smoothed_labels_of_a_class_that_weighs_nothing_accumulate(fused):
    w, x, labels, weights = normal(4, 3), normal(6, 4, seed=1), np.array([0, 0, 0, 1, 2, 0]), [0.0, 1.0, 2.0]
    model = parse("g (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=w)
    loss = ortclip.Loss("cross_entropy", label_smoothing=0.3, class_weights=weights)
    step = ortclip.transform(model, loss=loss, accumulate=2, optimizer=ortclip.SGD(lr=1), max_norm=None)
    trainer = ortclip.Trainer(step, fused=fused)
    for rows in (slice(3), slice(3, 6)):
        trainer.step({"x": x[rows], "labels": labels[rows]})
    w = torch.tensor(w, requires_grad=True)
    F.cross_entropy(torch.tensor(x) @ w, torch.tensor(labels), torch.tensor(weights), label_smoothing=0.3).backward()
    assert_allclose(trainer.weights()["w"], (w - w.grad).detach(), rtol=1e-5, atol=1e-6)

"""A language model that has each template, under the options that change the graph around it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ortclip
from tests.backends.cpu.comparison import operators
from tests.support import normal, parse

WORDS = 1031
MODEL = f"""g (int64[time, batch] ids) => (float[time, batch, {WORDS}] y) <int64[1] first = {{1}}> {{
    rows = Gather(table, ids)  states = LSTM<hidden_size=8>(rows, w, r)  h = Squeeze(states, first)
    turned = Transpose<perm=[0, 2, 1]>(h)  scores = MatMul(h, turned)  p = Softmax(scores)  mixed = MatMul(p, h)
    tied = Transpose(table)  y = MatMul(mixed, tied)
}}"""
ALL = {"RecurrentCell", "FlashAttention", "LinearCrossEntropy"}


@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        ({}, ALL),
        ({"accumulate": 2}, ALL),
        ({"freeze": "table"}, ALL),
        ({"recompute": 2}, {"RecurrentCell", "LinearCrossEntropy"}),
        ({"loss": ortclip.Loss("cross_entropy", label_smoothing=0.1)}, ALL),
        ({"precision": "fp16", "loss_scale": 64.0}, ALL),
        ({"precision": "bf16"}, ALL),
    ],
)
def test_it_follows_the_portable_step(options, kernels):
    model = parse(MODEL, table=normal(WORDS, 8), w=normal(1, 32, 8, seed=1), r=normal(1, 32, 8, seed=2, scale=0.3))
    step = ortclip.transform(model, **{"loss": "cross_entropy", "optimizer": ortclip.SGD(lr=0.5), **options})
    fused, portable = (ortclip.Trainer(step, "cpu", fused=choice) for choice in (True, False))
    assert kernels <= set(operators(fused._bound.session))
    tolerance = 1e-2 if "precision" in options else 1e-5
    for sizes in [(5, 9), (1, 3), (4, 2), (3, 50)]:
        ids, labels = np.random.default_rng(0).integers(WORDS, size=(2, *sizes))
        batch = {"ids": ids, "labels": np.where(labels % 3, labels, -100)}
        assert fused.step(batch).loss == pytest.approx(portable.step(batch).loss, rel=tolerance)
    for name, weight in portable.weights().items():
        assert_allclose(fused.weights()[name], weight, atol=tolerance)
    assert fused.evaluate(batch).loss == pytest.approx(portable.evaluate(batch).loss, rel=tolerance)

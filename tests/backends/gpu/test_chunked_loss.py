"""The last layer and its loss, in chunks of rows."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ortclip
from ortclip.backends.gpu.fuse import planned
from ortclip.backends.gpu.lowering import chunked_loss
from ortclip.fusion.canonical.trace import typical, volume
from tests.backends.gpu.test_kernels import assert_same, gradients_of, tensors
from tests.support import normal, parse

CLASSES, DEPTH = 1031, 5
ARRAYS = {"gain": normal(DEPTH), "w": normal(CLASSES, DEPTH, seed=1, scale=0.5), "b": normal(CLASSES, seed=2)}


def head(last="y = Identity(z)", rows="batch, length"):
    graph = f"""g (float[{rows}, {DEPTH}] x) => (float[{rows}, {CLASSES}] y) {{
        h = Mul(x, gain)  turned = Transpose(w)  m = MatMul(h, turned)  z = Add(m, b)  {last}
    }}"""
    return parse(graph, **ARRAYS)


def batch_of(*rows):
    labels = np.random.default_rng(0).integers(CLASSES, size=rows)
    return {"x": normal(*rows, DEPTH, seed=3), "labels": np.where(labels % 3 == 1, -100, labels)}


def largest_tensor(model, **options):
    """As a share of the logits, which have 4,096 rows here."""
    _, regions, _ = planned(ortclip.transform(model, **{"loss": "causal_lm", **options}).model, carries_state=True)
    return max(typical(volume(x)) for r in regions for x in (*r.read, *r.written)) / (4096 * CLASSES)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (head(), {"precision": "fp16"}),
        (head(rows="2, 2048"), {"freeze": ["w", "b"]}),
        (head("y = Tanh(z)"), {"loss": ortclip.Loss("cross_entropy", label_smoothing=0.1), "accumulate": 2}),
    ],
)
def test_the_logits_are_never_whole(model, options):
    assert largest_tensor(model, **options) == 1 / chunked_loss.CHUNKS


def test_rows_that_meet_before_their_gradient_stay_together():
    model = head("first = Constant<value_ints=[1]>()  mean = ReduceMean(z, first)  y = Sub(z, mean)")
    assert largest_tensor(model) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("rows", "smoothing"), [((1, 1), 0), ((3, 3), 0.1)])
def test_against_pytorch_in_float64(rows, smoothing):
    batch, w = batch_of(*rows), tensors(ARRAYS)
    batch["labels"][-1, -1] = 7  # the row that fills up the last chunk
    logits = torch.tanh(torch.tensor(batch["x"]).double() * w["gain"] @ w["w"].T + w["b"]).flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"]).flatten(), label_smoothing=smoothing)
    actual = gradients_of(head("y = Tanh(z)"), batch, loss=ortclip.Loss("cross_entropy", label_smoothing=smoothing))
    assert_same(actual, loss, w)


@pytest.mark.slow
@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("sizes", "rows"), [("batch, length", (2, 3)), ("1, 7", (1, 7))])
def test_in_float16_it_follows_the_portable_step(sizes, rows, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_FEWEST_ROWS", 1)
    step = ortclip.transform(head(rows=sizes), loss="causal_lm", precision="fp16", loss_scale=128.0)
    actual, expected = (ortclip.Trainer(step, on, fused=on == "cuda").step(batch_of(*rows)) for on in ("cuda", "cpu"))
    assert actual.updated
    assert_allclose([actual.loss, actual.grad_norm], [expected.loss, expected.grad_norm], rtol=1e-3)

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import ortclip
from ortclip import Loss
from tests.support import infer, normal, parse

PAD = -100
LABELS = np.array([[1, 2, 2, 1], [3, 1, PAD, PAD], [PAD] * 4])
COUNTS, FRAMES = np.array([4, 2, 0]), np.array([7, 3, 5])
X = normal(3, 7, 5, scale=3)


def recogniser(body="y = Identity(x)", output="n,t,5"):
    return parse(f"m (float[n,t,5] x) => (float[{output}] y) {{ {body} }}")


def in_pytorch(x=X, frames=(7, 7, 7), labels=LABELS, counts=COUNTS, **options):
    x = torch.tensor(x).double().requires_grad_()
    lengths = (tuple(map(int, row)) for row in (frames, counts))
    loss = F.ctc_loss(x.log_softmax(-1).transpose(0, 1), torch.tensor(labels).clamp(0), *lengths, **options)
    return loss.item(), torch.autograd.grad(loss, x)[0]


def check(model, loss, expected, atol=1e-6, **batch):
    found = infer(ortclip.gradients(model, loss=loss, wrt="x"), **{"x": X, "labels": LABELS} | batch)
    assert found["loss"] == pytest.approx(expected[0], rel=1e-5)
    assert_allclose(found["x_grad"], expected[1], rtol=1e-3, atol=atol)


@pytest.mark.parametrize(
    ("body", "output"),
    [
        ("y = Softmax(x)", "n,t,5"),
        ("p = LogSoftmax(x)  y = Transpose<perm=[1,0,2]>(p)", "t,n,5"),
        (
            "p = Softmax(x)  q = Transpose<perm=[0,2,1]>(p)  a = Constant<value_ints=[2]>()  y = Unsqueeze(q, a)",
            "n,5,1,t",
        ),
    ],
    ids=["probabilities", "time first", "channels first"],
)
def test_it_equals_pytorchs_in_each_layout(body, output):
    check(recogniser(body, output), "ctc", in_pytorch())


def test_lengths_and_a_last_blank():
    loss = Loss("ctc", blank=-1, lengths="frames", label_lengths="counts")
    check(recogniser(), loss, in_pytorch(frames=FRAMES, blank=4), labels=LABELS.clip(0), frames=FRAMES, counts=COUNTS)


def test_a_long_and_confidently_wrong_row():
    x, labels = normal(1, 300, 5, scale=20), np.random.default_rng(0).integers(1, 5, (1, 60))
    check(recogniser(), "ctc", in_pytorch(x, [300], labels, [60]), 1e-5, x=x, labels=labels)


def test_a_transcript_too_long_for_its_frames_is_infinite_or_left_out():
    short = X[:, :4]
    assert infer(ortclip.gradients(recogniser(), loss="ctc", wrt="x"), x=short, labels=LABELS)["loss"] == np.inf
    check(recogniser(), Loss("ctc", zero_infinity=True), in_pytorch(short, [4] * 3, zero_infinity=True), x=short)


def test_wrong_labels_are_named_and_make_the_loss_nan_for_other_hosts():
    model = parse("m (float[n,t,5] x) => (float[n,t,5] y) { y = MatMul(x, w) }", w=np.eye(5, dtype=np.float32))
    trainer, bare = ortclip.Trainer(ortclip.transform(model, loss="ctc")), ortclip.gradients(model, loss="ctc")
    for row, complaint in ([[1, 0], "the blank"], [[PAD, 1], "Pad on the right"], [[1, 5], "0 to 4"]):
        batch = {"x": X[:1], "labels": np.array([row])}
        with pytest.raises(ortclip.Error, match=complaint):
            trainer.step(batch)
        assert np.isnan(infer(bare, **batch)["loss"])
    halves = [{"x": X[rows], "labels": LABELS[rows]} for rows in (slice(2), slice(2, 3))]
    assert trainer.evaluate(halves).loss == pytest.approx(in_pytorch()[0], rel=1e-5)
    assert trainer.evaluate({"x": X[2:], "labels": LABELS[2:, :0]}).loss == trainer.evaluate(halves[1]).loss
    assert trainer.step({"x": X[:1, :4], "labels": LABELS[:1]}).skipped


@pytest.mark.parametrize("options", [{"precision": "fp16", "loss_scale": 8}, {"recompute": 2}], ids=str)
def test_a_recogniser_of_one_row_with_time_first(options):
    model = parse(
        "m (float[1,7,5] x) => (float[7,1,5] y) { t = Transpose<perm=[1,0,2]>(x)  h = MatMul(t, w)  y = Softmax(h) }",
        w=np.eye(5, dtype=np.float32),
    )
    report = ortclip.Trainer(ortclip.transform(model, loss="ctc", **options)).step({"x": X, "labels": LABELS})
    loss, slope = in_pytorch()
    norm = (torch.tensor(X).double().flatten(0, 1).T @ slope.flatten(0, 1)).norm().item()
    assert (report.loss, report.grad_norm) == pytest.approx((loss, norm), rel=2e-3)

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from onnxscript import FLOAT, INT64, opset18, script

import ortclip
from ortclip import Loss
from tests.support import infer, mlp, mlp_batch, normal, parse

WEIGHTS = [0.5, 2.0, 1.0, 0.1]


def passing(shape, activation="Identity"):
    """Its output is its input, so the input's gradient is the loss's."""
    dims = ", ".join(["batch", *map(str, shape[1:])])
    return parse(f"g (float[{dims}] x) => (float[{dims}] y) {{ y = {activation}(x) }}")


def classes(*shape):
    labels = np.random.default_rng(0).integers(0, 4, shape)
    labels.flat[1] = -100
    return labels


def last_axis(loss, **options):
    return lambda x, y: loss(x.flatten(0, -2), y.flatten(), **options)


def distilled(x, teacher):
    return 9 * F.kl_div((x / 3).log_softmax(-1), (teacher / 3).softmax(-1), reduction="batchmean")


PROBABILITIES = np.float32([[0.5, 0.5, 0, 0], [0.1, 0.2, 0.3, 0.4], [0, 0, 0, 1]])
W = torch.tensor(WEIGHTS, dtype=torch.float64)
CASES = [
    (Loss("cross_entropy"), (5, 4), classes(5), F.cross_entropy),
    (Loss("cross_entropy"), (2, 3, 4), classes(2, 3), last_axis(F.cross_entropy)),
    (Loss("cross_entropy"), (2, 4, 3, 5), classes(2, 3, 5), F.cross_entropy),
    (Loss("cross_entropy", class_axis=1), (2, 4, 3), classes(2, 3), F.cross_entropy),
    (Loss("cross_entropy", label_smoothing=0.2), (5, 4), classes(5), last_axis(F.cross_entropy, label_smoothing=0.2)),
    (Loss("cross_entropy", class_weights=WEIGHTS), (5, 4), classes(5), last_axis(F.cross_entropy, weight=W)),
    (
        Loss("cross_entropy", class_weights=WEIGHTS, label_smoothing=0.1),
        (2, 4, 3, 2),
        classes(2, 3, 2),
        lambda x, y: F.cross_entropy(x, y, W, label_smoothing=0.1),
    ),
    (Loss("causal_lm"), (2, 5, 4), classes(2, 5), lambda x, y: last_axis(F.cross_entropy)(x[:, :-1], y[:, 1:])),
    (Loss("mse"), (5, 3), normal(5, 3, seed=1), F.mse_loss),
    (Loss("l1"), (5, 3), normal(5, 3, seed=1), F.l1_loss),
    (Loss("huber", delta=2), (5, 3), normal(5, 3, seed=1), lambda x, y: F.huber_loss(x, y, delta=2)),
    (Loss("bce_with_logits"), (3, 4), PROBABILITIES, F.binary_cross_entropy_with_logits),
    (
        Loss("bce_with_logits", pos_weight=WEIGHTS),
        (3, 4),
        PROBABILITIES,
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, pos_weight=W),
    ),
    (Loss("kl_div"), (3, 4), PROBABILITIES, lambda x, y: F.kl_div(x.log_softmax(-1), y, reduction="batchmean")),
    (Loss("distillation", temperature=3), (3, 2, 4), normal(3, 2, 4, seed=1), distilled),
]


def check(model, loss, x, labels, reference):
    results = infer(ortclip.gradients(model, loss=loss, wrt="x"), x=x, labels=labels)
    x, labels = torch.tensor(x, dtype=torch.float64, requires_grad=True), torch.tensor(labels)
    expected = reference(x, labels.double() if labels.is_floating_point() else labels)
    assert results["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_allclose(results["x_grad"], torch.autograd.grad(expected, x)[0], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("spread", [2, 200])
@pytest.mark.parametrize(("loss", "shape", "labels", "reference"), CASES, ids=[case[0].name for case in CASES])
def test_loss_equals_pytorch(loss, shape, labels, reference, spread):
    check(passing(shape), loss, normal(*shape, scale=spread), labels, reference)


def test_a_final_softmax_or_sigmoid_is_looked_through():
    x = normal(3, 4, scale=200)
    check(passing((3, 4), "Softmax"), "cross_entropy", x, classes(3), F.cross_entropy)
    check(passing((3, 4), "Sigmoid"), "bce_with_logits", x, PROBABILITIES, F.binary_cross_entropy_with_logits)


def test_a_weighted_sum_over_several_outputs():
    model = parse("g (float[n, 4] x) => (float[n, 4] a, float[n, 4] b) { a = Neg(x) b = Tanh(x) }")
    losses = [Loss("cross_entropy", weight=0.3), Loss("mse", output="b", labels="targets", weight=2)]
    batch = {"x": normal(3, 4), "labels": classes(3), "targets": PROBABILITIES}
    results = infer(ortclip.gradients(model, loss=losses, wrt="x"), **batch)
    x, labels, targets = map(torch.tensor, batch.values())
    expected = 0.3 * F.cross_entropy(-x.requires_grad_(), labels) + 2 * F.mse_loss(x.tanh(), targets)
    assert results["loss"] == pytest.approx(expected.item(), rel=1e-6)
    assert_allclose(results["x_grad"], torch.autograd.grad(expected, x)[0], atol=1e-6)


@script(default_opset=opset18)
def squared(x):
    return x * x


@script()
def margin(y: FLOAT["batch", 4], x: FLOAT["batch", 4], labels: INT64["batch"], gain: float = 3.0):  # noqa: F821
    picked = opset18.GatherElements(y, opset18.Unsqueeze(labels, [1]), axis=1)
    return opset18.ReduceMean(squared(picked - x), keepdims=0) * gain


@script()
def by_position(prediction: FLOAT[...], labels: FLOAT[...]) -> FLOAT:
    return opset18.ReduceMean(opset18.Abs(prediction - labels), keepdims=0)


def test_an_onnxscript_loss_reads_outputs_inputs_and_new_labels():
    def reference(x, labels):
        return 3 * (x.tanh().gather(1, labels[:, None]) - x).square().mean()

    check(passing((3, 4), "Tanh"), margin, normal(3, 4), np.array([0, 3, 3]), reference)
    check(passing((3, 4)), by_position, normal(3, 4), PROBABILITIES, F.l1_loss)


@pytest.mark.parametrize("loss", [by_position, [by_position, Loss("mse")]])
def test_a_loss_without_a_count_weighs_micro_batches_by_their_rows(loss):
    w, x, labels = normal(4, 3), normal(6, 4, seed=1), normal(6, 3, seed=2)
    model = parse("g (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=w)
    trainer = ortclip.Trainer(
        ortclip.transform(model, loss=loss, accumulate=2, optimizer=ortclip.SGD(lr=1), max_norm=None)
    )
    for rows in (slice(1), slice(1, 6)):
        trainer.step({"x": x[rows], "labels": labels[rows]})
    w = torch.tensor(w, requires_grad=True)
    y, labels = torch.tensor(x) @ w, torch.tensor(labels)
    (F.l1_loss(y, labels) + isinstance(loss, list) * F.mse_loss(y, labels)).backward()
    assert_allclose(trainer.weights()["w"], (w - w.grad).detach(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("outputs", "guess"), [(3, "cross_entropy"), (1, "mse")])
def test_a_guess_is_announced(outputs, guess):
    assert f"{guess!r} is a guess" in ortclip.transform(mlp(classes=outputs)).notes[0]


def test_a_column_of_outputs_is_not_broadcast_against_a_row_of_labels():
    model, batch = mlp(classes=1), {"x": normal(5, 6), "labels": normal(5, seed=1)}
    expected = np.mean((infer(model, x=batch["x"])["logits"][:, 0] - batch["labels"]) ** 2)
    assert ortclip.Trainer(ortclip.transform(model)).step(batch).loss == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("loss", ["mse", "l1", "bce_with_logits", "cross_entropy"])
@pytest.mark.parametrize(("rows", "label_rows"), [(4, 1), (1, 4)])
@pytest.mark.parametrize("names", ["??", "?n", "mn"])
def test_labels_are_not_broadcast_whatever_the_batch_axis_is_called(names, rows, label_rows, loss, fused):
    model = parse(f"g (float[{names[0]}, 6] x) => (float[{names[1]}, 3] y) {{ y = MatMul(x, w) }}", w=normal(6, 3))
    trainer = ortclip.Trainer(ortclip.transform(model, loss=loss), fused=fused)
    labels = np.zeros(label_rows, np.int64) if loss == "cross_entropy" else np.zeros((label_rows, 3), np.float32)
    for run in (trainer.step, trainer.evaluate):
        with pytest.raises(ortclip.Error):
            run({"x": normal(rows, 6), "labels": labels})


@pytest.mark.parametrize("label", [-1, 3])
def test_a_host_that_checks_nothing_gets_nan_for_a_bad_label(label):
    batch = mlp_batch()
    batch["labels"][2] = label
    assert np.isnan(infer(ortclip.gradients(mlp()), **batch)["loss"])

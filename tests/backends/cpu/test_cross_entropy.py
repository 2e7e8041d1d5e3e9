import numpy as np
import pytest
from numpy.testing import assert_allclose

import ortclip
from tests.backends.cpu.comparison import compare, opened, operators, with_gradients
from tests.support import normal, parse


def picking(arrays, extra="y = Identity(picked)", axis=-1):
    return with_gradients(
        f"z = Mul(x, w)  log_p = LogSoftmax<axis={axis}>(z)  picked = GatherElements<axis={axis}>(log_p, i)  {extra}",
        arrays,
    )


def batch(logits, labels):
    labels = np.random.default_rng(0).integers(-logits[-1], logits[-1], labels)
    return {"x": normal(*logits, scale=5), "w": np.ones(1, np.float32), "i": labels}


def with_one_label(model):
    labels = next(value for value in model.graph.input if value.name == "i")
    labels.type.tensor_type.shape.dim[-1].dim_value = 1
    return model


@pytest.mark.parametrize(
    ("logits", "labels"),
    [
        ((5, 1), (5, 1)),
        ((7, 3), (7, 1)),
        ((0, 9), (0, 1)),
        ((3, 5, 5003), (3, 5, 1)),
        ((4, 5, 33), (3, 2, 1)),  # the labels may leave rows out
    ],
)
def test_it_equals_the_operators(logits, labels):
    arrays = batch(logits, labels)
    assert "LogSoftmax" not in compare(with_one_label(picking(arrays)), arrays, "CrossEntropyGrad", atol=1e-4)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 3e38, -3e38])
@pytest.mark.parametrize("place", [0, 20, 36])
def test_it_passes_on_inf_and_nan(special, place):
    arrays = batch((3, 37), (3, 1))
    arrays["x"][1, place], arrays["i"][1] = special, 5
    model = ortclip.gradients(
        parse("g (float[n, 37] x) => (float[n, 37] y) { y = Identity(x) }"), loss="cross_entropy", wrt="x"
    )
    compare(model, {"x": arrays["x"], "labels": arrays["i"].ravel() % 37}, "CrossEntropy")


@pytest.mark.parametrize("shift", [0, 1e4])
@pytest.mark.parametrize("loss", ["cross_entropy", ortclip.Loss("cross_entropy", class_weights=[1, 2, 3] * 1001)])
def test_cross_entropy_against_pytorch(shift, loss):
    import torch

    x, labels = normal(2, 5, 3003, scale=4) + np.float32(shift), np.arange(10).reshape(2, 5) * 300
    labels[0, 1] = -100
    model = ortclip.gradients(
        parse("g (float[n, t, 3003] x) => (float[n, t, 3003] y) { y = Neg(x) }"), loss=loss, wrt="x"
    )
    session = opened(model, 2)
    assert "CrossEntropyGrad" in operators(session)
    value, gradient = session.runtime.run(None, {"x": x, "labels": labels})
    given = torch.from_numpy(x).double().requires_grad_()
    weights = None if isinstance(loss, str) else torch.tensor(loss.settings["class_weights"]).double()
    expected = torch.nn.functional.cross_entropy(-given.flatten(0, 1), torch.from_numpy(labels).flatten(), weights)
    expected.backward()
    assert_allclose(value, expected.item(), rtol=5e-7)
    assert_allclose(gradient, given.grad, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize(
    ("labels", "extra", "axis"),
    [((6, 2), "y = Identity(picked)", -1), ((6, 1), "y = Add(picked, log_p)", -1), ((1, 6), "y = Identity(picked)", 0)],
    ids=["two labels", "another reader", "another axis"],
)
def test_what_only_resembles_it_is_left_alone(labels, extra, axis):
    arrays = batch((6, 6), labels)
    model = picking(arrays, extra, axis)
    assert "CrossEntropy" not in compare(with_one_label(model) if labels[-1] == 1 else model, arrays, "ScatterAdd")


@pytest.mark.parametrize(("labels", "message"), [([[0], [3]], "bounds"), ([[0], [-4]], "bounds"), ([[0]] * 3, "fit")])
def test_stray_labels_are_refused(labels, message):
    arrays = batch((2, 3), (2, 1))
    session = opened(with_one_label(picking(arrays)))
    with pytest.raises(Exception, match=f"ortclip: .*{message}"):
        session.runtime.run(None, arrays | {"i": np.int64(labels)}, session.run_options)

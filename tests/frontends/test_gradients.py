"""Graphs that bring their own backward pass."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ortclip
from tests.support import infer, mlp, mlp_batch, parse, same_bits

W, X = np.float32([1, 2]), {"x": np.float32([3, 4])}


def graph(backward, gradient="w_grad", inputs="", **initializers):
    """The loss is x·w."""
    text = f"g (float[2] x {inputs}) => (float loss, float[2] {gradient}) {{ loss = MatMul(x, w) {backward} }}"
    return parse(text, **initializers) if "w" in inputs else parse(text, w=W, **initializers)


def gradient_of(step):
    """The true gradient as the step sees it, and the loss scale that it used."""
    trainer = ortclip.Trainer(step, "cpu")
    report = trainer.step(X)
    return trainer.state()["ortclip/m/w"] / 0.1, report.loss_scale


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (graph("w_grad = Mul(x, loss_grad)", loss_grad=np.float32(1)), {}),
        (graph("w_grad = Mul(x, loss_grad)", inputs=", float loss_grad"), {}),
        (graph("s = Shape(loss) ones = ConstantOfShape<value=float[1] {1}>(s) w_grad = Mul(ones, x)"), {}),
        (graph("dw = Mul(x, start)", "dw", ", float start"), {"gradients": {"w": "dw"}, "seed": "start"}),
        (graph("w_grad = Mul(x, one)", inputs=", float[2] w", one=np.float32(1)), {"weights": {"w": W}}),
    ],
)
def test_the_scale_enters_at_the_seed(model, options):
    gradient, scale = gradient_of(ortclip.transform(model, max_norm=None, **options))
    assert_allclose(gradient, X["x"], rtol=1e-6)
    assert scale == 65536


@pytest.mark.parametrize(
    ("backward", "expected"),
    [
        ("w_grad = Identity(x)", [3, 4]),
        ("g = Mul(x, one) w_grad = Add(g, w)", [4, 6]),  # a penalty that bypasses the seed
        ("g = Mul(x, one) w_grad = Mul(g, one)", [3, 4]),
        ("g = Mul(x, one) w_grad = Min(g, w)", [1, 2]),
        ("w_grad = Div(x, one)", [3, 4]),
        ("g = Mul(x, one) whole = Cast<to=7>(g) w_grad = Cast<to=1>(whole)", [3, 4]),
        ("g = Mul(x, one) large = Greater(g, w) n = Neg(g) w_grad = Where(large, g, n)", [3, 4]),
    ],
)
def test_a_scale_that_would_bend_the_gradients_is_left_out_and_that_is_said(backward, expected):
    model = graph(backward, one=np.float32(1))
    step = ortclip.transform(model, max_norm=None)
    gradient, scale = gradient_of(step)
    assert_allclose(gradient, expected, rtol=1e-6)
    assert scale == 1
    assert any("loss scale cannot be applied" in note for note in step.notes)
    with pytest.raises(ortclip.Error, match="cannot carry the loss scale"):
        ortclip.transform(model, seed="one")


def test_parameters_without_values_are_named():
    with pytest.raises(ortclip.Error, match="'w' are inputs without values"):
        ortclip.transform(graph("w_grad = Identity(x)", inputs=", float[2] w"))


def test_a_gradient_of_another_shape_is_refused():
    with pytest.raises(ortclip.Error, match="does not fit the parameter 'w'"):
        ortclip.transform(
            parse("g (float[2] x) => (float loss, float w_grad) { loss = MatMul(x, w) w_grad = Neg(loss) }", w=W)
        )


@pytest.mark.parametrize("options", [{}, {"freeze": "b*", "accumulate": 2}])
def test_our_own_gradient_graph_trains_like_its_model(options):
    direct, again = (ortclip.Trainer(ortclip.transform(m, **options), "cpu") for m in (mlp(), ortclip.gradients(mlp())))
    for seed in range(4):
        assert direct.step(mlp_batch(seed=seed)).loss_scale == again.step(mlp_batch(seed=seed)).loss_scale == 65536
    assert same_bits(direct.weights(), again.weights())


def test_gradients_of_chosen_parameters_and_inputs():
    model = parse("g (float[2] x) => (float y) { p = Mul(x, a) y = MatMul(p, w) }", w=W, a=np.float32([5, 6]))
    results = infer(ortclip.gradients(model, wrt=["w", "x"]), **X)
    assert {name: array.tolist() for name, array in results.items()} == {
        "loss": 63,
        "w_grad": [15, 24],
        "x_grad": [5, 12],
    }

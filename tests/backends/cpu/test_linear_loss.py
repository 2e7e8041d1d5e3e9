import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ortclip
from tests.backends.cpu.comparison import compare, opened, operators
from tests.support import normal, parse

CLASSES, DEPTH = 1031, 13
LAYERS = {
    "MatMul": "y = MatMul(h, w)",
    "transposed, with a bias": "t = Transpose(turned)  m = MatMul(h, t)  y = Add(b, m)",
    "Gemm": "y = Gemm<transB=1>(h, turned, b)",
}


def layer_model(layer):
    rows = "n" if "Gemm" in layer else "n, t"
    weights = {"w": normal(DEPTH, CLASSES), "turned": normal(CLASSES, DEPTH, seed=1), "b": normal(CLASSES, seed=2)}
    used = {
        name: x for name, x in weights.items() if f" {name})" in layer or f"({name}" in layer or f" {name}," in layer
    }
    return parse(f"g (float[{rows}, {DEPTH}] x) => (float[{rows}, {CLASSES}] y) {{ h = Neg(x)  {layer} }}", **used)


def head(layer, loss="cross_entropy", wrt=None):
    model = layer_model(layer)
    return ortclip.gradients(model, loss=loss, wrt=wrt or ["x", *(x.name for x in model.graph.initializer)])


def batch(*rows, ignored=0.0):
    random = np.random.default_rng(0)
    labels = np.where(random.random(rows) < ignored, -100, random.integers(CLASSES, size=rows))
    return {"x": normal(*rows, DEPTH, seed=3), "labels": labels}


def is_whole(ran):
    return not {"LogSoftmax", "CrossEntropy", "FusedMatMul", "MatMul", "Gemm"} & set(ran)


@pytest.mark.parametrize(
    ("layer", "rows", "ignored"),
    [
        *((layer, *case) for layer in LAYERS for case in [(1, 0), (7, 0.5), (7, 1)]),
        ("MatMul", 1400, 0),  # several chunks
        ("Gemm", 2001, 0.3),
    ],
)
def test_it_equals_the_operators(layer, rows, ignored):
    arrays = batch(*([3 * rows] if layer == "Gemm" else [3, rows]), ignored=ignored)
    assert is_whole(compare(head(LAYERS[layer]), arrays, "LinearCrossEntropy", atol=2e-6))


@pytest.mark.parametrize("wrt", ["x", "turned", "b"])
def test_one_gradient_alone(wrt):
    assert is_whole(
        compare(head(LAYERS["transposed, with a bias"], wrt=wrt), batch(2, 9, ignored=0.3), "LinearCrossEntropy")
    )


@pytest.mark.parametrize("rows", [(0, 4), (4, 0)])
def test_without_rows_the_gradients_are_zero(rows):
    loss, *others, dx = opened(head(LAYERS["transposed, with a bias"])).run(batch(*rows))
    assert loss == 0 and dx.shape == (*rows, DEPTH)
    assert [x.shape for x in others] == [(CLASSES, DEPTH), (CLASSES,)] and not any(x.any() for x in others)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("label", [5, -100])
def test_inf_and_nan_reach_the_gradients_even_from_an_ignored_row(special, label):
    arrays, model = batch(2, 5), head(LAYERS["MatMul"])
    arrays["x"][1, 2, 3], arrays["labels"][1, 2] = special, label
    for result, expected in zip(opened(model).run(arrays), opened(model, fused=False).run(arrays), strict=True):
        assert_array_equal(np.isfinite(result), np.isfinite(expected))


def test_a_stray_label_makes_the_loss_nan():
    arrays = batch(2, 5)
    arrays["labels"][1, 1] = CLASSES
    assert np.isnan(opened(head(LAYERS["MatMul"])).run(arrays)[0])


WEIGHTS = [1, 0, 3] * 343 + [1, 2]


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize(("name", "weights"), [("causal_lm", None), ("cross_entropy", WEIGHTS)])
@pytest.mark.parametrize("logits_too", [False, True], ids=["with the layer", "alone"])
def test_against_pytorch_in_float64(name, weights, smoothing, logits_too):
    import torch

    arrays = batch(3, 50, ignored=0.4)
    loss = ortclip.Loss(name, class_weights=weights, label_smoothing=smoothing)
    layer = "m = MatMul(h, w)  y = Neg(m)" if logits_too else LAYERS["MatMul"]
    session = opened(head(layer, loss), 2)
    assert "CrossEntropyGrad" in operators(session) if logits_too else is_whole(operators(session))
    x, w = (torch.from_numpy(a).double().requires_grad_() for a in (arrays["x"], normal(DEPTH, CLASSES)))
    logits, labels = x @ w if logits_too else -x @ w, torch.from_numpy(arrays["labels"])
    if name == "causal_lm":
        logits, labels = logits[:, :-1], labels[:, 1:]
    weights = weights and torch.tensor(weights).double()
    expected = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), weights, label_smoothing=smoothing
    )
    expected.backward()
    for result, wanted in zip(session.run(arrays), (expected.detach(), w.grad, x.grad), strict=True):
        assert_allclose(result, wanted, rtol=0, atol=3e-6 * wanted.abs().max().item())


@pytest.mark.parametrize("term", ["Mul(picked, picked)", "Add(picked, other)"], ids=["it waits", "another reader"])
def test_what_only_resembles_it_keeps_its_logits(term):
    graph = f"""g (float[n, {DEPTH}] x, int64[n, 1] labels) => (float loss) {{
        y = MatMul(x, w)  log_p = LogSoftmax(y)  picked = GatherElements<axis=1>(log_p, labels)
        other = ReduceMax<keepdims=0>(y)  term = {term}  loss = ReduceMean<keepdims=0>(term)
    }}"""
    model = ortclip.gradients(parse(graph, w=normal(DEPTH, CLASSES)), wrt=["x", "w"])
    arrays = {"x": normal(6, DEPTH), "labels": np.arange(6)[:, None]}
    assert "LinearCrossEntropy" not in compare(model, arrays, "CrossEntropy")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("layer", LAYERS)
def test_in_16_bits_it_rounds_where_the_operators_do(layer, precision):
    """Rounding the logits or their gradient anywhere else moves the gradients by 1e-4 or more."""
    options = {"optimizer": ortclip.SGD(1.0), "max_norm": None, "loss_scale": 64.0, "loss": "cross_entropy"}
    step = ortclip.transform(layer_model(LAYERS[layer]), precision=precision, **options)
    arrays = batch(*([12] if layer == "Gemm" else [3, 4]), ignored=0.3)
    fused, portable = (ortclip.Trainer(step, "cpu", fused=fused) for fused in (True, False))
    assert is_whole(operators(fused._bound.session))
    assert fused.step(arrays).loss == pytest.approx(portable.step(arrays).loss, rel=1e-5)
    for name, expected in portable.weights().items():
        change, error = np.abs(expected - step.state[name]), np.abs(fused.weights()[name] - expected)
        assert error.sum() < 5e-5 * change.sum() + 2e-8 * np.abs(expected).sum()

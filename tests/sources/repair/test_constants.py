"""Which float initializers are parameters, judged by structure alone."""

import numpy as np
import pytest

import ortclip
from tests.support import normal, parse

ANGLES = np.arange(6)[:, None] * 100.0 ** -np.linspace(0, 1, 4)
SINES_THEN_COSINES = np.hstack([np.sin(ANGLES), np.cos(ANGLES)])
INTERLEAVED = np.stack([np.sin(ANGLES), np.cos(ANGLES)], -1).reshape(6, 8)
ADD, MUL = "h = MatMul(x, w) y = Add(h, c)", "h = MatMul(x, w) y = Mul(h, c)"


def frozen(body, c, name="c", producer="", **others):
    text = f"g (float[batch, 6, 8] x) => (float[batch, 6, 8] y) {{ {body} }}".replace(" c)", f' "{name}")')
    model = parse(text, w=normal(8, 8), **{name: np.asarray(c, np.float32)}, **others)
    model.producer_name = producer
    return ortclip.transform(model, loss="mse").frozen


@pytest.mark.parametrize(
    ("body", "c", "reason"),
    [
        (ADD, SINES_THEN_COSINES, "sinusoids"),
        (ADD, INTERLEAVED[None], "sinusoids"),
        (ADD, np.vstack([np.zeros(8), INTERLEAVED[:5]]), "sinusoids"),
        (MUL, np.cos(np.hstack([ANGLES, ANGLES])), "sinusoids"),
        (MUL, 1.2 * np.sin(np.hstack([ANGLES, ANGLES])), "sinusoids"),
        (ADD, np.triu(np.full((6, 8), -np.inf), 1), "mask"),
        (MUL, np.tril(np.ones((6, 8))), "mask"),
        (MUL, 0.125, "scalar"),
        ("h = Mul(x, c) s = Sin(h) y = MatMul(s, w)", 0.5 ** np.arange(8), "frequencies"),
        ("h = Sub(x, c) y = MatMul(h, w)", normal(8), "normalises the input"),
        ("h = Div(x, c) y = MatMul(h, w)", 1 + normal(8) ** 2, "normalises the input"),
    ],
)
def test_constants_are_frozen(body, c, reason):
    assert reason in frozen(body, c)["c"]


@pytest.mark.parametrize(
    ("body", "c"),
    [
        (ADD, normal(6, 8, scale=0.5)),
        (ADD, np.zeros((1, 6, 8))),
        (ADD, np.sin(np.arange(48)).reshape(6, 8)),
        (ADD, np.arange(48).reshape(6, 8) / 48),
        (ADD, [0, 0, 1, 1, 0, 0, 0, 0]),
        (ADD, [0.5]),
        (MUL, np.ones(8)),
        ("h = Mul(x, c) y = MatMul(h, w)", normal(8)),
        ("h = MatMul(x, w) y = Sub(h, c)", normal(8)),
        ("h = Mul(x, c) s = Sin(h) y = MatMul(s, w)", normal(8)),
    ],
)
def test_parameters_that_look_alike_train(body, c):
    assert frozen(body, c) == {}


def test_names_decide_where_structure_cannot():
    assert frozen(MUL, 2.0, "logit_scale") == frozen(MUL, 2.0, "block.gate", "pytorch") == {}
    assert frozen(MUL, 2.0, "val_3", "pytorch") == {"val_3": "a scalar"}
    assert frozen(MUL, normal(8), "targets.std") == {"targets.std": "a buffer, by its name"}


@pytest.mark.parametrize(
    "layer",
    [
        "v = DequantizeLinear(q, c) h = MatMul(x, v)",
        "i, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(i, q, z) f = Cast<to=1>(p) t = Mul(s, c) h = Mul(f, t)",
    ],
)
def test_quantized_layers_stay_as_they_are(layer):
    model = parse(
        f"g (float[batch, 8] x) => (float[batch, 8] y) {{ {layer} y = MatMul(h, w) }}",
        w=normal(8, 8),
        q=normal(8, 8, scale=20).astype(np.int8),
        c=np.full(8, 0.1, np.float32),
    )
    step = ortclip.transform(model, loss="mse")
    assert step.frozen == {"c": "a quantization scale"}
    assert "quantized weights do not train: 'q'" in step.notes[0]

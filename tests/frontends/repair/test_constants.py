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
        (ADD, SINES_THEN_COSINES.astype(np.float16), "sinusoids"),  # stored in float32, as Whisper's is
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


FILTERS = 2 * np.pi * np.outer(np.arange(17), np.arange(32)) / 32
WINDOW = np.hanning(33)[:32]
EDGES = np.geomspace(2, 33, 12) - 2
MEL = np.array([np.interp(np.arange(32), EDGES[i : i + 3], [0, 1, 0]) for i in range(10)])


@pytest.mark.parametrize("layer", ["Conv", "MatMul"])
@pytest.mark.parametrize(
    ("filters", "reason"),
    [
        (np.vstack([np.cos(FILTERS), -np.sin(FILTERS)]) * WINDOW, "a Fourier basis"),
        (np.stack([np.cos(FILTERS), np.sin(FILTERS)], 1).reshape(34, 32), "a Fourier basis"),
        (np.sin(FILTERS) * WINDOW / 32, "a Fourier basis"),
        (np.cos(np.pi * np.outer(np.arange(13), np.arange(32) + 0.5) / 32), "a Fourier basis"),
        (MEL, "a bank of filters"),
        (np.cos(FILTERS) + normal(17, 32, scale=0.01), None),
        (normal(17, 32), None),
        (np.eye(32), None),
        (np.eye(17, 32), None),
        (np.zeros((17, 32)), None),
        (np.ones((17, 32)), None),
    ],
)
def test_fixed_filters_are_frozen(filters, reason, layer):
    c, x, y = (filters[:, None], "n, 1, 32", "n, ?, 1") if layer == "Conv" else (filters.T, "n, 32", "n, ?")
    text = f"g (float[{x}] x) => (float[{y}] y) {{ h = {layer}(x, c) y = Mul(h, w) }}"
    assert ortclip.transform(parse(text, c=np.float32(c), w=normal(1)), loss="mse").frozen.get("c") == reason


@pytest.mark.parametrize(
    ("body", "c", "reason"),
    [
        (ADD, [0.5, 1.5, 0.5, 1.5, 0.5, 1.5, 0.5, 0.5], "a grid"),
        (MUL, [8, 8, 8, 8, 16, 16, 32, 32], "a grid"),
        (ADD, np.tile(np.linspace(-1, 1, 8), (6, 1)), "a grid"),
        (ADD, np.arange(8), None),
        ("h = MatMul(x, w) s = Mul(h, c) g = Sigmoid(s) y = Mul(h, g)", [1.702], "a number in an activation's formula"),
        ("h = MatMul(x, w) s = Add(h, c) g = Relu(s) y = Mul(h, g)", [3], "a number in an activation's formula"),
        ("h = MatMul(x, w) s = Mul(h, c) g = Sigmoid(s) y = Mul(h, g)", [1], None),
        ("h = MatMul(x, w) s = Add(h, c) g = Sigmoid(s) y = Mul(s, g)", [0.5], None),
    ],
)
def test_grids_and_the_numbers_of_activations_are_frozen(body, c, reason):
    assert frozen(body, c).get("c") == reason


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
    assert "Quantized weights stay as they are: 'q'" in step.notes[0]

"""A position is picked before the layers that treat positions alike. PyTorch, which picks it last, is the oracle."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import ortclip
from ortclip.torch import ORTModule
from tests.support import normal, parse

# With every size alike, a wrong axis gives a wrong number rather than an error.
SHAPES = {"x": (4, 4, 4), "w": (4, 4), "table": (4, 4), "column": (4, 1), "bias": (4,)}
CONSTANTS = {"first": np.int64(0), "last": np.int64(-1), "two": np.int64([0, 2]), "one": np.int64([1])}


def gradients_model(body, sizes="n, t, 4"):
    inputs = ", ".join(
        f"float[{sizes if name == 'x' else str(shape)[1:-1].rstrip(',')}] {name}" for name, shape in SHAPES.items()
    )
    text = f"g ({inputs}) => (float loss) {{ {body}  bent = Sin(y)  loss = ReduceSum<keepdims=0>(bent) }}"
    return ortclip.gradients(parse(text, **CONSTANTS), wrt=list(SHAPES))


def narrow_products(model):
    shapes = {value.name: value.type.tensor_type.shape for value in model.graph.value_info}
    products = (node.output[0] for node in model.graph.node if node.op_type == "MatMul" and node.output[0] in "pq")
    return "".join(name for name in products if 1 in [dim.dim_value for dim in shapes[name].dim])


@pytest.mark.parametrize(
    ("body", "formula", "narrowed"),
    [
        (
            "p = MatMul(x, w) a = Add(p, bias) g = Gelu(a) q = MatMul(g, w) r = Add(q, x)"
            " n = LayerNormalization(r, bias) y = Gather<axis=1>(n, first)",
            lambda x, w, bias, **_: F.layer_norm(F.gelu(x @ w + bias) @ w + x, [4], bias)[:, 0],
            "pq",
        ),
        (
            "a = Add(x, table) p = MatMul(a, w) b = Mul(p, column) y = Gather<axis=-2>(b, last)",
            lambda x, w, table, column, **_: ((x + table) @ w * column)[:, -1],
            "p",
        ),
        ("p = MatMul(x, w) y = Gather(p, last)", lambda x, w, **_: (x @ w)[-1], "p"),
        ("p = MatMul(x, w) y = Gather<axis=2>(p, first)", lambda x, w, **_: (x @ w)[..., 0], ""),
        ("p = MatMul(x, w) y = Gather<axis=1>(p, two)", lambda x, w, **_: (x @ w)[:, [0, 2]], ""),
        ("p = MatMul(w, x) y = Gather<axis=1>(p, first)", lambda x, w, **_: (w @ x)[:, 0], ""),
        (
            "p = MatMul(w, table) q = MatMul(p, p) y = Gather(q, first)",
            lambda w, table, **_: (w @ table @ (w @ table))[0],
            "q",
        ),
        (
            "p = MatMul(x, w) m = ReduceMean(p, one) c = Sub(p, m) q = MatMul(c, w) y = Gather<axis=1>(q, first)",
            lambda x, w, **_: ((x @ w - (x @ w).mean(1, keepdim=True)) @ w)[:, 0],
            "q",
        ),
        (
            "p = MatMul(x, w) n = LayerNormalization<axis=1>(p, table) y = Gather<axis=1>(n, first)",
            lambda x, w, table, **_: F.layer_norm(x @ w, [4, 4], table)[:, 0],
            "",
        ),
        (
            "p = MatMul(x, w) q = MatMul(p, w) a = Gather<axis=1>(q, first) b = Gather<axis=1>(p, last) y = Mul(a, b)",
            lambda x, w, **_: (x @ w @ w)[:, 0] * (x @ w)[:, -1],
            "q",
        ),
        (
            "p = MatMul(x, w) a = Gather<axis=1>(p, last) q = MatMul(a, w) y = Gather(q, first)",
            lambda x, w, **_: ((x @ w)[:, -1] @ w)[0],
            "pq",
        ),
    ],
    ids=[
        "a block",
        "broadcast operands",
        "the batch axis",
        "a feature",
        "two positions",
        "a product over positions",
        "one tensor as input and weight",
        "a mean over positions",
        "a norm over positions",
        "another reader",
        "two picks in a row",
    ],
)
def test_the_loss_and_every_gradient_stay_as_they_are(body, formula, narrowed):
    model = gradients_model(body, "4, 4, 4")
    assert narrow_products(model) == narrowed
    check(model, formula, SHAPES)


def check(model, formula, shapes):
    arrays = {name: normal(*shape, seed=seed, scale=0.5) for seed, (name, shape) in enumerate(shapes.items())}
    tensors = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in arrays.items()}
    loss = formula(**tensors).sin().sum()
    loss.backward()
    session = onnxruntime.InferenceSession(model.SerializeToString())
    actual = dict(zip((output.name for output in session.get_outputs()), session.run(None, arrays), strict=True))
    assert_allclose(actual["loss"], loss.item(), atol=1e-5)
    for name, tensor in tensors.items():
        assert_allclose(actual[f"{name}_grad"], 0 if tensor.grad is None else tensor.grad, 1e-5, 1e-5, err_msg=name)


@pytest.mark.parametrize("length", [1, 4])
def test_a_length_that_may_turn_out_to_broadcast(length):
    model = gradients_model("p = MatMul(x, w) a = Add(p, table) q = MatMul(a, w) y = Gather<axis=1>(q, last)")
    assert narrow_products(model) == "q"
    check(model, lambda x, w, table, **_: ((x @ w + table) @ w)[:, -1], SHAPES | {"x": (3, length, 4)})


def test_ortmodule_draws_the_same_dropout_masks():
    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Dropout(0.3), torch.nn.Linear(9, 2))

        def forward(self, x):
            return self.layers(x)[:, 1]

    module, x, results = Classifier(), torch.from_numpy(normal(3, 5, 6)), []
    wrapped = ORTModule(module)
    wrapped(x)
    for model in (module, wrapped):
        torch.manual_seed(0)
        results.append(torch.autograd.grad(model(x).sin().sum(), list(module.parameters())))
    torch.testing.assert_close(*results)

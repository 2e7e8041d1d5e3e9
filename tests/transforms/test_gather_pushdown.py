"""A position is picked before the layers that treat positions alike. PyTorch, which picks it last, is the oracle."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import ortclip
from ortclip.torch import ORTModule
from tests.support import infer, normal, parse

# With every size alike, a wrong axis gives a wrong number rather than an error.
SHAPES = {"x": (4, 4, 4), "w": (4, 4), "table": (4, 4), "column": (4, 1), "bias": (4,)}
CONSTANTS = {"first": np.int64(0), "last": np.int64(-1), "two": np.int64([0, 2]), "one": np.int64([1])}
CONSTANTS |= {"back": np.int64([-1]), "lowest": np.int64([-9])}
CONSTANTS |= {"halves": np.int64([4, 2, 8]), "eighths": np.int64([2, 8, 4]), "cube": np.int64([4, 4, 4])}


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
        ("p = MatMul(x, w) y = Gather<axis=2>(p, first)", lambda x, w, **_: (x @ w)[..., 0], "p"),
        ("p = MatMul(x, w) y = Gather<axis=1>(p, two)", lambda x, w, **_: (x @ w)[:, [0, 2]], ""),
        ("p = MatMul(w, x) y = Gather<axis=1>(p, first)", lambda x, w, **_: (w @ x)[:, 0], "p"),
        (
            "t = Transpose<perm=[0, 2, 1]>(x) p = MatMul(x, t) s = Softmax(p) q = MatMul(s, x)"
            " y = Gather<axis=1>(q, last)",
            lambda x, **_: ((x @ x.mT).softmax(-1) @ x)[:, -1],
            "pq",
        ),
        (
            "p = MatMul(x, w) s = Softmax<axis=1>(p) q = MatMul(s, w) y = Gather<axis=1>(q, last)",
            lambda x, w, **_: ((x @ w).softmax(1) @ w)[:, -1],
            "q",
        ),
        (
            "p = MatMul(x, w) t = Transpose<perm=[2, 0, 1]>(p) y = Gather<axis=2>(t, last)",
            lambda x, w, **_: (x @ w).permute(2, 0, 1)[..., -1],
            "p",
        ),
        (
            "p = MatMul(x, w) r = Slice(p, back, lowest, one, back) y = Gather<axis=1>(r, first)",
            lambda x, w, **_: (x @ w)[:, -1],
            "",
        ),
        (
            "p = MatMul(x, w) r = Reshape(p, halves) y = Gather<axis=1>(r, last)",
            lambda x, w, **_: (x @ w).reshape(4, 2, 8)[:, -1],
            "",
        ),
        (
            "f = Flatten<axis=2>(x) p = MatMul(f, w) r = Reshape(p, eighths) y = Gather<axis=1>(r, last)",
            lambda x, w, **_: (x @ w).reshape(2, 8, 4)[:, -1],
            "",
        ),
        (
            "f = Flatten<axis=2>(x) g = Gemm<transB=1>(f, w, bias) r = Reshape(g, cube) p = MatMul(r, w)"
            " y = Gather<axis=1>(p, last)",
            lambda x, w, bias, **_: ((x @ w.T + bias) @ w)[:, -1],
            "p",
        ),
        (
            "p = MatMul(x, w) sizes = Shape(p) n = Cast<to=1>(sizes) s = ReduceSum(n) g = Gather<axis=1>(p, last)"
            " y = Div(g, s)",
            lambda x, w, **_: (x @ w)[:, -1] / 12,
            "",
        ),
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
        "attention",
        "a softmax over positions",
        "a transpose",
        "a reversal",
        "positions that are parts of rows",
        "positions that no input has",
        "positions folded into rows",
        "a reader of the shape",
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
    actual = infer(model, **arrays)
    assert_allclose(actual["loss"], loss.item(), atol=1e-5)
    for name, tensor in tensors.items():
        assert_allclose(actual[f"{name}_grad"], 0 if tensor.grad is None else tensor.grad, 1e-5, 1e-5, err_msg=name)


@pytest.mark.parametrize("length", [1, 4])
def test_a_length_that_may_turn_out_to_broadcast(length):
    model = gradients_model("p = MatMul(x, w) a = Add(p, table) q = MatMul(a, w) y = Gather<axis=1>(q, last)")
    assert narrow_products(model) == "q"
    check(model, lambda x, w, table, **_: ((x @ w + table) @ w)[:, -1], SHAPES | {"x": (3, length, 4)})


def test_what_only_gave_a_reshape_its_sizes_is_left_out():
    model = gradients_model(
        "p = MatMul(x, w) joined = Concat<axis=2>(p, x) leading = Shape<end=2>(joined) width = Shape(bias)"
        " sizes = Concat<axis=0>(leading, width) q = MatMul(p, w) r = Reshape(q, sizes) y = Gather<axis=1>(r, first)",
        "n, 4, 4",
    )
    assert narrow_products(model) == "pq"
    check(model, lambda x, w, **_: (x @ w @ w)[:, 0], SHAPES)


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_classifiers_last_block_runs_on_one_token(dynamo, tmp_path):
    from transformers import BertConfig, BertForSequenceClassification

    class Logits(BertForSequenceClassification):
        def forward(self, ids, mask):
            return super().forward(ids, mask).logits

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    module = Logits(BertConfig(vocab_size=30, initializer_range=0.5, **sizes)).eval()
    ids, mask = torch.randint(1, 30, (3, 7)), (torch.arange(7) < torch.tensor([[7], [4], [2]])).long()
    axes = {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}
    options = (
        {"optimize": False, "dynamic_shapes": axes} if dynamo else {"do_constant_folding": False, "dynamic_axes": axes}
    )
    example = ids[1:, :5], mask[1:, :5]
    torch.onnx.export(module, example, tmp_path / "bert.onnx", input_names=list(axes), dynamo=dynamo, **options)
    model, labels = ortclip.gradients(tmp_path / "bert.onnx", loss="cross_entropy"), torch.tensor([0, 1, 1])
    # In the second export the length is in doubt at the residual connection, so the pick stops there.
    (first,) = (node.output[0] for node in model.graph.node if node.op_type == ("Gelu" if dynamo else "Softmax"))
    assert next(v for v in model.graph.value_info if v.name == first).type.tensor_type.shape.dim[-2].dim_value == 1
    actual = infer(model, ids=ids.numpy(), mask=mask.numpy(), labels=labels.numpy())
    F.cross_entropy(module(ids, mask), labels).backward()
    for name, parameter in module.named_parameters():
        assert_allclose(actual[f"{name}_grad"], parameter.grad, rtol=1e-4, atol=1e-5, err_msg=name)

"""The canonical form has the numbers of the graph that it came from, in fewer forms."""

import numpy as np
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose

import ortclip
from ortclip.fusion.canonical.intrinsics import MASK_COUNTER, spell_out
from ortclip.fusion.canonical.rewriter import Canonical
from ortclip.graph.dataflow import remove_dead_nodes
from ortclip.graph.io import load_model
from tests.support import infer, normal, parse


def canonical(model, carries_state=False):
    form = Canonical.of(load_model(model), carries_state=carries_state)
    remove_dead_nodes(form.model.graph)
    return form


def operators(form):
    return [node.op_type for node in form.model.graph if node.op_type != "Constant"]


def results(form, **arrays):
    spell_out(form.model)
    return infer(ir.to_proto(form.model), **arrays)


X, W = normal(5, 3), normal(3, 3, seed=1)


@pytest.mark.parametrize(
    ("body", "left", "expected"),
    [
        ("a = Exp(x)  b = Exp(x)  y = Add(a, b)", ["Exp", "Add"], 2 * np.exp(X)),
        ("a = Flatten<axis=0>(x)  s = Shape(x)  b = Reshape(a, s)  y = Neg(b)", ["Neg"], -X),
        ("a = Transpose(x)  b = Transpose(a)  y = Neg(b)", ["Neg"], -X),
        ("t = Transpose(w)  y = Gemm(x, t)", ["Gemm"], X @ W.T),
        ("t = Gemm<transB=1>(w, x)  y = Transpose(t)", ["Gemm"], X @ W.T),
        ("s = Shape(x)  m = ReduceMax(x)  e = Expand(m, s)  y = Sub(x, e)", ["ReduceMax", "Sub"], X - X.max()),
    ],
    ids=["common subexpressions", "reshapes", "transposes", "an operand", "a result", "an expansion"],
)
def test_what_changes_no_number_is_gone(body, left, expected):
    form = canonical(parse(f"g (float[n, 3] x) => (float[n, 3] y) {{ {body} }}", w=W))
    assert operators(form) == left
    assert_allclose(results(form, x=X)["y"], expected, rtol=1e-5, atol=1e-6)


def test_no_tensor_is_kept_for_its_shape():
    form = canonical(parse("g (float[n, 3] x) => (int64[2] y) { a = Exp(x)  b = Transpose(a)  y = Shape(b) }"))
    assert "Exp" not in operators(form)
    assert results(form, x=X)["y"].tolist() == [3, 5]


def test_an_expansion_that_alone_gives_the_shape_stays():
    form = canonical(
        parse("g (float[n, 3] x) => (float[n, 3] y) { s = Shape(x)  e = Expand(v, s)  y = Add(e, v) }", v=W[0])
    )
    assert_allclose(results(form, x=X)["y"], np.broadcast_to(2 * W[0], X.shape))


@pytest.mark.parametrize(("operator", "is_proved"), [("MatMul(a, b)", True), ("Concat<axis=1>(a, a)", False)])
def test_two_lengths_of_one_name_are_equal_only_where_the_graph_needs_that(operator, is_proved):
    form = canonical(parse(f"g (float[n, 2, t] a, float[n, t, 2] b) => (float[n, ?, ?] y) {{ y = {operator} }}"))
    a, b = form.trace.inputs
    assert (a.dims[2] == b.dims[1]) == is_proved


@pytest.mark.parametrize(("group", "stride"), [(1, 1), (2, 2), (4, 1)])
def test_a_convolutions_weight_gradient_is_one_operator(group, stride):
    import torch

    x, w = normal(3, 4, 7, 6), normal(4, 4 // group, 3, 2, seed=1)
    body = f"y = Conv<group={group}, strides=[{stride}, 1]>(x, w)  z = Sin(y)  loss = ReduceSum<keepdims=0>(z)"
    form = canonical(ortclip.gradients(parse(f"g (float[n, 4, 7, 6] x) => (float loss) {{ {body} }}", w=w)))
    assert operators(form).count("ConvWeightGrad") == 1 and not {"Transpose", "Slice"} & set(operators(form))
    weight = torch.tensor(w, dtype=torch.float64, requires_grad=True)
    torch.nn.functional.conv2d(torch.tensor(x).double(), weight, None, (stride, 1), groups=group).sin().sum().backward()
    assert_allclose(results(form, x=x)["w_grad"], weight.grad, atol=2e-4)


@pytest.mark.parametrize(
    ("seed", "carries_state", "is_hashed"), [("", True, True), ("", False, False), ("<seed=1>", True, False)]
)
def test_dropout_is_a_hash_only_if_a_counter_can_advance_and_no_seed_was_given(seed, carries_state, is_hashed):
    body = f"rate = Constant<value=float{{0.25}}>()  on = Constant<value=bool{{1}}>()  y = Dropout{seed}(x, rate, on)"
    form = canonical(parse(f"g (float[n, 100] x) => (float[n, 100] y) {{ {body} }}"), carries_state)
    assert ("Uniform" in operators(form)) == (MASK_COUNTER in form.state) == is_hashed
    y = results(form, x=np.ones((400, 100), np.float32), **form.state)["y"]
    assert set(np.unique(y)) == {0, np.float32(1 / 0.75)} and abs(np.mean(y == 0) - 0.25) < 0.011  # five deviations


def test_a_cast_keeps_its_attributes():
    body = "c = Cast<to=19, saturate=0>(x)  y = Cast<to=1>(c)"
    form = canonical(parse(f"g (float[n, 3] x) => (float[n, 3] y) {{ {body} }}"))
    assert np.isinf(results(form, x=np.full((2, 3), 1e6, np.float32))["y"]).all()

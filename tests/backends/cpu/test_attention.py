import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ortclip
from tests.backends.cpu.comparison import compare, opened, operators, seeded
from tests.support import normal, parse

LOWEST = float(np.finfo(np.float32).min)
POSITIONS = """sizes = Shape<start=2>(s)  zero = Constant<value_int=0>()  one = Constant<value_int=1>()
    m = Gather(sizes, zero)  n = Gather(sizes, one)  key = Range(zero, n, one)  rows = Range(zero, m, one)
    last = Constant<value_ints=[1]>()  query = Unsqueeze(rows, last)"""
CAUSAL = f"{POSITIONS}  earlier = LessOrEqual(key, query)  seen = And(earlier, valid)"
ZEROED = "  undefined = IsNaN(p)  w = Where(undefined, nothing, p)"
PLAIN = "  p = Softmax(z)  w = Identity(p)"
# From the scores `s` to the weights `w`.
FORMS = {
    "no mask": "z = Mul(s, half)" + PLAIN,
    "lowest": CAUSAL + "  bias = Where(seen, nothing, lowest)  t = Mul(s, half)  z = Add(t, bias)" + PLAIN,
    "-inf": CAUSAL + "  bias = Where(seen, nothing, never)  z = Add(s, bias)  p = Softmax(z)" + ZEROED,
    "-inf kept": CAUSAL + "  z = Where(seen, s, never)" + PLAIN,
    "-10000": "bias = Where(valid, nothing, low)  t = Div(s, half)  z = Add(t, bias)" + PLAIN,
    "window": CAUSAL
    + """  reach = Constant<value_int=40>()  start = Sub(query, reach)  near = Greater(key, start)
        both = And(seen, near)  z = Where(both, s, lowest)"""
    + PLAIN,
    "triangle": """sizes = Shape<start=2>(s)  ones = ConstantOfShape<value=float[1]{1}>(sizes)
        shift = Constant<value_int=2>()  kept = Trilu<upper=0>(ones, shift)  hidden = Equal(kept, nothing)
        z = Where(hidden, never, s)"""
    + PLAIN,
    "upper triangle": """sizes = Shape<start=2>(s)  all = Expand(lowest, sizes)  shift = Constant<value_int=1>()
        upper = Trilu(all, shift)  first = Constant<value_ints=[0, 1]>()  bias = Unsqueeze(upper, first)
        z = Add(s, bias)"""
    + PLAIN,
    "soft cap": CAUSAL + "  t = Tanh(s)  u = Div(t, half)  z = Where(seen, u, lowest)" + PLAIN,
    "stored bias": "z = Add(s, table)" + PLAIN,
    "stored dropout": CAUSAL
    + "  z = Where(seen, s, lowest)  p = Softmax(z)  factor = Cast<to=1>(chosen)  w = Mul(p, factor)",
}


def attention(form, depth=12, width=20, wrt=("q", "k", "v")):
    """The heads lie within the rows, as a linear layer leaves them."""
    graph = f"""g (float[b, i, 3, {depth}] q, float[b, j, 3, {depth}] k, float[b, j, 3, {width}] v,
            bool[b, 1, 1, j] valid, float[1, 3, i, j] table, bool[b, 3, i, j] chosen, float[b, i, 3, {width}] dy)
            => (float loss) {{
        a = Transpose<perm=[0, 2, 1, 3]>(q)  scaled = Mul(a, half)  c = Transpose<perm=[0, 2, 3, 1]>(k)
        d = Transpose<perm=[0, 2, 1, 3]>(v)  s = MatMul(scaled, c)
        {FORMS.get(form, form)}
        mixed = MatMul(w, d)  y = Transpose<perm=[0, 2, 1, 3]>(mixed)
        terms = Mul(y, dy)  wide = Cast<to=11>(terms)  sum = ReduceSum<keepdims=0>(wide)  loss = Cast<to=1>(sum)
    }}"""
    numbers = {"half": 0.5, "nothing": 0, "lowest": LOWEST, "never": -np.inf, "low": -1e4}
    constants = "".join(f"{name} = Constant<value=float{{{np.float32(x)}}}>()  " for name, x in numbers.items())
    model = ir.from_proto(ortclip.gradients(parse(graph.replace("a = Tr", constants + "a = Tr", 1)), wrt=list(wrt)))
    model.graph.outputs.append(next(node.outputs[0] for node in model.graph if node.outputs[0].name == "y"))
    return ir.to_proto(model)


def batch(rows, queries, keys, depth=12, width=20, valid=slice(None)):
    random, seen = np.random.default_rng(0), np.zeros((rows, 1, 1, keys), bool)
    seen[:1, ..., valid] = seen[1:] = True
    table = normal(1, 3, queries, keys, seed=5)
    table[..., keys // 2 + 1 :] = LOWEST
    return {
        "q": normal(rows, queries, 3, depth, seed=1),
        "k": normal(rows, keys, 3, depth, seed=2),
        "v": normal(rows, keys, 3, width, seed=3),
        "dy": normal(rows, queries, 3, width, seed=4),
        "valid": seen,
        "table": table,
        "chosen": random.random((rows, 3, queries, keys)) < 0.8,
    }


@pytest.fixture(scope="module")
def sessions():
    made = {}

    def of(form):
        if form not in made:
            model = attention(form)
            made[form] = [opened(model, threads, threads > 0) for threads in (0, 1, 3)]
            ran = operators(made[form][1])
            assert ran.count("FlashAttention") == 2 and not {"Softmax", "FusedMatMul", "Trilu"} & set(ran)
        return made[form]

    return of


def agree(sessions, arrays, tolerance=2e-5):
    expected, alone, threaded = (session.run(arrays) for session in sessions)
    for wanted, first, second in zip(expected[1:], alone[1:], threaded[1:], strict=True):
        finite = np.isfinite(wanted)
        assert_array_equal(np.isfinite(first), finite)
        assert_allclose(first[finite], wanted[finite], 0, tolerance * np.abs(wanted[finite]).max(initial=1))
        assert_array_equal(first, second, strict=True)
    return alone


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", [(2, 1, 1), (1, 1, 70), (2, 7, 1), (2, 33, 31), (2, 149, 149), (1, 97, 301)])
def test_it_equals_the_operators(sessions, form, sizes):
    agree(sessions(form), batch(*sizes, valid=slice(max(1, sizes[2] // 3))))


@pytest.mark.parametrize("form", ["lowest", "-inf", "-inf kept", "-10000", "window"])
@pytest.mark.parametrize("valid", [slice(0), slice(70, None), slice(33, 34)], ids=["none", "padded on the left", "one"])
def test_queries_that_see_no_key(sessions, form, valid):
    # Beside -10000, a score keeps three decimals.
    agree(sessions(form), batch(2, 150, 150, valid=valid), 2e-3 if form == "-10000" else 2e-5)


@pytest.mark.parametrize("form", ["lowest", "-inf", "window"])
def test_a_head_that_several_tasks_share(sessions, form):
    agree(sessions(form), batch(1, 1201, 130))


@pytest.mark.parametrize("form", ["no mask", "-inf", "triangle"])
@pytest.mark.parametrize("sizes", [(0, 9, 9), (2, 0, 9), (2, 9, 0)])
def test_over_an_empty_axis_all_is_zero(sessions, form, sizes):
    arrays = batch(*sizes)
    _, *results = sessions(form)[1].run(arrays)
    for result, name in zip(results, ("q", "k", "v", "dy"), strict=True):
        assert_array_equal(result, np.zeros_like(arrays[name]), strict=True)


@seeded
@given(
    form=st.sampled_from(["lowest", "-inf", "-inf kept", "soft cap", "stored bias", "stored dropout"]),
    name=st.sampled_from(["q", "k", "v", "dy", "table"]),
    special=st.sampled_from([np.nan, np.inf, -np.inf]),
    place=st.sampled_from([0, 60, 139]),
)
def test_inf_and_nan_spread_as_in_the_graph_even_from_hidden_keys(sessions, form, name, special, place):
    arrays = batch(1, 140, 140, valid=slice(100))
    arrays[name][(0, 1, place, 139 - place) if name == "table" else (0, place, 1, 5)] = special
    agree(sessions(form), arrays)


def test_a_score_that_outweighs_its_mask_counts(sessions):
    arrays = batch(1, 100, 100, valid=slice(32))
    arrays["q"][..., 0], arrays["k"][..., 0] = 0, 0
    arrays["q"][0, 3, :, 0], arrays["k"][0, 90, :, 0] = 100, 150
    y = agree(sessions("-10000"), arrays)[-1]
    assert_allclose(y[0, 3], arrays["v"][0, 90], rtol=1e-6)


def test_a_row_far_below_the_others_in_its_band_keeps_all_its_keys(sessions):
    arrays = batch(1, 100, 100)
    arrays["table"][..., 32:], arrays["table"][..., 7, :32] = -5000, -5001
    agree(sessions("stored bias"), arrays, 1e-3)


@pytest.mark.parametrize(("depth", "width"), [(1, 1), (16, 32), (65, 33), (256, 7)])
def test_any_width_of_head(depth, width):
    compare(attention("lowest", depth, width), batch(2, 50, 70, depth, width), "FlashAttention", atol=1e-4)


@pytest.mark.parametrize("wrt", ["q", "k", "v"])
def test_one_gradient_alone(wrt):
    assert "Softmax" not in compare(attention("-inf", wrt=[wrt]), batch(2, 50, 70), "FlashAttention")


def test_scores_that_something_else_reads_are_stored():
    model = attention("stored bias", wrt=["q", "table"])
    assert "Softmax" in compare(model, batch(2, 20, 30), "FusedMatMul")


def test_operands_that_do_not_fit_are_refused(sessions):
    for name, other in [("v", batch(2, 9, 11)), ("valid", batch(2, 9, 11)), ("k", batch(3, 9, 10))]:
        with pytest.raises(ortclip.Error, match=r"do not fit|broadcast"):
            sessions("lowest")[1].run(batch(2, 9, 10) | {name: other[name]})


def test_against_pytorch_in_float64(sessions):
    import torch

    arrays = batch(2, 200, 200, valid=slice(120))
    q, k, v = (torch.from_numpy(arrays[name]).double().requires_grad_() for name in "qkv")
    seen = torch.from_numpy(arrays["valid"]) & torch.ones(200, 200, dtype=torch.bool).tril()
    heads = (x.transpose(1, 2) for x in (q, k, v))
    y = torch.nn.functional.scaled_dot_product_attention(*heads, seen, scale=0.5).transpose(1, 2)
    y.backward(torch.from_numpy(arrays["dy"]).double())
    for result, wanted in zip(sessions("-inf")[1].run(arrays)[1:], (q.grad, k.grad, v.grad, y.detach()), strict=True):
        assert_allclose(result, wanted, rtol=0, atol=2e-6 * wanted.abs().max().item())


@pytest.mark.parametrize(("precision", "error"), [("fp16", 1e-4), ("bf16", 1e-3)])
def test_in_16_bits_it_rounds_where_the_operators_do(precision, error):
    body = f"""q = MatMul(x, wq)  k = Transpose<perm=[0, 2, 1]>(x)  s = MatMul(q, k)  sizes = Shape(s)
        ones = ConstantOfShape<value=bool[1]{{1}}>(sizes)  seen = Trilu<upper=0>(ones)
        low = Constant<value=float{{{LOWEST}}}>()  z = Where(seen, s, low)  p = Softmax(z)  y = MatMul(p, x)"""
    model = parse(f"g (float[n, t, 16] x) => (float[n, t, 16] y) {{ {body} }}", wq=normal(16, 16, scale=0.1))
    options = {"optimizer": ortclip.SGD(1.0), "max_norm": None, "loss_scale": 1024.0, "loss": "mse"}
    step, arrays = ortclip.transform(model, precision=precision, **options), {"x": normal(2, 150, 16, seed=1)}
    fused, portable = (ortclip.Trainer(step, "cpu", fused=fused) for fused in (True, False))
    assert operators(fused._bound.session).count("FlashAttention") == 2
    losses = [trainer.step(arrays | {"labels": normal(2, 150, 16, seed=2)}).loss for trainer in (fused, portable)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    actual, expected = (trainer.weights()["wq"] - step.state["wq"] for trainer in (fused, portable))
    assert np.linalg.norm(actual - expected) < error * np.linalg.norm(expected)

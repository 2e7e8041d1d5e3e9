"""The kernels in 16 bits. On small whole numbers every sum is exact, so they must match the operators bit for bit."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import ortclip
from tests.backends.cpu.comparison import SPECIAL, declared, opened, operators, seeded
from tests.backends.cpu.test_convolution import convolutions
from tests.support import normal, parse

TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
PLAIN_SGD = {"optimizer": ortclip.SGD(1.0), "max_norm": None, "loss_scale": None}
precisions = st.sampled_from(["bf16", "bf16", "fp16"])


def rounded(x, precision):
    """By NumPy's and ml_dtypes' own conversions."""
    with np.errstate(over="ignore", invalid="ignore"):
        return x.astype(np.float32).astype(TYPES[precision].numpy()).astype(np.float64)


def whole(*shape, most, seed=0):
    return np.random.default_rng(seed).integers(-most, most + 1, shape).astype(np.float32)


def narrow_values(session):
    return sum(y.dtype == ir.DataType.BFLOAT16 for node in session.model.graph for y in node.outputs)


def same_updates(model, batch, precision, kernel, **options):
    step = ortclip.transform(model, precision=precision, **PLAIN_SGD, **options)
    portable, alone, threaded = (ortclip.Trainer(step, "cpu", fused=n > 0, threads=n or 1) for n in (0, 1, 3))
    assert kernel in operators(alone._bound.session)
    assert len({trainer.step(batch).loss for trainer in (portable, alone, threaded)}) == 1
    for name, expected in portable.weights().items():
        assert_array_equal(alone.weights()[name], expected)
        assert_array_equal(threaded.weights()[name], expected)
    return alone._bound.session


def scored(inputs, body, **weights):
    """A loss that is exact too, and that gives `y` a gradient of small whole numbers."""
    score = """three = Constant<value_float=3.0>()  fixed = Cast<to=7>(y)  back = Cast<to=1>(fixed)
        dy = Mod<fmod=1>(back, three)  terms = Mul(y, dy)  wide = Cast<to=11>(terms)
        sum = ReduceSum<keepdims=0>(wide)  loss = Cast<to=1>(sum)"""
    return parse(f"g ({declared(inputs)}) => (float loss) {{ {body}  {score} }}", **weights)


@seeded
@given(st.data(), precisions, st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_matmuls_round_their_operands_and_their_result(data, precision, flips_a, flips_b, is_stored, rectifies):
    """The sizes reach odd depths, several layers of depth, and more rows than one block of waiting sums has."""
    rows, depth, columns = (
        data.draw(st.sampled_from(x)) for x in ([1, 7, 50, 801], [1, 2, 33, 769, 1601], [1, 40, 401])
    )
    to, large = int(TYPES[precision]), data.draw(st.booleans())
    a, b = whole(rows, depth, most=2500 if large else 2) / 64, whole(depth, columns, most=2 if large else 2500, seed=1)
    arrays = {"x": a.T.copy() if flips_a else a, "w": b.T.copy() if flips_b else b}
    before, after = ("Neg", "Neg") if is_stored else ("Identity", "Identity")
    model = parse(
        f"""g ({declared(arrays)}) => (float[?, ?] y) {{
            u = {before}(x)  v = {before}(w)  a = Cast<to={to}>(u)  b = Cast<to={to}>(v)
            c = Gemm<transA={int(flips_a)}, transB={int(flips_b)}>(a, b)  d = {"Relu" if rectifies else "Identity"}(c)
            e = Cast<to=1>(d)  y = {after}(e)
        }}"""
    )
    expected = rounded(rounded(a, precision) @ rounded(b, precision), precision).astype(np.float32)
    expected = (np.maximum(expected, 0) if rectifies else expected) * (-1 if is_stored else 1)
    for threads in (1, 3):
        session = opened(model, threads)
        assert_array_equal(session.runtime.run(None, arrays)[0], expected)
    assert "FusedMatMul" in operators(session) and "Cast" not in operators(session)
    assert narrow_values(session) == (3 if is_stored and precision == "bf16" else 0)


@pytest.mark.parametrize("precision", TYPES)
def test_inf_and_nan_pass_through_a_matmul(precision):
    to, signalling = int(TYPES[precision]), np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32)
    x = np.pad(np.concatenate([SPECIAL[np.abs(SPECIAL) != np.float32(1e-40)], signalling])[:, None], [(0, 0), (0, 2)])
    arrays = {"x": x, "w": np.float32([[1, 0, -2], [0, 0, 0], [1, 1, 1]])}
    body = f"a = Cast<to={to}>(x)  b = Cast<to={to}>(w)  c = MatMul(a, b)  y = Cast<to=1>(c)"
    a, b = (rounded(array, precision) for array in arrays.values())
    [y] = opened(parse(f"g ({declared(arrays)}) => (float[?, ?] y) {{ {body} }}")).runtime.run(None, arrays)
    with np.errstate(invalid="ignore"):
        assert_array_equal(y, rounded((a[:, :, None] * b).sum(1), precision))


@settings(seeded, max_examples=40)
@given(convolutions(), precisions)
def test_convolutions_and_their_gradients(case, precision):
    node, shapes = case[0], {name: array.shape for name, array in case[1].items()}
    weights = {name: whole(*shapes[name], most=2, seed=seed) for seed, name in enumerate("wb", 1)}
    batch = {"image": whole(*shapes["x"], most=300 if precision == "bf16" else 3)}
    model = scored(batch, f"x = Add(image, shift)  y = {node}", shift=whole(*shapes["x"], most=1), **weights)
    same_updates(model, batch, precision, "Convolution")


@pytest.mark.parametrize(("precision", "opset"), [("fp16", 20), ("bf16", 20), ("bf16", 22)])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_weight_gradient_is_one_kernel(precision, opset, groups):
    graph = f"g (float[n, 4, 9, 9] x) => (float[n, 20, 7, 7] y) {{ y = Conv<group={groups}>(x, w) }}"
    step = ortclip.transform(parse(graph, opset, w=normal(20, 4 // groups, 3, 3)), loss="mse", precision=precision)
    ran = operators(ortclip.Trainer(step, "cpu", fused=True)._bound.session)
    assert ran.count("Convolution") == 2 and not {"Slice", "Transpose"} & set(ran)


@pytest.mark.parametrize("move", ["Slice(c, one, last, one)", "Transpose<perm=[1, 0]>(c)", "Expand(c, pair)"])
def test_the_runtime_moves_16_bit_values_between_kernels(move):
    body = f"""one = Constant<value_ints=[1]>()  last = Constant<value_ints=[99]>()
        pair = Constant<value_ints=[2, 1, 1]>()  h = MatMul(x, u)  a, b = Split<axis=1, num_outputs=2>(h)
        c = MatMul(a, v)  m = {move}  y = Neg(m)"""
    batch, weights = {"x": whole(20, 24, most=2)}, {"u": whole(24, 40, most=1), "v": whole(20, 20, most=1, seed=2)}
    assert narrow_values(same_updates(scored(batch, body, **weights), batch, "bf16", "FusedMatMul")) > 3


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize(("queries", "keys", "depth"), [(8, 9, 9), (49, 301, 16), (97, 33, 11)])
def test_attention_and_its_gradients(precision, queries, keys, depth):
    """With all of a row's weight on one key, or half on each of two, the softmax is exact."""
    body = """q = Add(x, dq)  k = Add(m, dk)  v = Add(m, dv)  turned = Transpose<perm=[0, 2, 1]>(k)
        s = MatMul(q, turned)  nothing = Constant<value_float=0.0>()  flat = Mul(s, nothing)
        z = Add(flat, bias)  p = Softmax(z)  w = Add(p, s)  y = MatMul(w, v)"""
    bias = np.full((1, queries, keys), -np.inf, np.float32)
    bias[0, np.arange(queries), np.arange(queries) % keys] = bias[0, :, -1] = 0
    batch = {"x": whole(2, queries, depth, most=1), "m": whole(2, keys, depth, most=1, seed=1), "bias": bias}
    sizes = {"dq": queries, "dk": keys, "dv": keys}
    weights = {name: whole(size, depth, most=1, seed=ord(name[1])) for name, size in sizes.items()}
    signature = f"float[n, {queries}, {depth}] x, float[n, {keys}, {depth}] m, float[1, {queries}, {keys}] bias"
    model = scored({}, body, **weights)
    model.graph.input.extend(parse(f"g ({signature}) => () {{}}").graph.input)
    same_updates(model, batch, precision, "FlashAttention")


def test_activations_and_gradients_lie_in_16_bits():
    batch = {"x": whole(50, 24, most=2)}
    weights = {"u": whole(24, 40, most=1, seed=1), "v": whole(40, 24, most=1, seed=2)}
    session = same_updates(
        scored(batch, "a = MatMul(x, u)  h = Relu(a)  y = MatMul(h, v)", **weights), batch, "bf16", "FusedMatMul"
    )
    wide = [
        y
        for node in session.model.graph
        if node.op_type == "FusedMatMul"
        for y in node.outputs
        if y.dtype == ir.DataType.FLOAT
    ]
    assert operators(session).count("FusedMatMul") == 5 and len(wide) == 1  # which the runtime's Cast reads


@pytest.mark.parametrize("precision", TYPES)
def test_a_recurrent_cell_and_its_gradients(precision):
    cell = """cell (float[n, 9] h, float[n, 9] row) => (float[n, 9] next, float[n, 9] kept) {
        mixed = MatMul(h, w)  raw = Add(mixed, row)  low = Constant<value_float=-3.0>()
        high = Constant<value_float=3.0>()  next = Clip(raw, low, high)  kept = Identity(next)
    }"""
    model = scored({}, f"last, y = Scan<num_scan_inputs=1, body={cell}>(first, x)", w=whole(9, 9, most=1, seed=1))
    model.graph.input.extend(parse("g (float[n, 9] first, float[t, n, 9] x) => () {}").graph.input)
    same_updates(model, {"first": whole(5, 9, most=1), "x": whole(4, 5, 9, most=1, seed=2)}, precision, "RecurrentCell")


def test_a_rounding_that_no_kernel_takes_runs_as_casts_in_a_branch():
    branch = "{0} () => (float[2, 3] {0}_y) {{ {0}_y = MatMul(x, {1}) }}"
    body = f"y = If<then_branch={branch.format('a', 'u')}, else_branch={branch.format('b', 'v')}>(flag)"
    model = scored({}, body, u=whole(3, 3, most=2), v=whole(3, 3, most=2, seed=1))
    model.graph.input.extend(parse("g (float[2, 3] x, bool flag) => () {}").graph.input)
    same_updates(model, {"x": whole(2, 3, most=300), "flag": np.array(True)}, "bf16", "If")

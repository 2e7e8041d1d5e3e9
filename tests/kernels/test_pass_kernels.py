"""The kernels of the forward and backward passes are held to the standard operators that they replace."""

import math

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ortclip
from ortclip.graph.io import load_model
from ortclip.runtime.providers import PROVIDERS
from ortclip.runtime.session import Session
from tests.support import normal, parse

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None, phases=["generate"])
SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -1e-30, 88.7, 88.8, -87.4, -103, -200, 3e38, -3e38])


def compare(model, inputs, kernel, rtol=1e-5, atol=1e-5):
    model = load_model(model)
    for node in model.graph:
        node.metadata_props.setdefault("namespace", "forward")
    ir.passes.common.ShapeInferencePass()(model)
    sessions = [Session(model, PROVIDERS["cpu"], threads=n, fused=n > 0) for n in (0, 1, 3)]
    assert kernel in {node.op_type for node in sessions[1].model.graph}
    expected, alone, threaded = (session.runtime.run(None, inputs) for session in sessions)
    for value, wanted, first, second in zip(sessions[1].model.graph.outputs, expected, alone, threaded, strict=True):
        assert_allclose(
            first, wanted, rtol, atol * max(1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0)), strict=True
        )
        if value.producer().op_type == kernel:
            assert_array_equal(first, second)


def with_gradients(node, arrays, **constants):
    """The node's output against random targets, and the gradient of each float input."""
    signature = ", ".join(
        f"{'float' if a.dtype.kind == 'f' else 'int64'}[{','.join('?' * a.ndim)}] {n}" for n, a in arrays.items()
    )
    signature = signature.replace(f"[{','.join('?' * arrays['w'].ndim)}] w", f"{list(arrays['w'].shape)} w")
    body = f"{'' if 'y = ' in node else 'y = '}{node} bent = Sin(y) wide = Cast<to=11>(bent)"
    body += " sum = ReduceSum<keepdims=0>(wide) loss = Cast<to=1>(sum)"  # the runtime's float32 sum drifts by 6e-5
    return ortclip.gradients(parse(f"g ({signature}) => (float loss) {{ {body} }}", **constants), wrt="*")


@st.composite
def convolutions(draw):
    rank, groups, transposed = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 3])), draw(st.booleans())

    def per_axis(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel, strides, dilations, pads = per_axis(1, 3), per_axis(1, 3), per_axis(1, 2), per_axis(0, 2, 2 * rank)
    batch, inputs, outputs = (
        draw(st.integers(1, 3)),
        draw(st.sampled_from([1, 3, 17])),
        draw(st.sampled_from([1, 9, 35])),
    )
    attributes = f"group={groups}, strides={strides}, dilations={dilations}, pads={pads}"
    if transposed:
        attributes += f", output_padding={[draw(st.integers(0, stride - 1)) for stride in strides]}"
    w = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    arrays = {
        "x": normal(batch, groups * inputs, *per_axis(5, 8)),
        "w": normal(*w, *kernel, seed=1, scale=0.1),
        "b": normal(groups * outputs, seed=2),
    }
    return f"{'ConvTranspose' if transposed else 'Conv'}<{attributes}>(x, w, b)", arrays


@seeded
@given(convolutions())
def test_convolutions_and_their_gradients(case):
    compare(with_gradients(*case), case[1], "Convolution")


def test_a_convolution_large_enough_for_threads_and_blocks():
    arrays = {"x": normal(5, 37, 19, 21), "w": normal(41, 37, 3, 3, seed=1, scale=0.05)}
    compare(with_gradients("Conv<pads=[1, 1, 1, 1]>(x, w)", arrays), arrays, "Convolution")


@seeded
@given(st.lists(st.sampled_from([0, 1, 5, 6, 17, 64, 300, 1601]), min_size=3, max_size=3), st.data())
def test_linear_layers_and_their_gradients(sizes, data):
    rows, depth, columns = sizes
    assume(rows * depth * columns < 3e7 and depth * columns)
    node, x, w = data.draw(
        st.sampled_from(
            [
                ("Gemm(x, w, b)", (rows, depth), (depth, columns)),
                ("Gemm<transA=1>(x, w, b)", (depth, rows), (depth, columns)),
                ("Gemm<transB=1>(x, w)", (rows, depth), (columns, depth)),
                ("Gemm<transA=1, transB=1>(x, w, b)", (depth, rows), (columns, depth)),
                ("t = Transpose<perm=[1, 0]>(w) p = MatMul(x, t) y = Add(b, p)", (2, rows, depth), (columns, depth)),
            ]
        )
    )
    arrays = {"x": normal(*x), "w": normal(*w, seed=1, scale=depth**-0.5)}
    compare(with_gradients(node, arrays, b=normal(columns, seed=2)), arrays, "Product")


def test_a_linear_layer_passes_on_inf_and_nan():
    x, w = normal(13, 9), normal(9, 21, seed=1)
    x[0, 0], x[12, 8], w[3, 20] = np.inf, np.nan, -np.inf
    model = parse("g (float[?, 9] x, float[9, 21] w) => (float[?, 21] y) { y = MatMul(x, w) }")
    compare(model, {"x": x, "w": w}, "Product")


@pytest.mark.parametrize("rows", [0, 2])
def test_a_convolution_passes_on_inf_and_nan_and_takes_an_empty_batch(rows):
    x = normal(rows, 2, 9, 9)
    x[:1, 0, 0, 0], x[1:, 1, 5, 5] = np.inf, np.nan
    model = parse("g (float[?, ?, ?, ?] x, float[3, 2, 2, 2] w) => (float[?, ?, ?, ?] y) { y = Conv(x, w) }")
    compare(model, {"x": x, "w": normal(3, 2, 2, 2)}, "Convolution")
    fused = Session(load_model(model), PROVIDERS["cpu"], threads=1, fused=True)
    for wrong in (normal(1, 3, 9, 9), normal(1, 2, 1, 9)):
        with pytest.raises(Exception, match="ortclip: an input"):
            fused.runtime.run(None, {"x": wrong, "w": normal(3, 2, 2, 2)}, fused.run_options)


@pytest.mark.parametrize(
    ("node", "w", "indices"),
    [
        ("Gather(w, i)", (7, 33), (4, 50)),
        ("Gather(w, i)", (7, 33), (0, 2)),
        ("Gather(w, i)", (7, 30011), (3,)),
        ("Gather<axis=1>(w, i)", (3, 7, 5), (9,)),
        ("Gather<axis=-1>(w, i)", (3, 7), (2, 9)),
        ("GatherElements<axis=1>(w, i)", (3, 7, 5), (3, 9, 5)),
        ("GatherElements<axis=1>(w, i)", (3, 7, 5), (2, 9, 4)),
    ],
)
def test_scatters_with_repeated_and_negative_indices(node, w, indices):
    arrays = {"w": normal(*w), "i": np.random.default_rng(0).integers(-7, 7, indices)}
    arrays["w"].flat[3] = np.nan
    compare(with_gradients(node, arrays), arrays, "ScatterAdd")


@pytest.mark.parametrize(
    ("operator", "exact", "units"),
    [("Exp", np.exp, 2), ("Tanh", np.tanh, 4), ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 3), ("Erf", None, 8)],
)
def test_transcendental_functions_against_float64(operator, exact, units):
    model = load_model(
        parse(f"g (float[1, ?] x) => (float[1, ?] y) <float[1, ?] n> {{ n = Neg(x) y = {operator}(n) }}")
    )
    for node in model.graph:
        node.metadata_props["namespace"] = "forward"
    session = Session(model, PROVIDERS["cpu"], threads=2, fused=True)
    assert session.fused
    x = np.float32([*np.linspace(-85, 85, 100_001), *np.linspace(-3, 3, 100_001), *np.logspace(-30, 0, 999), *SPECIAL])
    with np.errstate(over="ignore"):
        expected = (exact or np.vectorize(math.erf))(x.astype(np.float64)).astype(np.float32)
    assert_allclose(session.runtime.run(None, {"x": -x[None]})[0][0], expected, rtol=units * 2**-23, atol=1e-38)


@seeded
@given(st.lists(st.sampled_from([0, 1, 2, 7, 300]), min_size=2, max_size=4), st.data())
def test_elementwise_chains_broadcast(sizes, data):
    assume(np.prod(sizes) < 700_000)
    shapes = {name: [size if data.draw(st.booleans()) else 1 for size in sizes] for name in "abc"}
    arrays = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    arrays["a"].ravel()[:5] = SPECIAL[: min(5, arrays["a"].size)]
    every = f"[{','.join('?' * len(sizes))}]"
    model = parse(
        f"""g (float{every} a, float{every} b, float{every} c, bool{every} given) => (float{every} y, float{every} d) {{
            cube = Pow(b, three)  sum = Add(a, cube)  d = Sub(sum, c)  twice = Mul(d, three)  size = Mul(c, c)
            root = Sqrt(size)  above = Greater(b, c)  below = Less(a, root)  kept = Relu(b)  ratio = Div(twice, root)
            first = Where(above, ratio, kept)  second = Where(below, first, a)  y = Where(given, second, first)
        }}""",
        three=np.float32(3),
    )
    compare(model, arrays | {"given": normal(*shapes["b"], seed=9) > 0}, "Elementwise", atol=1e-7)


@pytest.mark.parametrize("length", [5, 200])
def test_long_chains_are_cut_into_programs_that_fit(length):
    names = [f"x{index}" for index in range(length)]
    nodes = " ".join(f"s{i + 1} = {'Add' if i % 2 else 'Sub'}(s{i}, {name})" for i, name in enumerate(names))
    inputs = ", ".join(f"float[?, 3] {name}" for name in ["s0", *names])
    arrays = {name: normal(4, 3, seed=seed) for seed, name in enumerate(["s0", *names])}
    compare(parse(f"g ({inputs}) => (float[?, 3] s{length}) {{ {nodes} }}"), arrays, "Elementwise", rtol=0, atol=0)

import math

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends.cpu.comparison import SPECIAL, compare, declared, opened, operators, seeded, with_gradients
from tests.support import normal, parse


@pytest.mark.parametrize(
    ("operator", "exact", "units"),
    [("Exp", np.exp, 2), ("Tanh", np.tanh, 4), ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 3), ("Erf", None, 8)],
)
def test_transcendental_functions_against_float64(operator, exact, units):
    model = parse(f"g (float[1, ?] x) => (float[1, ?] y) <float[1, ?] n> {{ n = Neg(x) y = {operator}(n) }}")
    session = opened(model, threads=2)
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


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_against_pytorch(approximate):
    import torch

    x = np.float32([[*np.linspace(-12, 12, 100_001), *SPECIAL[5:-2], np.nan]])
    session = opened(parse(f'g (float[1, ?] x) => (float[1, ?] y) {{ y = Gelu<approximate="{approximate}">(x) }}'))
    expected = torch.nn.functional.gelu(torch.from_numpy(x).double(), approximate=approximate).numpy()
    assert operators(session) == ["Elementwise"]
    assert_allclose(session.runtime.run(None, {"x": x})[0], expected, rtol=5e-7, atol=1e-6)


def test_masks_and_tests_for_nan_are_read_as_they_are():
    arrays = {"x": normal(5, 3, 77), "mask": normal(5, 1, 77, seed=1) > 0}
    arrays["x"].ravel()[: SPECIAL.size] = SPECIAL
    model = parse(
        f"""g ({declared(arrays)}) => (float[?, ?, ?] y) {{
            kept = Cast<to=1>(mask)  masked = Mul(x, kept)
            broken = IsNaN(masked)  y = Where(broken, kept, masked) }}"""
    )
    assert compare(model, arrays, "Elementwise", rtol=0, atol=0) == ["Elementwise"]


@pytest.mark.parametrize("bounds", [(0, 6), (1, -1), (-np.inf, np.inf)])
def test_clips_and_logic(bounds):
    arrays = {"x": normal(5, 3, 77, scale=4), "mask": normal(5, 1, 77, seed=1) > 0}
    arrays["x"].ravel()[: SPECIAL.size + 1] = [*SPECIAL, 6]
    model = parse(
        f"""g ({declared(arrays)}) => (float[?, ?, ?] y) {{
            clipped = Clip(x, low, high)  above = Greater(x, low)  below = Less(x, high)  inside = And(above, below)
            outside = Not(inside)  either = Or(outside, mask)  negated = Neg(x)
            y = Where(either, clipped, negated) }}""",
        low=np.float32(bounds[0]),
        high=np.float32(bounds[1]),
    )
    assert compare(model, arrays, "Elementwise", rtol=0, atol=0) == ["Elementwise"]


def test_a_value_is_not_stored_for_its_shape_alone():
    model = parse(
        """g (float[n, 3] x, float[1, 3] small) => (float[1, 1] y, int64[1] count) <float[n, 3] p> {
            p = Mul(small, x)  y = ReduceSum(p)  sizes = Shape(p)  count = ReduceProd(sizes) }"""
    )
    assert "Elementwise" not in compare(model, {"x": normal(5, 3), "small": normal(1, 3)}, "Reduction")


@settings(seeded, max_examples=200)
@given(st.lists(st.sampled_from([0, 1, 2, 3, 17, 70, 300, 20011]), min_size=2, max_size=4), st.data())
def test_sums_and_means_against_float64(sizes, data):
    assume(math.prod(size or 1 for size in sizes) < 700_000)
    rank, keep, mean = len(sizes), data.draw(st.booleans()), data.draw(st.booleans())
    axes = sorted(data.draw(st.sets(st.integers(0, rank - 1), min_size=1)))
    assume(not mean or all(sizes[axis] for axis in axes))
    arrays = {"a": normal(*sizes), "b": normal(*(size if data.draw(st.booleans()) else 1 for size in sizes), seed=1)}
    arrays["a"].ravel()[-1:] = data.draw(st.sampled_from([1, np.inf, np.nan]))
    y = "float" + f"[{','.join('?' * (rank if keep else rank - len(axes)))}]".replace("[]", "")
    model = parse(
        f"""g ({declared(arrays)}) => ({y} y) {{
            p = Mul(a, b)  y = Reduce{"Mean" if mean else "Sum"}<keepdims={keep:d}>(p, axes) }}""",
        axes=np.int64([axis - rank * data.draw(st.booleans()) for axis in axes]),
    )
    sessions, kept = [opened(model, threads) for threads in (1, 3)], sorted(set(range(rank)) - set(axes))
    assume(not kept or kept[-1] - kept[0] < len(kept))
    assert operators(sessions[0]) == ["Reduction"]
    terms, reduce = np.float64(arrays["a"] * arrays["b"]), np.mean if mean else np.sum
    alone, threaded = (session.runtime.run(None, arrays)[0] for session in sessions)
    size = reduce(np.abs(np.where(np.isfinite(terms), terms, 0)), tuple(axes)).max(initial=0)
    assert_allclose(alone, np.asarray(reduce(terms, tuple(axes), keepdims=keep), "f"), atol=5e-7 * size, strict=True)
    assert_array_equal(alone, threaded)


@pytest.mark.parametrize(
    "node",
    ["ReduceSum(p)", "ReduceMean(p, nothing)", "ReduceSum<noop_with_empty_axes=1>(p, nothing)", "ReduceSum(p, middle)"],
)
def test_sums_over_all_axes_none_and_the_middle_one(node):
    model = parse(
        f"g (float[?, ?, ?] x) => (float[?, ?, ?] y) {{ p = Mul(x, x)  y = {node} }}",
        nothing=np.int64([]),
        middle=np.int64([1]),
    )
    compare(model, {"x": normal(3, 5, 7)}, "Elementwise" if "noop" in node or "middle" in node else "Reduction")


@pytest.mark.parametrize(
    "node",
    ["LayerNormalization(x, w, w)", "scaled = Mul(x, w) y = Softmax(scaled)", "scaled = Add(x, w) y = Gelu(scaled)"],
)
def test_the_gradients_of_layers(node):
    arrays = {"x": normal(9, 31, 301), "w": normal(301, seed=1)}
    compare(with_gradients(node, arrays), arrays, "Reduction")


@pytest.mark.parametrize(("other", "expansions"), [("x", 0), ("second", 1), ("first", 1), ("small", 1)])
def test_an_expansion_goes_if_its_reader_broadcasts_anyway(other, expansions):
    model = parse(
        f"""g (float[n, 3] x, float[1, 3] small) => (float[n, 3] y) <float[n, 3] first, float[n, 3] second> {{
            sizes = Shape(x)  first = Expand(small, sizes)  second = Expand(small, sizes)  y = Mul(first, {other}) }}"""
    )
    assert compare(model, {"x": normal(5, 3), "small": normal(1, 3)}, "Elementwise").count("Expand") == expansions


def test_the_logarithm_is_right_to_two_last_bits():
    x = np.concatenate(
        [np.arange(1, 2**31 - 2**23, 4099, dtype=np.uint32).view(np.float32), 1 + normal(999) / 999, SPECIAL]
    )
    session = opened(parse("g (float[n, 1] x) => (float[n, 1] y) { y = Log(x) }"))
    assert operators(session) == ["Elementwise"]
    with np.errstate(all="ignore"):
        assert_allclose(session.run({"x": x[:, None]})[0][:, 0], np.log(x.astype(np.float64)), rtol=2.4e-7)


@pytest.mark.parametrize("dtype", [ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
def test_a_cast_to_16_bits_and_back_rounds_as_numpy_does(dtype):
    every_tie = np.arange(0, 2**32, 2**12, dtype=np.uint32)
    x = np.concatenate([every_tie - 1, every_tie, every_tie + 1]).view(np.float32)[:, None]
    session = opened(
        parse(f"g (float[n, 1] x) => (float[n, 1] y) {{ h = Cast<to={int(dtype)}>(x)  y = Cast<to=1>(h) }}")
    )
    assert operators(session) == ["Elementwise"]
    with np.errstate(all="ignore"):
        assert_array_equal(session.run({"x": x})[0], x.astype(dtype.numpy()).astype(np.float32))

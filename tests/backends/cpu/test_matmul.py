import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends.cpu.comparison import compare, declared, opened, operators, seeded, with_gradients
from tests.support import normal, parse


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
    compare(with_gradients(node, arrays, b=normal(columns, seed=2)), arrays, "FusedMatMul")


def test_a_linear_layer_passes_on_inf_and_nan():
    x, w = normal(13, 9), normal(9, 21, seed=1)
    x[0, 0], x[12, 8], w[3, 20] = np.inf, np.nan, -np.inf
    model = parse("g (float[?, 9] x, float[9, 21] w) => (float[?, 21] y) { y = MatMul(x, w) }")
    compare(model, {"x": x, "w": w}, "FusedMatMul")


@settings(seeded, max_examples=200)
@given(st.data())
def test_batches_in_any_layout_against_float64(data):
    rows, depth, columns = (data.draw(st.sampled_from([0, 1, 7, 13, 35, 50, 201])) for _ in range(3))
    batch = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 3]), min_size=1, max_size=2))
    leading = [[size if data.draw(st.booleans()) else 1 for size in batch] for _ in "ab"]
    leading[0] = leading[0][data.draw(st.integers(0, len(batch))) :]
    a, b = normal(*leading[0], rows, depth), normal(*leading[1], depth, columns, seed=1)
    orders = [data.draw(st.permutations(range(x.ndim))) for x in (a, b, b)]
    arrays = {n: x.transpose(np.argsort(order)).copy() for n, x, order in zip("ab", (a, b), orders, strict=False)}
    rectified = data.draw(st.booleans())
    model = parse(
        f"""g ({declared(arrays)}, float s, float[1] t) => (float[{",".join("?" * b.ndim)}] y) {{
            left = Transpose<perm={orders[0]}>(a)  scaled = Mul(s, b)  right = Transpose<perm={orders[1]}>(scaled)
            product = MatMul(left, right)  moved = Transpose<perm={orders[2]}>(product)  larger = Mul(moved, t)
            y = {"Relu" if rectified else "Identity"}(larger)
        }}"""
    )
    expected = (np.float64(a) @ np.float64(b)).transpose(orders[2]) * -1.5
    sessions = [opened(model, threads) for threads in (1, 3)]
    assert "MatMul" not in operators(sessions[0])
    feeds = arrays | {"s": np.array(0.5, np.float32), "t": np.float32([-3])}
    alone, threaded = (session.runtime.run(None, feeds)[0] for session in sessions)
    assert_allclose(alone, np.float32(np.maximum(expected, 0) if rectified else expected), 1e-5, 1e-4, strict=True)
    assert_array_equal(alone, threaded)


def test_attention_makes_no_copies_of_its_heads():
    arrays = {"x": normal(3, 21, 32), "w": normal(32, 32, seed=1, scale=0.2)}
    attention = """p = MatMul(x, w)  split = Reshape(p, heads)  size = Shape(split)
        q = Transpose<perm=[0, 2, 1, 3]>(split)  k = Transpose<perm=[0, 2, 3, 1]>(split)  sizes = Shape<start=2>(k)
        small = Mul(q, scale)  scores = MatMul(small, k)  weights = Softmax(scores)  mixed = MatMul(weights, q)
        joined = Transpose<perm=[0, 2, 1, 3]>(mixed)  same = Reshape(joined, size)  moved = Abs(sizes)"""
    model = parse(
        f"""g (float[n, t, 32] x, float[32, 32] w) => (float[n, t, 4, 8] y, int64[2] moved)
        <float[n, t, 4, 8] split, float[n, t, 4, 8] joined, float[n, t, 4, 8] same> {{ {attention} y = Neg(same) }}""",
        heads=np.int64([0, 0, 4, 8]),
        scale=np.float32(0.3),
    )
    ran = compare(model, arrays, "FusedMatMul")
    assert not {"Transpose", "Mul"} & set(ran)
    assert ran.count("Reshape") == 1


def test_a_product_that_has_other_readers_is_kept():
    arrays = {"x": normal(13, 400), "w": normal(400, 21, seed=1)}
    model = parse(
        f"""g ({declared(arrays)}) => (float[?, ?] p, float[?, ?] t, float[?, ?] r) {{
            p = MatMul(x, w)  t = Transpose(p)  r = Relu(t) }}"""
    )
    assert compare(model, arrays, "FusedMatMul").count("FusedMatMul") == 1


def test_relu_waits_for_the_whole_depth_and_passes_on_nan():
    arrays = {"x": normal(13, 1000), "w": normal(1000, 37, seed=1)}
    arrays["x"][3, 999] = np.nan
    model = parse(f"g ({declared(arrays)}) => (float[?, ?] y) {{ p = MatMul(x, w)  y = Relu(p) }}")
    session = opened(model)
    assert operators(session) == ["FusedMatMul"]
    assert_allclose(
        session.runtime.run(None, arrays)[0], np.maximum(np.float64(arrays["x"]) @ arrays["w"], 0), atol=1e-4
    )


@pytest.mark.parametrize("b", [(2, 8, 9), (3, 9, 9)])
def test_operands_that_do_not_fit_are_refused(b):
    arrays = {"a": normal(2, 9, 9), "b": normal(*b)}
    session = opened(parse(f"g ({declared(arrays)}) => (float[?, ?, ?] y) {{ y = MatMul(a, b) }}"))
    with pytest.raises(Exception, match="do not fit"):
        session.runtime.run(None, arrays, session.run_options)

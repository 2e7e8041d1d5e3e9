import numpy as np
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose

import ortclip
from tests.backends.cpu.comparison import compare, opened, operators
from tests.support import normal, parse

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(kind, attributes="", hidden=19, lengths=False, peepholes=False):
    """The gradients of all its inputs, and then its own outputs."""
    directions, states = 1 + ("bidirectional" in attributes), ["h", "c"][: 1 + (kind == "LSTM")]
    sizes = {"w": (GATES[kind] * hidden, 5), "r": (GATES[kind] * hidden, hidden), "b": (2 * GATES[kind] * hidden,)}
    sizes |= {"p": (3 * hidden,)} if peepholes else {}
    weights = {name: normal(directions, *size, seed=seed, scale=0.3) for seed, (name, size) in enumerate(sizes.items())}
    inputs = "".join(f", float[{directions}, rows, {hidden}] {name}" for name in states)
    outputs = ["y", *(f"{name}_last" for name in states)]
    sums = "".join(f"{y}_bent = Sin({y})  {y}_sum = ReduceSum<keepdims=0>({y}_bent)  " for y in outputs)
    graph = f"""g (float[time, rows, 5] x, int32[rows] n{inputs}) => (float loss) {{
        {", ".join(outputs)} = {kind}<hidden_size={hidden}{", " * bool(attributes)}{attributes}>(
            x, w, r, b, {"n" if lengths else ""}, {", ".join(states)}{", p" * peepholes})
        {sums}  loss = Sum({", ".join(f"{y}_sum" for y in outputs)})
    }}"""
    model = ir.from_proto(ortclip.gradients(parse(graph, **weights), wrt=["x", *states, *weights]))
    model.graph.outputs.extend(next(node for node in model.graph if node.op_type == kind).outputs)
    return ir.to_proto(model)


def batch(model, time, rows):
    shapes = {x.name: [size.dim_value or rows for size in x.type.tensor_type.shape.dim] for x in model.graph.input}
    arrays = {name: normal(*shapes[name], seed=7, scale=0.5) for name in "hc" if name in shapes}
    return arrays | {"x": normal(time, rows, 5), "n": np.arange(time, time + rows, dtype=np.int32) % (time + 1)}


def is_whole(ran):
    return not {"Scan", *GATES} & set(ran)


@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("LSTM", ""),
        ("LSTM", 'direction="bidirectional", clip=0.7'),
        ("LSTM", 'direction="reverse"'),
        ("GRU", "clip=0.7"),
        ("GRU", 'direction="bidirectional", linear_before_reset=1'),
        ("RNN", 'direction="reverse", activations=["Relu"]'),
        ("RNN", 'direction="bidirectional", clip=0.7'),
    ],
)
def test_a_layer_and_its_gradients_equal_the_operators(kind, attributes, lengths):
    model = layer(kind, attributes, lengths=lengths)
    assert is_whole(compare(model, batch(model, 6, 13), "RecurrentCell"))


@pytest.mark.parametrize(("hidden", "time", "rows"), [(2, 1, 1), (32, 2, 151), (67, 40, 7)])
def test_any_size(hidden, time, rows):
    model = layer("LSTM", hidden=hidden)
    assert is_whole(compare(model, batch(model, time, rows), "RecurrentCell"))


@pytest.mark.parametrize(("time", "rows"), [(0, 3), (3, 0)])
def test_over_an_empty_axis_the_weights_have_no_gradient(time, rows):
    model = layer("LSTM")
    session, arrays = opened(model), batch(model, time, rows)
    results = dict(zip(session.outputs, session.run(arrays), strict=True))
    assert results["y"].shape == (time, 1, rows, 19)
    assert_allclose(results["h_last"], arrays["h"])
    gradients = [result for name, result in results.items() if name[0] in "wrb"]
    assert len(gradients) == 3 and not any(map(np.any, gradients))


@pytest.mark.parametrize("options", [{"peepholes": True}, {"attributes": "input_forget=1"}])
def test_a_cell_that_the_kernel_lacks_stays_a_scan(options):
    model = layer("LSTM", **options)
    assert operators(opened(model)).count("Scan") == 1
    compare(model, batch(model, 5, 3), "RecurrentCell")


@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_that_the_layer_would_refuse_is_refused(length):
    model = layer("GRU", lengths=True)
    for fused in (False, True):
        with pytest.raises(ortclip.Error):
            opened(model, fused=fused).run(batch(model, 4, 2) | {"n": np.int32([2, length])})


def scan(body):
    return parse(
        f"""g (float[rows, 6] h, float[time, rows, 6] x, bool[time, rows, 1] on)
            => (float[rows, 6] last, float[time, rows, ?] y) {{
            last, y = Scan<num_scan_inputs=2, scan_input_directions=[1, 0], body=cell (
                float[rows, 6] s, float[rows, 6] row, bool[rows, 1] is_on
            ) => (float[rows, 6] next, float[rows, ?] out) {{
                {body}
            }}>(h, x, on)
        }}""",
        w=normal(6, 6, scale=0.4),
        v=normal(6, seed=1),
        one=normal(1, seed=2),
    )


@pytest.mark.parametrize("special", [0.5, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "body",
    [
        "m = MatMul(s, w)  z = Add(m, row)  t = Mul(z, v)  next = Where(is_on, t, s)  out = Concat<axis=1>(z, s, row)",
        "m = Gemm(row, w, v)  k = Gemm<transB=1>(m, w, one)  next = Sub(k, s)"
        "  a, b, out = Split<axis=1, num_outputs=3>(k)",
    ],
)
def test_a_scan_of_ones_own(body, special):
    arrays = {"h": normal(9, 6), "x": normal(4, 9, 6, seed=3), "on": normal(4, 9, 1) > -1}
    arrays["x"][2, 7, 3] = special
    assert "Scan" not in compare(scan(body), arrays, "RecurrentCell")


def test_rows_that_do_not_fit_are_refused():
    session = opened(scan("next = Where(is_on, row, s)  out = Neg(next)"))
    with pytest.raises(ortclip.Error, match="do not fit"):
        session.run({"h": normal(9, 6), "x": normal(4, 9, 6), "on": normal(3, 9, 1) > 0})

"""Models past the stated limits are refused before any work."""

import numpy as np
import onnx.parser
import pytest

import ortclip
from ortclip.graph import limits
from tests.support import mlp, normal, parse

HEADER = '<ir_version: 10, opset_import: ["": 20, "f": 1]>'


def calling(levels, calls, last="y = Relu(x)"):
    """Function i calls function i + 1 `calls` times."""
    header = '<domain: "f", opset_import: ["": 20, "f": 1]>'
    bodies = [" ".join(f"y{'_' * n} = f.F{i + 1}(x)" for n in range(calls)) for i in range(levels - 1)] + [last]
    functions = "\n".join(f"{header} F{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    graph = "g (float[n, 2] x) => (float[n, 2] y) <float[2] w = {1, 2}> { h = Mul(x, w) y = f.F0(h) }"
    return onnx.parser.parse_model(f"{HEADER} {graph} {functions}")


def test_functions_count_as_their_bodies():
    assert ortclip.transform(calling(limits.MOST_NESTING, 1)).parameters == ["w"]
    for model, message in (
        (calling(limits.MOST_NESTING + 1, 1), "limit of 24 levels"),
        (calling(2, 1, last="y = f.F0(x)"), "calls itself"),
        (calling(20, 10), "nodes, and the limit is 500,000"),
    ):
        with pytest.raises(ortclip.Error, match=message):
            ortclip.transform(model)


def test_too_many_nodes():
    model = mlp()
    model.graph.node.extend([model.graph.node[1]] * limits.MOST_NODES)
    with pytest.raises(ortclip.Error, match="500,003 nodes"):
        ortclip.transform(model)


def test_files_that_are_too_deep_or_too_large(tmp_path):
    opening = "y = If(c) <then_branch = g () => (y) {"
    (tmp_path / "deep.onnxtxt").write_text(f"{HEADER} g (bool c) => (y) {{ {opening * 100_000}")
    with (tmp_path / "large.onnx").open("wb") as file:
        file.truncate(2**31 + 1)
    for name, message in (("deep.onnxtxt", "nests"), ("large.onnx", "external data")):
        with pytest.raises(ortclip.Error, match=f"{name}: .*{message}"):
            ortclip.transform(tmp_path / name)


def test_declared_sizes():
    huge = np.array([2**20, 2**20])
    for model, message in (
        (parse("g (float[1048576, 1048576] x) => (y) { y = Mul(x, w) }", w=normal(1)), "'x' with the shape"),
        (parse(f"g (float{[1] * 33} x) => (y) {{ y = Mul(x, w) }}", w=normal(1)), "more axes"),
        (parse("g (float[1] x) => (y) { y = Expand(w, shape) }", w=normal(1), shape=huge), "'y' with the shape"),
    ):
        with pytest.raises(ortclip.Error, match=message):
            ortclip.transform(model)


@pytest.mark.parametrize("bounds", [(0, 2**40, 1), (2**62, -(2**62), -2), (0.0, 1.0, 1e-12), (0.0, np.inf, 1.0)])
def test_a_constant_range(bounds):
    graph = "g (float[1] x) => (y) { r = Range(start, end, by) c = Cast<to=1>(r) h = Mul(x, w) y = Add(h, c) }"
    with pytest.raises(ortclip.Error, match=r"'r' with the shape .* beyond the limit"):
        ortclip.transform(parse(graph, w=normal(1), **dict(zip(("start", "end", "by"), bounds, strict=True))))

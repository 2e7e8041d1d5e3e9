import numpy as np
import pytest

from ortclip import Error
from ortclip.graph.io import load_model, to_proto
from ortclip.graph.opset import modernized
from tests.autodiff.harness import parsed, run

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
OLD = [
    (7, "y = Softmax(x)"),
    (9, "y, unused = TopK<k=2, axis=1>(x)"),
    (10, "y = Dropout<ratio=0.9>(x)"),
    (10, "y = Pad<pads=[0, 1, 0, 0, 0, 2], value=3.0>(x)"),
    (11, "y = LogSoftmax<axis=0>(x)"),
    (11, "y = Hardmax(x)"),
    (11, "s = ReduceSum<axes=[1]>(x) \n y = Squeeze<axes=[1]>(s)"),
    (12, "y, unused = Split<axis=1, split=[1, 2]>(x)"),
    (13, "unused, y = Split<axis=2>(x)"),
    (17, "y = ReduceMax<axes=[0, 2], keepdims=0>(x)"),
]


@pytest.mark.parametrize(("opset", "body"), OLD)
def test_an_old_model_keeps_its_meaning(opset, body):
    model = parsed(f"old (float[n, 3, 4] x) => (y) {{ {body} }}", opset)
    new = modernized(load_model(model))
    assert new.opset_imports[""] == 20
    np.testing.assert_allclose(run(to_proto(new), {"x": X}), run(model, {"x": X}), atol=1e-6)


def test_the_given_model_is_left_alone():
    model = load_model(parsed("old (float[2] x) => (float[2] y) { y = Softmax<axis=0>(x) }", 11))
    before = to_proto(model)
    modernized(model)
    assert to_proto(model) == before


@pytest.mark.parametrize("opset", [6, 1000])
def test_an_opset_out_of_reach_is_refused(opset):
    with pytest.raises(Error, match=f"opset {opset}"):
        modernized(load_model(parsed("old (float[2] x) => (float[2] y) { y = Relu(x) }", opset)))

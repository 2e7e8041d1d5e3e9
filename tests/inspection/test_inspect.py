"""What `inspect` lists, and what it finds on data."""

import json

import numpy as np
import pytest

import ortclip
from tests.support import cli, mlp, mlp_batch, parse

ONES = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(("options", "whole", "shared"), [({}, 1, 2), ({"accumulate": 2, "ema": 0.9}, 2, 3)])
def test_ranks_share_even_one_large_table_evenly(options, whole, shared):
    weights = 4 * (600 * 100 + 100 + 100 * 3 + 3)
    result = ortclip.inspect(ortclip.transform(mlp(features=600, hidden=100), **options), ranks=3)
    expected = {"weights": whole * weights, "gradients": weights, "state": shared * weights / 3}
    assert result.to_json()["ranks"] == [pytest.approx(expected | {"total": sum(expected.values())}, rel=0.01)] * 3
    assert "Memory of the fullest of 3 ranks" in str(result)


@pytest.mark.parametrize("ranks", [0, 2.5, 10**9])
def test_a_senseless_number_of_ranks_is_refused(ranks):
    with pytest.raises(ortclip.Error, match="ranks must be"):
        ortclip.inspect(ortclip.transform(mlp()), ranks=ranks)


def test_parameters_state_and_memory():
    step = ortclip.transform(mlp(), precision="fp16", freeze="b2", groups=[ortclip.Group("w2", lr=0.1)])
    report = ortclip.inspect(step).to_json()
    rows = {row["name"]: (row["trained"], row["precision"], row["group"]) for row in report["parameters"]}
    assert rows == {
        "w1": (True, "float16", None),
        "b1": (True, "float16", None),
        "w2": (True, "float16", "group0"),
        "b2": (False, "float16", None),
    }
    assert "freeze" in report["parameters"][-1]["reason"]
    assert [value["name"] for value in report["inputs"]] == ["x", "labels"]
    memory = report["memory"]
    assert (memory["trained"], memory["frozen"], memory["slots"]["m"]) == (4 * (48 + 8 + 24), 4 * 3, memory["trained"])
    assert memory["trained"] + memory["state"] == sum(array.nbytes for array in step.state.values())


def summing(body, precision="fp16", scale=1, **weights):
    model = parse(f"net (float[N, 2] x) => (float loss) {{ {body} loss = ReduceSum<keepdims=0>(y) }}", **weights)
    return ortclip.transform(model, precision=precision, loss_scale=scale, train="w*")


def fault(step, x, **options):
    result = ortclip.inspect(step, data={"x": np.asarray(x, np.float32)}, **options)
    found = result.to_json()["data"]["non_finite"]
    assert result.passed == (found is None)
    return found and (found["stage"], found["layer"], found["found"], found["row"])


def test_overflow_in_the_forward_pass_is_traced_to_its_layer_and_batch():
    step = summing("[first] h = MatMul(x, w1) [second] y = MatMul(h, w2)", w1=ONES, w2=300 * ONES)
    assert fault(step, [[1, 1]]) is None
    assert fault(step, [[1, 1], [1, 1], [100, 100]], batch_size=2) == ("forward", "second", "inf", 2)
    assert fault(step, [[1, np.nan]]) == ("data", None, "NaN", 0)


def test_overflow_in_the_backward_pass():
    step = summing("[first] h = MatMul(x, w1) [second] y = MatMul(h, w2)", scale=1024, w1=ONES, w2=300 * ONES)
    assert fault(step, [[0.01, 0.01]]) == ("backward", "second", "inf", 0)
    arc = summing("h = MatMul(x, w1) [arc] y = Acos(h)", "fp32", w1=ONES)
    assert fault(arc, [[1, 0]])[:2] == ("backward", "arc")


def test_a_mask_of_minus_infinity_is_not_blamed():
    body = "[masked] s = Add(x, mask) [scores] h = MatMul(x, w) t = Add(s, h) y = Softmax(t)"
    step = summing(body, w=300 * ONES, mask=np.array([0, -np.inf], np.float32))
    assert fault(step, [[1, 1]]) is None
    assert fault(step, [[300, 300]]) == ("forward", "scores", "inf", 0)


@pytest.mark.parametrize(("precision", "scale"), [("fp16", 1), ("fp16", 1024), ("fp32", 1)])
def test_underflow_agrees_with_rounding_to_float16(precision, scale):
    gains = np.array([1, 1e-3, 1e-6, 1e-7, 1e-9, 1e-10, 1e-12, 0], np.float32)
    step = summing(
        "h = MatMul(x, w) [gain] y = Mul(h, gains)", precision, scale, w=np.ones((2, 8), np.float32), gains=gains
    )
    rows = {row["name"]: row for row in ortclip.inspect(step, data={"x": ONES[:1]}).to_json()["data"]["underflow"]}
    rounded = (scale * gains[:-1]).astype(np.float16)
    subnormal = (rounded > 0) & (rounded < np.finfo(np.float16).smallest_normal)
    for name in ("gain", "w"):
        assert (rows[name]["zero"], rows[name]["subnormal"]) == pytest.approx(((rounded == 0).mean(), subnormal.mean()))


def test_the_command(tmp_path):
    ortclip.transform(mlp(), precision="fp16", loss_scale=2**24).save(path := tmp_path / "step.onnx")
    np.savez(data := tmp_path / "data.npz", **mlp_batch())
    plain, overflowing = cli("inspect", path, "--json"), cli("inspect", path, "--data", data)
    assert (plain.returncode, json.loads(plain.stdout)["passed"], overflowing.returncode) == (0, True, 1)
    assert "The first inf appears in the backward stage" in overflowing.stdout
    with pytest.raises(ortclip.Error, match="has no array 'labels'"):
        ortclip.inspect(path, data={"x": mlp_batch()["x"]})
    with pytest.raises(ortclip.Error, match="is not a training step"):
        ortclip.inspect(mlp())
    (tmp_path / "step.safetensors").unlink()
    assert ortclip.inspect(path).passed
    with pytest.raises(ortclip.Error, match="needs its state file"):
        ortclip.inspect(path, data=data)


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_it_lists_the_kernels_and_why_a_region_has_none(provider, run):
    from tests.fusion.test_patterns import language_model

    ortclip.transform(language_model(scores_too=True), loss="cross_entropy").save("step.onnx")
    code, out, _ = run("inspect", "step.onnx", "--kernels", provider)
    taken, left = out.partition("\nKernels\n")[2].split("Left to the runtime")
    assert code == 0 and "MultiTensor" in taken and "FlashAttention" not in taken
    assert "FlashAttention" in left and "needs the scores in memory" in left
    assert ortclip.inspect("step.onnx").to_json()["kernels"] is None

"""What a diff reports for models, steps and checkpoints, and the command around it."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.numpy

import ortclip
from ortclip.inspection.diff.formula import part_lines
from tests.support import ROOT, cli, mlp, mlp_batch, normal, parse

HOSTILE = "</script><img src=x onerror=alert(1)>[red]\x1b[31m\nforged"


def net(body, inputs="float[N, 4] x", outputs="float[N, 4] y", opset=20, **weights):
    return parse(f"net ({inputs}) => ({outputs}) {{ {body} }}", opset, **weights)


def summary(a, b):
    changes = ortclip.diff(a, b).changes
    return [(c.action, c.subject, c.name, {key: (x["a"], x["b"]) for key, x in c.details.items()}) for c in changes]


def test_a_default_that_is_spelt_out_and_the_name_of_a_size_are_no_difference():
    assert not ortclip.diff(net("y = Softmax(x)"), net("y = Softmax<axis=-1>(x)", "float[M, 4] x", "float[M, 4] y"))


def test_an_opset_that_changes_a_default():
    assert summary(net("y = Softmax(x)", opset=11), net("y = Softmax(x)")) == [
        ("changed", "opset", "ai.onnx", {"version": (11, 20)}),
        ("changed", "node", "y", {"axis": (1, -1)}),
    ]


def test_inputs_outputs_and_their_types():
    wider = net("y = Relu(x) z = Neg(x)", "double[N, 5] x, bool flag", "double[N, 5] y, double[N, 5] z")
    found = summary(net("y = Relu(x)"), wider)
    assert ("changed", "input", "x", {"type": ("float32", "float64"), "shape": (["?0", 4], ["?0", 5])}) in found
    assert {entry[:3] for entry in found} == {
        *(("changed", "input", "x"), ("added", "input", "flag"), ("changed", "output", "y")),
        *(("added", "node", "z"), ("added", "output", "z")),
    }


def test_swapped_inputs_are_a_difference_and_renamed_ones_are_only_noted():
    inputs = "float[N, 4] a, float[N, 4] b"
    swapped = summary(net("y = Sub(a, b)", inputs), net("y = Sub(b, a)", inputs))
    assert swapped == [("rewired", "node", "y", {"input 0": ("a", "b"), "input 1": ("b", "a")})]
    renamed = ortclip.diff(net("y = Relu(x)"), net("y = Relu(z)", "float[N, 4] z"))
    assert not renamed
    assert renamed.to_json()["renamed"] == [{"subject": "input", "a": "x", "b": "z"}]


def test_weights_report_their_largest_and_relative_change():
    def weighted(*values, dtype=np.float32):
        return net("y = Add(x, w)", w=np.array(values, dtype))

    (change,) = ortclip.diff(weighted(3, 4, 0, 0), weighted(3, 4, 0, -0.5)).changes
    assert (change.subject, change.largest, change.relative) == ("weight", 0.5, 0.1)
    assert not ortclip.diff(weighted(np.nan, np.inf), weighted(np.nan, np.inf))
    assert ortclip.diff(weighted(1, np.inf), weighted(np.nan, np.inf)).changes[0].largest == np.inf
    assert summary(weighted(1), weighted(1, 2))[0][3]["shape"] == ([1], [2])
    assert summary(weighted(1), weighted(1, dtype=np.float16))[0][3]["type"] == ("float32", "float16")


def test_functions_are_compared_by_their_bodies():
    def calling(name, operator):
        return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20, "my": 1]>
            net (float[4] x) => (float[4] y) {{ y = my.{name}(x) }}
            <domain: "my", opset_import: ["": 20]> {name} (a) => (b) {{ h = Neg(a)  b = {operator}(h) }}""")

    assert not ortclip.diff(calling("F", "Relu"), calling("G", "Relu"))
    (change,) = ortclip.diff(calling("F", "Relu"), calling("F", "Tanh")).changes
    assert (change.scope, change.details) == ("my::F", {"operator": {"a": "Relu", "b": "Tanh"}})


def test_external_weights_are_streamed(tmp_path):
    count, size = 64, 2**20
    model = net(f"y = Sum(x, {', '.join(f'w{i}' for i in range(count))})")
    for i in range(count):
        weight = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[size], data_location=1)
        weight.external_data.add(key="location", value="weights")
        weight.external_data.add(key="offset", value=str(4 * size * i))
    for name, last in (("a", 1), ("b", 3)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.onnx").write_bytes(model.SerializeToString())
        with open(tmp_path / name / "weights", "wb") as file:
            file.seek(4 * (size * count - 1))
            file.write(np.float32(last).tobytes())
    diff = ortclip.diff  # imported before the measuring starts
    tracemalloc.start()
    (change,) = diff(tmp_path / "a" / "model.onnx", tmp_path / "b" / "model.onnx").changes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (change.name, change.largest, change.relative) == ("w63", 2, 2)
    assert peak < 4 * size * count / 10


def test_data_names_the_first_tensor_that_differs():
    body = "a = Neg(x) b = LeakyRelu<alpha={}>(a) y = Tanh(b)"
    a, b = net(body.format(0.1)), net(body.format(0.2))
    x = -np.ones((8, 4), np.float32)
    assert ortclip.diff(a, b, data={"x": x}).to_json()["data"]["first"] is None
    x[5, 0] = 10
    first = ortclip.diff(a, b, data={"x": x}, batch_size=4).to_json()["data"]["first"]
    assert (first["a"], first["operator"], first["row"], first["largest"]) == ("b", "LeakyRelu", 4, 1.0)


def test_data_finds_where_a_step_leaves_its_model_or_another_step():
    full, half = ortclip.transform(mlp()), ortclip.transform(mlp(), precision="fp16")
    assert ortclip.diff(mlp(), full, data=mlp_batch()).to_json()["data"]["first"] is None
    assert ortclip.diff(mlp(), half, data=mlp_batch()).to_json()["data"]["first"]["a"] == "h"
    clipped = ortclip.transform(mlp(), max_norm=0.01)
    assert ortclip.diff(full, clipped, data=mlp_batch()).to_json()["data"]["first"]["node"].startswith("clip/")


def test_data_with_float16_models_and_with_a_graphs_own_gradients():
    half = net("h = Mul(x, x) y = Sqrt(h)", "float16[N, 4] x", "float16[N, 4] y")
    first = ortclip.diff(net("h = Mul(x, x) y = Sqrt(h)"), half, data={"x": np.full((1, 4), 300.0)}).to_json()["data"]
    assert (first["first"]["node"], first["first"]["largest"]) == ("h", np.inf)
    own = ortclip.gradients(mlp())
    report = ortclip.diff(own, ortclip.transform(own), data=mlp_batch()).to_json()["data"]
    assert report["tensors"] >= 3 and report["first"] is None


def test_a_model_against_its_step():
    step = ortclip.transform(mlp(), precision="fp16", max_norm=0.5)
    result = ortclip.diff(mlp(), step)
    report, text = result.to_json(), str(result)
    stages = {stage["name"]: stage for stage in report["stages"]}
    assert {"cast", "loss", "loss_scale", "backward", "unscale", "norm", "clip", "optimizer"} <= stages.keys()
    assert sum(stage["nodes"] for stage in stages.values()) == len(step.model.graph)
    assert stages["clip"]["settings"]["max_norm"] == 0.5
    assert [(change["name"], change["details"]["type"]["b"]) for change in report["forward"]] == [
        ("h", "float16"),
        ("logits", "float16"),
    ]
    assert result and not result.changes
    assert "2 computed in float16: Gemm (2)" in text
    assert len(text.splitlines()) <= 24


def test_a_step_of_another_model_or_with_an_edited_forward_pass_is_noticed():
    step = ortclip.transform(mlp())
    step.state["b1"] = step.state["b1"] + 1
    next(node for node in step.model.graph if node.op_type == "Tanh").op_type = "Relu"
    report = ortclip.diff(mlp(), step).to_json()
    assert [change["name"] for change in report["changes"]] == ["b1"]
    assert [change["details"] for change in report["forward"]] == [{"operator": {"a": "Tanh", "b": "Relu"}}]


def test_a_forward_pass_that_is_wired_differently_is_noticed():
    step = ortclip.transform(mlp(), precision="fp16")
    values = {value.name: value for node in step.model.graph for value in node.outputs}
    values["logits"].producer().inputs[0].producer().replace_input_with(0, values["h"])
    assert ortclip.diff(mlp(), step).to_json()["forward"][-1]["details"]["input 0"] == {"a": "a", "b": "h"}


def test_formulas_come_from_the_nodes():
    step = ortclip.transform(mlp())
    assert "clip/coefficient = min(1.0, max_norm / (unscale/norm + 1e-06))" in part_lines(
        ortclip.diff(mlp(), step).steps(), "clip", None
    )
    update = part_lines(ortclip.diff(mlp(), step).steps(), None, "w1")
    assert {"  new_m = beta1 * m + m_gain * t1", "  m.next = where(apply, new_m, m)"} <= set(update)
    next(node for node in step.model.graph if node.name == "clip/coefficient").op_type = "Max"
    marked = part_lines(ortclip.diff(ortclip.transform(mlp()), step).steps(), "clip", None)
    assert [line[:24] for line in marked] == ["- clip/coefficient = min", "+ clip/coefficient = max"]
    with pytest.raises(ortclip.Error, match="Did you mean 'clip'"):
        part_lines(ortclip.diff(mlp(), step).steps(), "clipp", None)


def test_steps_show_changed_settings_first():
    a, b = ortclip.transform(mlp()), ortclip.transform(mlp(), optimizer=ortclip.AdamW(lr=0.5), clip_eps=0.25)
    assert not ortclip.diff(a, ortclip.transform(mlp()))
    result = ortclip.diff(a, b)
    assert [(change.subject, change.name) for change in result.changes[:2]] == [
        ("setting", "optimizer.lr"),
        ("setting", "clip_eps"),
    ]
    assert [change.subject for change in result.changes[2:]] == ["node", "state"]
    assert str(result).splitlines()[3:5] == ["Settings", "  ~ optimizer.lr: 0.001 -> 0.5"]


def test_checkpoints(tmp_path):
    weights = {"w": normal(3, 3), "same": normal(2), "ortclip/updates": np.array(1)}
    safetensors.numpy.save_file(weights, a := tmp_path / "a.safetensors")
    safetensors.numpy.save_file(
        weights | {"w": 2 * weights["w"], "ortclip/updates": np.array(7)}, b := tmp_path / "b.safetensors"
    )
    assert not ortclip.diff(a, a)
    weight, count = ortclip.diff(a, b).changes
    assert (weight.name, weight.largest, weight.relative) == ("w", np.abs(weights["w"]).max(), pytest.approx(1))
    assert (count.subject, count.details) == ("state", {"value": {"a": 1, "b": 7}})
    b.write_bytes(b.read_bytes()[:-3])
    with pytest.raises(ortclip.Error, match="not a whole safetensors file"):
        ortclip.diff(a, b)


def test_the_command_exits_like_diff_and_keeps_names_as_text(tmp_path):
    hostile = net("h = Neg(x) y = Relu(h)")
    hostile.graph.node[0].name = HOSTILE
    onnx.save(net("y = Relu(x)"), a := tmp_path / "a.onnx")
    onnx.save(hostile, b := tmp_path / "b.onnx")
    same, differs, broken = cli("diff", a, a, "--json"), cli("diff", a, b), cli("diff", a, b, "--html", a)
    assert (same.returncode, differs.returncode, broken.returncode) == (0, 1, 2)
    assert "[red]\\x1b[31m\\nforged" in differs.stdout and "\x1b" not in differs.stdout
    assert "would be overwritten" in broken.stderr
    manual = (ROOT / "docs" / "diff.md").read_text(encoding="utf-8")
    keys = [*json.loads(same.stdout), *ortclip.diff(a, b).to_json()["changes"][0]]
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_diff_and_inspect_need_no_runtime(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    ortclip.transform(mlp()).save(tmp_path / "step.onnx")
    program = """import sys; sys.modules["onnxruntime"] = None; import ortclip
print(ortclip.diff("model.onnx", "step.onnx"), ortclip.inspect("step.onnx"))
ortclip.inspect("step.onnx", data={})"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "Forward graph" in run.stdout and "Audit" in run.stdout
    assert "pip install onnxruntime" in run.stderr

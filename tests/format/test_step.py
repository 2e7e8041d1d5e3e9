"""The step's two files, as outside programs see them."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_allclose

import ortclip
from tests.support import infer, mlp, mlp_batch, normal, parse

BARE_LOOP = """
import sys
import numpy as np, onnxruntime, safetensors.numpy

x = np.random.default_rng(0).standard_normal((64, 6)).astype(np.float32)
batches, losses = [{"x": x, "labels": x[:, :3].argmax(1)}] * 100, []
session = onnxruntime.InferenceSession("model.train.onnx")
state = safetensors.numpy.load_file("model.train.safetensors")
names = [output.name for output in session.get_outputs()]
for batch in batches:
    out = dict(zip(names, session.run(None, state | batch)))
    state = {key: out.get(key + ".next", value) for key, value in state.items()}
    losses.append(float(out["loss"]))
safetensors.numpy.save_file(state, "end.safetensors")
assert "ortclip" not in sys.modules
print(losses)
"""


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "target": "cpu", "accumulate": 2}])
def test_the_bare_loop_trains_without_ortclip(tmp_path, options):
    step = ortclip.transform(mlp(), optimizer=ortclip.AdamW(lr=0.05), **options)
    step.save(tmp_path / "model.train.onnx")
    run = subprocess.run([sys.executable, "-c", BARE_LOOP], cwd=tmp_path, capture_output=True, text=True, check=True)
    losses, trainer = json.loads(run.stdout), ortclip.Trainer(step, "cpu")
    assert losses[-1] < losses[0] / 10
    assert not run.stderr
    assert_allclose(losses[:10], [trainer.step(mlp_batch(64)).loss for _ in range(10)], rtol=1e-4)
    trainer.load(tmp_path / "end.safetensors")  # it has no metadata
    assert trainer.step(mlp_batch(64)).loss < losses[0] / 10


def test_the_files_keep_the_format(tmp_path):
    ortclip.transform(mlp(), freeze="w1").save(tmp_path / "step.onnx")
    model, state = onnx.load(tmp_path / "step.onnx"), safetensors.numpy.load_file(tmp_path / "step.safetensors")
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, model.opset_import[0].version) == (10, 20)
    assert {value.name for value in model.graph.input} == {*state, "x", "labels"}
    assert {key for key in state if not key.startswith("ortclip/")} == {"b1", "w2", "b2"}
    assert {"ortclip/lr", "ortclip/max_norm"} <= state.keys()
    assert [tensor.name for tensor in model.graph.initializer] == ["w1"]
    reports = {v.name: len(v.type.tensor_type.shape.dim) for v in model.graph.output if v.name[:-5] not in state}
    assert reports == dict.fromkeys(["loss", "grad_norm", "loss_scale", "skipped", "updated"], 0)
    assert "clip/coefficient" in {node.name for node in model.graph.node}
    assert all(any(entry.key == "namespace" for entry in node.metadata_props) for node in model.graph.node)
    with safetensors.safe_open(tmp_path / "step.safetensors", "numpy") as file:
        (metadata,) = file.metadata().values()
    assert json.loads(metadata)["format"] == 1


def test_the_same_input_gives_the_same_bytes(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    for seed in "12":
        command = [sys.executable, "-m", "ortclip", "transform", "model.onnx", "-o", f"{seed}.onnx", "--no-decay"]
        subprocess.run(
            [*command, "--precision", "fp16"], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}, check=True
        )
    for suffix in (".onnx", ".safetensors"):
        assert (tmp_path / f"1{suffix}").read_bytes() == (tmp_path / f"2{suffix}").read_bytes()


def clashing():
    return parse(
        """g (float[n, 6] x) => (float[n, 300] loss, float[n, 300] other) {
            grad_norm = MatMul(x, loss_scale)
            "w.next" = Mul(grad_norm, w)
            loss = MatMul("w.next", updated)
            other = MatMul(x, skipped)
        }""",
        loss_scale=normal(6, 6), w=normal(6), updated=normal(6, 300), skipped=normal(6, 300, seed=1),
    )  # fmt: skip


@pytest.mark.parametrize("as_ir", [False, True])
def test_clashing_names_train_and_export_and_the_model_is_not_modified(tmp_path, as_ir):
    model = ir.from_proto(clashing()) if as_ir else clashing()
    before = (ir.to_proto(model) if as_ir else model).SerializeToString()
    ortclip.transform(model, freeze="updated").save(tmp_path / "step.onnx")
    assert (ir.to_proto(model) if as_ir else model).SerializeToString() == before

    trainer, batch = ortclip.Trainer(tmp_path / "step.onnx", "cpu"), mlp_batch()
    trainer.step(batch)
    trainer.export(tmp_path / "tuned.onnx")
    tuned, original = infer(tmp_path / "tuned.onnx", x=batch["x"]), infer(clashing(), x=batch["x"])
    logits = tuned["loss"].astype(np.float64)
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(16), batch["labels"]])
    assert trainer.step(batch).loss == pytest.approx(expected, rel=1e-5)
    assert_allclose(tuned["other"], original["other"])  # its weight is no part of the loss, and is kept all the same
    assert not np.allclose(tuned["loss"], original["loss"])


@pytest.mark.parametrize("opset", [11, 13, 18, 23])
def test_export_keeps_inputs_outputs_and_opset(tmp_path, opset):
    model = mlp()
    model.opset_import[0].version = opset
    trainer = ortclip.Trainer(ortclip.transform(model), "cpu")
    trainer.step(mlp_batch())
    trainer.export(tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    assert (tuned.graph.input, tuned.graph.output, tuned.opset_import) == (
        model.graph.input,
        model.graph.output,
        model.opset_import,
    )
    for tensor in tuned.graph.initializer:
        assert_allclose(onnx.numpy_helper.to_array(tensor), trainer.weights()[tensor.name], rtol=0)


def test_a_step_with_fixed_sizes_keeps_the_count_that_ranks_replace():
    step = ortclip.transform(mlp(), loss="mse", shapes={"batch": 4})
    assert step.signature.cut.count in {x.name for node in step.model.graph for x in node.inputs if x is not None}

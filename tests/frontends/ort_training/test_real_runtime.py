"""Fresh artifacts from the real onnxruntime-training, which replaces onnxruntime and so gets its own environment."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import ortclip
from tests.frontends.ort_training.fixtures import GRAPHS, largest_difference, ported_script, section
from tests.support import ROOT, export_torch, infer, normal
from tests.test_docs import blocks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("onnxruntime-training"),
    pytest.mark.skipif(sys.version_info >= (3, 12), reason="onnxruntime-training has no wheel for this Python"),
]


class Net(nn.Module):
    def __init__(self, body, features):
        super().__init__()
        self.body, self.head = body, nn.Linear(features, 4)

    def forward(self, x):
        return self.head(self.body(x))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(9, 5), kind(5, 6)

    def forward(self, x):
        return self.cell(self.embedding(x).transpose(0, 1))[0].mean(0)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.wide = nn.LayerNorm(6), nn.Linear(6, 6)

    def forward(self, x):
        a, b = self.wide(self.norm(x)).split([3, 3], dim=-1)
        return torch.cat([nn.functional.gelu(a) * b, nn.functional.silu(b) / 3], -1).softmax(-1).flatten(1)


class WithLoss(Net):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x), labels)


def dense():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh())


def convolutional():
    layers = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers)


ROWS, IDS = normal(5, 6), np.arange(15).reshape(5, 3) % 9
CLASSES, TARGET = {"labels": np.array([0, 3, 1, 0, 2])}, {"target": np.abs(normal(5, 4, seed=1, scale=0.3))}
PADDED = {"labels": np.array([0, -1, 1, -1, 2])}
# The model, its input, the labels, the loss and the optimizer.
CASES = {
    "cross_entropy": (lambda: Net(dense(), 8), ROWS, PADDED, "CrossEntropyLoss", "adamw"),
    "mse": (lambda: Net(dense(), 8), ROWS, TARGET, "MSELoss", "sgd"),
    "l1": (lambda: Net(dense(), 8), ROWS, TARGET, "L1Loss", "uncorrected"),
    "bce": (lambda: Net(dense(), 8), ROWS, TARGET, "BCEWithLogitsLoss", "tuned"),
    "ignoring_zero": (lambda: Net(dense(), 8), ROWS, CLASSES, "ignoring_zero", "tuned"),
    "summed": (lambda: Net(dense(), 8), ROWS, PADDED, "summed", "sgd"),
    "penalized": (lambda: Net(dense(), 8), ROWS, PADDED, "penalized", "adamw"),
    "own_loss": (lambda: WithLoss(dense(), 8), ROWS, {"labels": np.array([0, -100, 1, 3, 2])}, "own", "adamw"),
    "convolutional": (lambda: Net(convolutional(), 12), normal(5, 2, 6, 6), CLASSES, "CrossEntropyLoss", "adamw"),
    "gated": (lambda: Net(Gated(), 12), normal(5, 2, 6), CLASSES, "CrossEntropyLoss", "tuned"),
    "gated_opset_13": (lambda: Net(Gated(), 12), normal(5, 2, 6), CLASSES, "CrossEntropyLoss", "tuned"),
    "lstm": (lambda: Net(Recurrent(nn.LSTM), 6), IDS, CLASSES, "CrossEntropyLoss", "tuned"),
    "gru": (lambda: Net(Recurrent(nn.GRU), 6), IDS, CLASSES, "CrossEntropyLoss", "tuned"),
}
IN_FLOAT16, IN_PARTS = ("cross_entropy", "convolutional", "gated"), ("cross_entropy", "own_loss")


def write_case(folder, make, x, labels, loss, optimizer):
    torch.manual_seed(0)
    module, batch = make(), {"x": x, **labels}
    example = {name: torch.from_numpy(array) for name, array in batch.items() if name == "x" or loss == "own"}
    axes = {name: {0: "batch"} for name in (*example, *([] if loss == "own" else ["output"]))}
    opset = 13 if folder.name.endswith("13") else 17
    model = export_torch(module, example, axes, "output", opset_version=opset)
    del model.graph.input[len(example) :]
    for node in model.graph.node:
        optional = {"LayerNormalization": 2, "SoftmaxCrossEntropyLoss": 1}.get(node.op_type, 0)
        node.output.extend(f"{node.name}/saved_{index}" for index in range(optional))  # the runtime fails without these
    names = [tensor.name for tensor in model.graph.initializer]
    frozen = [name for name in names if "running" in name or name == "head.bias"]
    folder.mkdir()
    onnx.save(model, folder / "forward.onnx")
    np.savez(folder / "batch.npz", **batch)
    case = {"trainable": [n for n in names if n not in frozen], "frozen": frozen, "loss": loss, "optimizer": optimizer}
    case |= {"in_float16": folder.name in IN_FLOAT16, "in_parts": folder.name in IN_PARTS}
    (folder / "case.json").write_text(json.dumps(case))
    ported, script = shutil.copytree(folder, folder / "ported"), ported_script()
    script.generate(ported, case)
    np.savez(ported / "ours.npz", **script.train(ported, batch), **script.use_the_rest(ported, batch))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if ready := os.environ.get("ORTCLIP_TRAINING_PYTHON"):
        return ready
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, with_pip=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Its Python package imports PyTorch.
    packages = [*project["dependencies"], *project["optional-dependencies"]["training"], "torch==2.13.0"]
    subprocess.run([home / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile", *packages], check=True)
    return home / "bin" / "python"


@pytest.fixture(scope="module")
def cases(python, tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")
    for name, case in CASES.items():
        write_case(root / name, *case)
    command = [python, Path(__file__).with_name("second_environment.py"), root]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-3000:]
    return root


@pytest.fixture(params=CASES)
def folder(request, cases):
    return cases / request.param


def trained(folder, steps, **options):
    trainer, batch = ortclip.Trainer(ortclip.transform(folder, **options), "cpu"), dict(np.load(folder / "batch.npz"))
    return trainer, [trainer.step(batch).loss for _ in range(steps)]


def moved(folder):
    """Their final parameters and running statistics."""
    return {name: array for name, array in section(folder / "theirs.npz", "final").items() if name != "head.bias"}


def test_stock_runtime_gives_their_gradients(folder):
    ours = infer(ortclip.gradients(folder), **np.load(folder / "batch.npz"))
    theirs = {f"{name}_grad": array for name, array in section(folder / "theirs.npz", "grad").items()}
    assert ours.keys() == {"loss", *theirs}
    assert largest_difference(ours, theirs) < 1e-6


def test_stock_runtime_follows_their_steps_and_resumes_from_them(folder):
    trainer, losses = trained(folder, 5)
    np.testing.assert_allclose(losses, section(folder / "theirs.npz", "losses"), rtol=0, atol=1e-5)
    assert largest_difference(trainer.state(), moved(folder)) < 1e-5
    assert largest_difference(trained(folder, 3, checkpoint=folder / "after_two")[0].state(), moved(folder)) < 1e-5


@pytest.mark.parametrize("kind", ["ordinary", "kept"])
def test_both_kinds_of_step_run_on_the_training_runtime(folder, kind):
    ours = folder / f"{kind}.npz"
    np.testing.assert_allclose(section(ours, "losses"), section(folder / "theirs.npz", "losses"), rtol=0, atol=1e-5)
    assert largest_difference(section(ours, "final"), moved(folder)) < 1e-5
    assert section(ours, "scale") == 65536
    assert np.load(ours).get("survives_nan", True)


def test_their_script_gives_their_numbers_by_change_of_import(folder, record_property):
    ours, theirs = (dict(np.load(file)) for file in (folder / "ported" / "ours.npz", folder / "theirs.npz"))
    assert ours.keys() == theirs.keys() and ours.pop("properties") == theirs.pop("properties")
    record_property("difference", difference := largest_difference(ours, theirs))
    assert difference < 1e-5


def test_the_script_in_the_manual_gives_their_losses(python, tmp_path, record_property):
    script = blocks(ROOT / "docs/migration.md", "python")[0].replace(
        "    optimizer.step()", "    optimizer.step(); print(loss)"
    )
    shutil.copytree(GRAPHS, tmp_path / "graphs" / GRAPHS.name)
    losses = []
    for runner, package in ((sys.executable, "ortclip"), (python, "onnxruntime")):
        command = [runner, "-c", script.replace("ortclip", package)]
        losses.append(np.float64(subprocess.check_output(command, cwd=tmp_path, text=True).split()))
    record_property("difference", difference := np.abs(losses[0] - losses[1]).max())
    assert len(losses[0]) == 51 and difference < 1e-5


def test_the_training_runtime_resumes_from_our_artifacts_and_checkpoints(folder):
    theirs, resumed = folder / "theirs.npz", folder / "ported" / "resumed.npz"
    np.testing.assert_allclose(section(resumed, "losses"), section(theirs, "losses")[2:], rtol=0, atol=1e-5)
    assert largest_difference(section(resumed, "final"), moved(folder)) < 1e-5
    assert section(resumed, "properties") == section(theirs, "properties")
    nominal = folder / "ported" / "nominal.npz"
    np.testing.assert_allclose(section(nominal, "numbers"), section(theirs, "numbers"), rtol=0, atol=1e-5)


def test_our_artifacts_transform_like_theirs(folder):
    np.testing.assert_allclose(trained(folder / "ported", 5)[1], section(folder / "theirs.npz", "losses"), atol=1e-5)


@pytest.mark.parametrize("name", IN_PARTS)
def test_a_kept_backward_pass_accumulates_by_label_count(cases, name):
    assert largest_difference(*(section(cases / name / f"{file}.npz", "grad") for file in ("parts", "theirs"))) < 1e-6


@pytest.mark.parametrize("name", IN_FLOAT16)
def test_a_kept_backward_pass_runs_in_float16(cases, name):
    half, full = (section(cases / name / f"{file}.npz", "losses") for file in ("half", "theirs"))
    np.testing.assert_allclose(half, full, rtol=5e-3)
    assert half[-1] < half[0] and not np.array_equal(half, full)


def test_the_export_is_the_users_model(folder, tmp_path):
    trained(folder, 0)[0].export(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=folder.name != "gated_opset_13")
    graph = onnx.load(tmp_path / "tuned.onnx").graph
    assert "output" in [value.name for value in graph.output]
    inputs = ["x", "labels"] if folder.name in ("own_loss", "penalized") else ["x"]
    assert [value.name for value in graph.input] == inputs


def test_a_nominal_checkpoint_is_named(cases):
    with pytest.raises(ortclip.Error, match=r"my_nominal_checkpoint: has no value.*nominal"):
        ortclip.transform(cases / "mse", checkpoint=cases / "mse" / "my_nominal_checkpoint")

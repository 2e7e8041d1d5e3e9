"""`ortclip.training`, held to what onnxruntime-training 1.19.2 computed."""

import subprocess
import sys
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import ortclip
from ortclip.frontends.ort_training import checkpoint_writer
from ortclip.training import artifacts as generator
from ortclip.training.api import CheckpointState, LinearLRScheduler, Module, Optimizer
from ortclip.training.optim import AdamWMode, FP16_Optimizer, FusedAdam
from ortclip.training.ortmodule import ORTModule
from tests.frontends.ort_training.fixtures import GRAPHS, artifacts, largest_difference, recorded
from tests.support import infer, normal

BATCH = recorded("mlp", "input")["x"], recorded("mlp", "input")["labels"]


def opened(folder=GRAPHS / "mlp" / "artifacts", checkpoint="checkpoint"):
    state = CheckpointState.load_checkpoint(folder / checkpoint)
    module = Module(folder / "training_model.onnx", state, next(folder.glob("eval_model.onnx"), None))
    return state, module, Optimizer(folder / "optimizer_model.onnx", module)


def train(module, optimizer, steps, batch=BATCH):
    losses = []
    for _ in range(steps):
        losses.append(module(*batch))
        optimizer.step()
        module.lazy_reset_grad()
    return losses


def weights(state):
    return {name: parameter.data for name, parameter in state.parameters}


def generate(folder, **options):
    model = onnx.load(GRAPHS / "mlp" / "forward.onnx")
    usual = {"requires_grad": [x.name for x in model.graph.initializer], "artifact_directory": folder}
    usual |= {"loss": generator.LossType.CrossEntropyLoss, "optimizer": generator.OptimType.AdamW}
    generator.generate_artifacts(model, **usual | options)
    return folder


@pytest.mark.parametrize("model", ["mlp", "cnn", pytest.param("bert", marks=pytest.mark.slow)])
def test_their_artifacts_give_their_losses(model):
    _, module, optimizer = opened(artifacts(model))
    batch = [recorded(model, "input")[name] for name in module.input_names()]
    np.testing.assert_allclose(train(module, optimizer, 5, batch), recorded(model, "losses"), rtol=0, atol=1e-5)


def test_our_artifacts_train_resume_and_export(tmp_path):
    state, module, optimizer = opened(generate(tmp_path))
    losses = train(module, optimizer, 2)
    properties = {"epoch": 2, "best": 0.5, "note": "größer"}
    for name, value in properties.items():
        state.properties[name] = value
    CheckpointState.save_checkpoint(state, tmp_path / "later", include_optimizer_state=True)
    state, module, optimizer = opened(tmp_path, "later")
    np.testing.assert_allclose(losses + train(module, optimizer, 3), recorded("mlp", "losses"), rtol=0, atol=1e-5)
    assert largest_difference(weights(state), recorded("mlp", "step5")) < 1e-6
    assert dict(state.properties) == properties
    module.export_model_for_inferencing(tmp_path / "tuned.onnx", ["logits"])
    logits = torch.tensor(infer(tmp_path / "tuned.onnx", x=BATCH[0])["logits"])
    assert module.eval()(*BATCH) == pytest.approx(nn.functional.cross_entropy(logits, torch.tensor(BATCH[1])).item())


@pytest.mark.filterwarnings("error")
def test_an_eval_model_is_read_in_its_own_opset(tmp_path):
    """At opset 17 the axes of ReduceMean are an attribute."""
    text = """<ir_version: 8, opset_import: ["": 17]> g (float[64, 64] x) => (float[64, 64] y) {
        e = Exp(x)  mean = ReduceMean<axes=[1]>(e)  centred = Sub(e, mean)  y = Tanh(centred) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "eval.onnx")
    state = CheckpointState.load_checkpoint(artifacts() / "checkpoint")
    module = Module(artifacts() / "training_model.onnx", state, tmp_path / "eval.onnx")
    x = normal(64, 64)
    np.testing.assert_allclose(module.eval()(x), infer(tmp_path / "eval.onnx", x=x)["y"], atol=1e-5)


def test_gradients_are_summed_until_they_are_reset():
    state, module, _ = opened()
    for calls in (2, 1):
        for _ in range(calls):
            module(*BATCH)
        module.lazy_reset_grad()
        means = {name: parameter.grad / calls for name, parameter in state.parameters}
        assert largest_difference(means, recorded("mlp", "grad")) < 1e-6


def test_the_scheduler_swaps_its_counts_as_the_original_does():
    _, module, optimizer = opened()
    scheduler, rates = LinearLRScheduler(optimizer, 2, 4, 0.1), []
    for _ in range(6):
        rates.append(optimizer.get_learning_rate())
        train(module, optimizer, 1)
        scheduler.step()
    assert rates == pytest.approx([0, 0.025, 0.05, 0.075, 0, 0])


def test_a_batch_with_nan_changes_no_weight():
    state, module, optimizer = opened()
    with pytest.warns(UserWarning, match="skipped"):
        train(module, optimizer, 1, (BATCH[0] * np.nan, BATCH[1]))
    np.testing.assert_allclose(train(module, optimizer, 5), recorded("mlp", "losses"), rtol=0, atol=1e-5)
    assert largest_difference(weights(state), recorded("mlp", "step5")) < 1e-6


def test_a_checkpoint_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "MOST_BYTES", 100)
    state = CheckpointState.load_checkpoint(artifacts() / "checkpoint_step5")
    CheckpointState.save_checkpoint(state, tmp_path / "large", include_optimizer_state=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["large", "large.data"]
    again = CheckpointState.load_checkpoint(tmp_path / "large")
    assert largest_difference(weights(again), recorded("mlp", "step5")) == 0
    np.testing.assert_equal(again.checkpoint.progress.moments, state.checkpoint.progress.moments)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda folder: generate(folder, requires_grad=["fc9.weight"]), "no initializer named 'fc9.weight'"),
        (lambda folder: generate(folder, frozen_params=["fc1.bias"]), "in both"),
        (lambda folder: generate(folder, ort_format=True), "ort_format"),
        (lambda _: opened()[1](BATCH[0]), "takes 2 inputs"),
        (lambda _: opened(checkpoint=artifacts("cnn") / "checkpoint"), "cnn"),
        (lambda _: opened()[1].copy_buffer_to_parameters(np.zeros(3, np.float32)), "has 3 elements"),
    ],
)
def test_bad_input(tmp_path, action, message):
    with pytest.raises(ortclip.Error, match=message):
        action(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("kind", "mode"), [("artifacts", AdamWMode.ADAMW_TRANSFORMERS), ("ortmodule", AdamWMode.ADAMW_TORCH)]
)
def test_ortmodule_and_fused_adam_give_their_losses(kind, mode):
    layers = {
        "fc1": nn.Linear(20, 32),
        "a": nn.ReLU(),
        "fc2": nn.Linear(32, 16),
        "b": nn.ReLU(),
        "fc3": nn.Linear(16, 4),
    }
    model = ORTModule(nn.Sequential(OrderedDict(layers)), fallback=False)
    model.load_state_dict({name: torch.tensor(x) for name, x in recorded("mlp", "init", kind).items()})
    optimizer, losses = FP16_Optimizer(FusedAdam(model.parameters(), adam_w_mode=mode)), []
    x, labels = (torch.tensor(recorded("mlp", "input", kind)[name]) for name in ("x", "labels"))
    for _ in range(5):
        (loss := nn.functional.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    np.testing.assert_allclose(losses, recorded("mlp", "losses", kind), rtol=0, atol=1e-5)
    final = {name: x.numpy() for name, x in model.state_dict().items()}
    assert largest_difference(final, recorded("mlp", "step5", kind)) < 1e-6


@pytest.mark.slow
def test_the_training_api_imports_no_pytorch():
    script = "import sys; from ortclip.training import api, artifacts, onnxblock; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)

"""Dropout and BatchNorm behave as in training inside the step, and as in inference in the export."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import ortclip
from tests.models.exporters import export
from tests.models.following import exported, follow, interface
from tests.support import infer, parse

WIDTH = 4000


def dropout_model():
    """y = dropout(x * first) * second, with all of them ones."""
    return parse(
        f"""g (float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] y) <float ratio = {{0.25}}, bool on = {{1}}> {{
            h = Mul(x, first)
            d = Dropout(h, ratio, on)
            y = Mul(d, second)
        }}""",
        first=np.ones(WIDTH, np.float32),
        second=np.ones(WIDTH, np.float32),
    )


@pytest.mark.parametrize("freeze", [None, "first"])
def test_dropout_drops_anew_at_each_step_and_the_gradient_follows_its_mask(freeze, tmp_path):
    step = ortclip.transform(dropout_model(), loss="mse", optimizer=ortclip.SGD(lr=1.0), max_norm=None, freeze=freeze)
    trainer, ones = ortclip.Trainer(step, "cpu"), np.ones((1, WIDTH), np.float32)
    batch = {"x": ones, "labels": 0 * ones}
    report, first = trainer.step(batch), trainer.weights()
    kept = first["second"] != 1
    assert kept.mean() == pytest.approx(0.75, abs=0.05)  # seven standard deviations
    assert report.loss == pytest.approx(kept.mean() / 0.75**2, rel=1e-4)
    for weight in first.values():
        np.testing.assert_allclose(weight, 1 - kept * 2 / 0.75**2 / WIDTH, rtol=1e-6)
    trainer.step(batch)
    assert ((trainer.weights()["second"] != first["second"]) != kept).mean() > 0.25

    weights = {"first": 1} | trainer.weights()
    np.testing.assert_allclose(infer(exported(trainer, tmp_path), x=ones)["y"][0], weights["first"] * weights["second"])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


DYNAMO = [pytest.param(name, marks=pytest.mark.slow) for name in ("dynamo", "dynamo-unoptimized")]


@pytest.mark.parametrize("exporter", ["torchscript-training", *DYNAMO])
def test_dropout_inside_attention_drops_in_the_step_alone(exporter, tmp_path):
    module, x = Attending(), torch.randn(3, 5, 4)
    step = ortclip.transform(export(module, {"x": x}, exporter), loss="mse", optimizer=ortclip.SGD(lr=0))
    trainer, expected = ortclip.Trainer(step), module.eval()(x).detach()
    assert len({trainer.step({"x": x, "labels": x}).loss for _ in range(4)}) == 4
    np.testing.assert_allclose(trainer.predict({"x": x})["logits"], expected, atol=1e-5)
    np.testing.assert_allclose(infer(exported(trainer, tmp_path), x=x.numpy())["logits"], expected, atol=1e-5)


class Masking(nn.Conv2d):
    """Stochastic depth as torchvision and timm spell it, with and without rescaling, and Dropout2d."""

    channels = False

    def forward(self, x):
        x, rows = super().forward(x), (x.shape[0], 1, 1, 1)
        if not self.training:
            return x.tanh().tanh()
        x = x * x.new_empty(rows).bernoulli_(0.8).div_(0.8)
        x = (x.div(0.7) * (0.7 + torch.rand(rows)).floor_()).tanh()
        x = (x * (torch.rand(rows) > 0.4) / 0.6).tanh()
        x = x * x.new_empty(rows).bernoulli_(0.9)
        return nn.functional.dropout2d(x, 0.25) if self.channels else x


@pytest.mark.parametrize("exporter", ["torchscript-training", *DYNAMO])
def test_masks_that_are_spelt_out_are_drawn_in_the_step_alone(exporter, tmp_path):
    module, x = Masking(2, 2, 1), torch.randn(64, 2, 3, 3)
    module.channels = "dynamo" in exporter
    step = ortclip.transform(export(module, {"x": x}, exporter), loss="mse", optimizer=ortclip.SGD(lr=0))
    trainer, expected = ortclip.Trainer(step), module.eval()(x).detach()
    assert len({trainer.step({"x": x, "labels": x}).loss for _ in range(3)}) == 3
    np.testing.assert_allclose(trainer.predict({"x": x})["logits"], expected, atol=1e-5)
    np.testing.assert_allclose(infer(exported(trainer, tmp_path), x=x.numpy())["logits"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("noise", "stays"),
    [
        ("r = RandomNormalLike(h)", True),
        ("p = Sigmoid(h) r = Bernoulli(p)", True),
        ("s = Shape(h) p = Expand(half, s) r = Bernoulli(p)", False),
    ],
)
def test_only_masks_of_fixed_odds_leave_the_tuned_model(noise, stays):
    text = f"g (float[n, 99] x) => (float[n, 99] y) <float half = {{0.5}}> {{ h = Mul(x, w) {noise} y = Mul(h, r) }}"
    x = np.ones((2, 99), np.float32)
    trainer = ortclip.Trainer(ortclip.transform(parse(text, w=x[0]), loss="mse"))
    assert (trainer.predict({"x": x})["y"] != 1).any() == stays


def images(rows):
    return {"x": 1 + 2 * torch.randn(rows, 2, 3, 3)}


def network():
    torch.manual_seed(0)
    layers = [nn.BatchNorm2d(2, momentum=0.3), nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.BatchNorm1d(4)]
    return nn.Sequential(*layers, nn.Linear(4, 3))


@pytest.mark.parametrize(
    ("exporter", "opset", "batch_norm", "training"),
    [
        ("torchscript-training", 20, None, True),
        ("torchscript-training", 12, None, True),
        ("torchscript-training", 20, "eval", False),
        ("torchscript-training", 12, "eval", False),
        ("torchscript", 20, None, False),
        ("torchscript", 20, "train", True),
        ("torchscript", 11, "train", True),
        pytest.param("dynamo", 20, None, True, marks=pytest.mark.slow),
    ],
)
def test_batch_norm_follows_pytorch_and_exports_its_running_statistics(exporter, opset, batch_norm, training, tmp_path):
    module = network().train(exporter != "torchscript")
    model = export(module, images(4), exporter, opset_version=opset)
    step, trainer = follow(module.train(training), model, images, rows=6, batch_norm=batch_norm)
    assert any("statistics fixed" in note for note in step.notes) == (not training and batch_norm is None)

    statistics = {name: buffer for name, buffer in module.named_buffers() if "running" in name}
    tuned = exported(trainer, tmp_path)
    written = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tuned.graph.initializer}
    for name, buffer in statistics.items():
        np.testing.assert_allclose(written[name], buffer, rtol=1e-4, atol=1e-6)
    reference, x = copy.deepcopy(module).eval(), images(1)["x"]
    reference.load_state_dict({name: torch.from_numpy(w) for name, w in trainer.weights().items()}, strict=False)
    np.testing.assert_allclose(infer(tuned, x=x.numpy())["logits"], reference(x).detach(), rtol=1e-3, atol=1e-5)
    assert interface(tuned) == interface(model)


def test_the_option_is_refused_where_it_could_do_nothing():
    with pytest.raises(ortclip.Error, match=r"no BatchNormalization.*optimize=False"):
        ortclip.transform(dropout_model(), batch_norm="train")
    with pytest.raises(ortclip.Error, match="batch_norm"):
        ortclip.transform(dropout_model(), batch_norm=True)
    with pytest.raises(ortclip.Error, match="own backward pass"):
        ortclip.transform(ortclip.gradients(dropout_model(), loss="mse"), batch_norm="eval")

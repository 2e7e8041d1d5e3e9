"""Modules that are awkward for an exporter: shared, copied, tied, folded and constant tensors side by side."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

import ortclip
from tests.models.exporters import export
from tests.models.following import exported, follow, follow_freely, stripped


class Scale(nn.Module):
    """Reads its parameters only through views, which fold."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return x * self.weight[None] + self.bias[None]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.tied, self.tied_too, self.original = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied_too.weight, self.copy = self.tied.weight, copy.deepcopy(self.original)
        self.gate = nn.Parameter(torch.tensor(0.5))
        self.scales, self.plain = nn.Sequential(Scale(), nn.Tanh(), Scale()), nn.LayerNorm(4, elementwise_affine=False)
        self.register_buffer("mean", torch.ones(4))
        self.offsets = torch.randn(4)
        self.head = nn.Linear(4, 3)
        nn.init.zeros_(self.head.bias)

    def forward(self, x):
        x = self.norm(self.twice(self.norm(self.twice(x - self.mean))))
        x = self.copy(self.original(self.tied_too(self.tied(x)))) * self.gate + 0.5
        return self.head(self.plain(self.scales(x) + self.offsets)[:, 0])


def sequences(rows):
    return {"x": torch.randn(rows, 5, 4)}


@functools.cache
def _awkward(exporter):
    torch.manual_seed(0)
    module = Awkward().eval()
    return module, export(module, sequences(4), exporter)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_the_parameters_are_exactly_the_modules(exporter, tmp_path):
    module, model = copy.deepcopy(_awkward(exporter))
    names = set(dict(module.named_parameters()))
    step, trainer = follow(module, model, sequences)
    assert set(step.parameters) == names

    # The tuned model has the file's form again, and a second run finds the same parameters in it.
    again = ortclip.transform(exported(trainer, tmp_path), loss="cross_entropy")
    assert set(again.parameters) == names
    assert all(np.array_equal(again.state[name], array) for name, array in trainer.weights().items())


def test_the_tags_tell_buffers_even_without_repair():
    frozen = ortclip.transform(_awkward("dynamo")[1], loss="cross_entropy", repair=False).frozen
    assert frozen["offsets"] == "a buffer" and "gate" not in frozen


def test_weights_may_be_given_under_the_modules_names():
    weights = {"norm.bias": np.arange(4, dtype=np.float32), "copy.weight": np.tri(4, dtype=np.float32)}
    state = ortclip.transform(_awkward("torchscript")[1], loss="cross_entropy", weights=weights).state
    assert all(np.array_equal(state[name], array) for name, array in weights.items())
    assert not state["scales.0.bias"].any()


@pytest.mark.parametrize(
    "text", ["", "%x : [num_users=1] = call_function[target=torch.ops.aten.linear.default](args = ("]
)
def test_damaged_records_are_no_obstacle(text):
    model = copy.deepcopy(_awkward("dynamo")[1])
    for node in model.graph.node:
        for entry in node.metadata_props:
            entry.value = text
    assert "head.weight" in ortclip.transform(model, loss="cross_entropy").parameters


def test_the_same_model_gives_the_same_bytes(tmp_path):
    for model in (_awkward("dynamo")[1], _awkward("torchscript")[1], stripped(_awkward("dynamo")[1])):
        for name in "ab":
            ortclip.transform(model, loss="cross_entropy").save(tmp_path / f"{name}.onnx")
        assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_a_fixed_batch_size_is_announced():
    model = export(nn.Linear(4, 3), {"x": torch.randn(2, 4)}, "torchscript", dynamic_axes={})
    assert any("'x' is fixed" in note and "dynamic_axes" in note for note in ortclip.transform(model).notes)


class Folded(nn.Module):
    """Parameters that reach the graph only through an operator that folds, and layers that start as copies."""

    def __init__(self):
        super().__init__()
        self.logit_scale, self.token = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(1, 1, 4))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), 2)
        self.lstm, self.classes = nn.LSTM(4, 4, 2, batch_first=True), nn.Parameter(torch.randn(3, 4))
        for name, parameter in self.lstm.named_parameters():
            if "bias" in name:
                nn.init.zeros_(parameter)

    def forward(self, x):
        x = self.encoder(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1))
        return self.lstm(x)[0][:, -1] @ self.classes.t() * self.logit_scale.exp()


@pytest.mark.slow
def test_folded_operators_are_undone():
    torch.manual_seed(0)
    module = Folded()
    step, _ = follow_freely(module, export(module, sequences(4), "dynamo", dynamic_shapes=None), sequences)
    assert step.state["logit_scale"] == pytest.approx(0.7) and step.state["token"].size == 4


class FixedSizes(nn.Module):
    """With fixed sizes, a class token is folded with its broadcast, and a relative bias with its mask."""

    def __init__(self):
        super().__init__()
        self.token, self.relative = nn.Parameter(torch.zeros(1, 1, 4)), nn.Embedding(11, 2)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)[:, None]
        bias = self.relative(torch.arange(6)[:, None] - torch.arange(6) + 5).permute(2, 0, 1)
        bias = bias + torch.full((6, 6), -torch.inf).triu(1)
        return self.head(((x @ x.mT + bias).softmax(-1) @ x).mean(2).flatten(1))


@pytest.mark.slow
def test_folded_broadcasts_and_masks_are_undone():
    torch.manual_seed(0)
    module = FixedSizes()
    step, _ = follow_freely(module, export(module, sequences(4), "dynamo", dynamic_shapes=None), sequences)
    assert step.state["token"].size == 4 and all(np.isfinite(step.state[name]).all() for name in step.parameters)


@pytest.mark.slow
def test_a_fold_that_cannot_be_undone_is_announced():
    module = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    notes = ortclip.transform(export(module, {"x": torch.randn(2, 4)}, "dynamo")).notes
    assert any("values computed from them" in note and "optimize=False" in note for note in notes)

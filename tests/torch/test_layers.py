"""PyTorch's composite layers, each on two shapes."""

import pytest
import torch
from torch import nn

from tests.torch.twins import Function, Twins, rows

pytestmark = pytest.mark.slow


def branch(self, x):
    return torch.cond(x.sum() > 0, lambda y: self.layer(y), lambda y: self.layer(y).cos(), (self.layer(x),))


LAYERS = {
    "nothing_to_compute": nn.Identity,
    "cond": lambda: Function(branch),
    "boolean_index": lambda: Function(lambda self, x: self.layer(x)[x[..., 0] > 0].sum(0)),
    "broadcast_copy": lambda: Function(lambda self, x: x.clone().copy_(self.layer.bias)),
    "fractional_range": lambda: Function(lambda self, x: self.layer(x)[..., None] * torch.arange(0.1, 1.1, 0.5)),
    "evenly_picked": lambda: Function(lambda self, x: self.layer(x)[..., None] * torch.linspace(0, 63, 28).long()),
    "between_tensors": lambda: Function(lambda self, x: self.layer(x) * torch.linspace(x.min(), x.max(), 4)),
    "sign_of_zero": lambda: Function(lambda self, x: self.layer(x) * (x * 0).signbit()),
    "angle_of_integers": lambda: Function(lambda self, x: self.layer(x) * x.long().angle()),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "batch_norm_without_statistics": lambda: nn.BatchNorm1d(3, track_running_stats=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_agrees_with_pytorch(name):
    torch.manual_seed(0)
    twins = Twins(LAYERS[name]())
    twins.agree(rows(2, 3, 4))
    twins.agree(rows(5, 3, 4))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_needs_no_export_for_each_length(kind):
    torch.manual_seed(0)
    twins = Twins(kind(4, 3, 2, batch_first=kind is nn.LSTM, bidirectional=kind is not nn.RNN))
    for shape in ((2, 5), (3, 9), (7, 2), (4, 4)):
        twins.agree(rows(*shape, 4))
    assert twins.exports == 2

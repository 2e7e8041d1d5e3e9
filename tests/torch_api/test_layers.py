"""PyTorch's composite layers, each on two shapes."""

import pytest
import torch
from torch import nn

from tests.torch_api.twins import Function, Twins, rows

pytestmark = pytest.mark.slow


def branch(self, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.layer(x),))


LAYERS = {
    "nothing_to_compute": nn.Identity,
    "cond": lambda: Function(branch),
    "boolean_index": lambda: Function(lambda self, x: self.layer(x)[x[..., 0] > 0].sum(0)),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "lstm": lambda: nn.LSTM(4, 3, batch_first=True),
    "batch_norm_without_statistics": lambda: nn.BatchNorm1d(3, track_running_stats=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_agrees_with_pytorch(name):
    torch.manual_seed(0)
    twins = Twins(LAYERS[name]())
    twins.agree(rows(2, 3, 4))
    twins.agree(rows(5, 3, 4))

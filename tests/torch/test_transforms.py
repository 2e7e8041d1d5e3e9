"""PyTorch's transforms, tracers and modes around a module that has been exported already."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from tests.torch.twins import Twins, node_names, rows


def tangent(module, x):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        y = func(*args, **(kwargs or {}))
        return y * 2 if func is F.linear else y


def under_a_mode(module, x):
    with Doubling():
        return module(x)


def counted(module, x):
    with FlopCounterMode(display=False) as counter:
        return module(x), counter.get_total_flops()


AROUND = {
    "vmap": lambda module, x: torch.func.vmap(torch.func.jacrev(module))(x),
    "tangent": tangent,
    "batched_gradients": lambda module, x: torch.autograd.functional.jacobian(module, x, vectorize=True),
    "make_fx": lambda module, x: make_fx(module)(x)(x * 2),
    "counted": counted,
}


@pytest.fixture
def twins():
    torch.manual_seed(0)
    twins = Twins(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), fallback=True)
    twins.agree(rows(3, 4))
    return twins


@pytest.mark.parametrize("name", AROUND)
def test_that_call_alone_runs_in_pytorch(twins, name):
    with pytest.warns(UserWarning, match="ORTModule leaves"):
        torch.testing.assert_close(*(AROUND[name](module, rows(3, 4)) for module in twins))
    assert "ORTFunctionBackward" in node_names([twins.agree(rows(3, 4))])


def test_a_mode_that_changes_a_function(twins):
    torch.testing.assert_close(*(under_a_mode(module, rows(3, 4)) for module in twins))
    twins.agree(rows(3, 4))


def test_a_default_device_is_no_obstacle(twins):
    with torch.device("cpu"):
        assert "ORTFunctionBackward" in node_names([twins.agree(rows(3, 4))])


def test_torch_compile_leaves_it_in_the_runtime(twins):
    twins.ours.forward = torch.compile(twins.ours.forward, backend="eager")
    assert "ORTFunctionBackward" in node_names([twins.agree(rows(1, 4))])


def test_a_container_is_indexed_as_before(twins):
    assert (len(twins.ours), list(twins.ours)) == (3, list(twins.ours.module))
    for module in twins:
        module[1] = nn.ReLU()
    twins.agree(rows(3, 4))

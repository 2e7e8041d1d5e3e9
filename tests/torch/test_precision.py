"""Modules in float64 and in 16 bits."""

import pytest
import torch
import torch.nn.functional as F

from tests.torch.twins import Function, Twins, rows

IN_FLOAT64 = {
    "factor": lambda y: y * 0.1,
    "tiny_bound": lambda y: y.clamp(min=1e-100).log(),
    "huge_fill": lambda y: y.masked_fill(y > 0, -1e300).exp() + torch.full_like(y, 1e100).log(),
    "item": lambda y: y * (y.max() * 1e100).item() / 1e100,
    "power": lambda y: y.abs() ** 0.9,
    "size": lambda y: y / y.shape[0] ** 0.5,
    "layer_norm": lambda y: F.layer_norm(y + 1e3, (4,)),
}


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_float64_keeps_its_digits(name):
    twins = Twins(Function(lambda self, x: IN_FLOAT64[name](self.layer(x))).double())
    for size in (3, 7):
        twins.agree(rows(size, 4).double(), tolerance=1e-10)


IN_FLOAT16 = {
    "variance": lambda x: x.var(),
    "group_norm": lambda x: F.group_norm(x, 2),
    "instance_norm": lambda x: F.instance_norm(x[None]),
}


@pytest.mark.parametrize("name", IN_FLOAT16)
def test_float16_overflows_no_sooner_than_in_pytorch(name):
    twins, x = Twins(Function(lambda self, x: IN_FLOAT16[name](x))), (rows(5, 6) * 200).half()
    assert x.abs().max() ** 2 == torch.inf
    found = []
    for module, given in zip(twins, (x.requires_grad_(), x.detach().double().requires_grad_()), strict=True):
        y = module(given)
        found.append((y.double(), torch.autograd.grad(y, given, rows(*y.shape, 1)[..., 0].to(y))[0].double()))
    for ours, exact in zip(*found, strict=True):
        torch.testing.assert_close(ours, exact, rtol=0, atol=2e-3 * exact.abs().max().item())

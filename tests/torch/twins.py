"""Runs a module under ORTModule beside a copy of it in plain PyTorch."""

import copy
import random

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ortclip.torch import DebugOptions, ORTModule

# ORTModule's own comparison is off, so that it cannot stand in for the test's.
UNCOMPARED = DebugOptions(compare=False)


class Function(nn.Module):
    """A linear layer, and any forward pass around it."""

    def __init__(self, function, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function = nn.Linear(4, 4), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Twins:
    def __init__(self, module, options=UNCOMPARED, fallback=False):
        self.plain, self.ours = copy.deepcopy(module), ORTModule(module, options, fallback=fallback)

    def __iter__(self):
        return iter((self.ours, self.plain))

    @property
    def exports(self):
        return self.ours._engine.notes.graphs

    def agree(self, *args, tolerance=1e-5, nan=False, **kwargs):
        """Asserts equal results, gradients and buffers, and returns our result."""
        found = []
        for module in self:
            module.zero_grad()
            torch.manual_seed(1)
            random.seed(1)
            result = module(*args, **kwargs)
            tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            if losses := [(x.float() * torch.randn(x.shape)).sum() for x in tensors if x.requires_grad]:
                sum(losses).backward()
            flags = [x.requires_grad for x in tensors]
            found.append(
                (
                    result,
                    (tensors, flags, gradients(module), dict(module.named_buffers()), dict(module.named_parameters())),
                )
            )
        torch.testing.assert_close(found[0][1], found[1][1], atol=tolerance, rtol=tolerance, equal_nan=nan)
        assert type(found[0][0]) is type(found[1][0])
        return found[0][0]


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def node_names(tensors):
    """Of all that autograd recorded on the way to them."""
    seen, pending = set(), [x.grad_fn for x in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.name() for node in seen}


def rows(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))

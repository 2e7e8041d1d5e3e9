"""Holds each new segment to PyTorch, on the values of its first call.

The tests go through PyTorch's table of operators. This catches an argument or a size that they have not met.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd.graph import saved_tensors_hooks

from ortclip.errors import Error
from ortclip.torch.module.partition import NAME, VARIES

# Rounding stays far below these shares of the norm, and a wrong formula seldom does.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-2, 0.25
_NEGLIGIBLE = 1e-4

Function = Callable[..., Sequence[Any]]
# Ours and PyTorch's, by what they are.
_Pairs = dict[str, tuple[torch.Tensor, torch.Tensor]]


def compare(graph: fx.Graph, ours: Function, theirs: Function, inputs: Sequence[Any]) -> None:
    """Each result by itself, then all the gradients of a random projection of the results."""
    narrow = any(
        getattr(node.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16) for node in graph.nodes
    )
    tolerance, nodes = _TOLERANCE_IN_16_BITS if narrow else _TOLERANCE, graph.find_nodes(op="placeholder")
    # The same memory, without the hooks that watch the real tensors' gradients.
    leaves = [_leaf(x, node.meta.get(VARIES, False)) for x, node in zip(inputs, nodes, strict=True)]
    sources = {
        node.meta.get(NAME, node.name): x for x, node in zip(leaves, nodes, strict=True) if node.meta.get(VARIES)
    }
    # Activation checkpointing around us must not count what these extra passes save.
    with torch.enable_grad(), saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
        expected = theirs(*leaves)
        results = [(a, b) for a, b in zip(ours(*leaves), expected, strict=True) if isinstance(b, torch.Tensor)]
    for actual, wanted in results:
        if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            _refuse(f"its result is {actual.dtype}{list(actual.shape)}, not {wanted.dtype}{list(wanted.shape)}")
        if wanted.is_floating_point() or wanted.is_complex():  # a near tie may rightly turn an index either way
            _compare({"its result": (actual, wanted)}, tolerance)
    if pairs := [(a, b) for a, b in results if a.requires_grad and b.requires_grad]:
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(a.shape, dtype=a.dtype, generator=generator).to(a.device) for a, _ in pairs]
        try:
            second = _gradients([b for _, b in pairs], list(sources.values()), seeds)
        except RuntimeError:  # PyTorch has none here, and the program may never ask for it
            return
        first = _gradients([a for a, _ in pairs], list(sources.values()), seeds)
        found = zip(sources, first, second, strict=True)
        _compare({f"the gradient of {name!r}": (a, b) for name, a, b in found}, tolerance)


def _leaf(x: Any, varies: bool) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return (x.clone() if x.is_inference() else x).detach().requires_grad_(varies)


def _gradients(
    outputs: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return [torch.zeros_like(x) if dx is None else dx.to_dense() for x, dx in zip(leaves, found, strict=True)]


def _compare(pairs: _Pairs, tolerance: float) -> None:
    """Judges the tensors as one vector, because a gradient that is 0 in theory is all rounding."""
    errors, size = {}, 0.0
    for name, (actual, expected) in pairs.items():
        if math.isinf(norm := _norm(expected)):
            return  # an overflow is for the optimizer to skip
        errors[name], size = _norm(actual - expected), math.hypot(size, norm)
    if (error := math.hypot(*errors.values())) > tolerance * size + _NEGLIGIBLE:
        _refuse(f"{max(errors, key=errors.__getitem__)} is off by {error / (size or 1):.2g} of its norm")


def _norm(x: torch.Tensor) -> float:
    norm = float(torch.linalg.vector_norm(x.detach(), dtype=torch.promote_types(x.dtype, torch.float32)))
    return math.inf if math.isnan(norm) else norm


def _refuse(difference: str) -> None:
    raise Error(f"in ONNX Runtime {difference}")

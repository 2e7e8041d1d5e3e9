"""Holds each new export to PyTorch, on the call that caused it.

The exporter translates hundreds of operators, and some translations ignore an argument. This catches them all alike.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ortclip.errors import Error
from ortclip.torch.export import Call
from ortclip.torch.program import Program

# Rounding stays far below these shares of the norm, and a wrong formula seldom does.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-2, 0.25
_NEGLIGIBLE = 1e-4
_DRAWN = 0.01


class _FixedDraws(TorchDispatchMode):
    """Makes every standard uniform or normal number the same, whatever the order and layout of the draws."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saw_other_draws = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ("rand", "randn", "rand_like", "randn_like") or (name in ("uniform_", "normal_") and len(args) == 1):
            result.fill_(_DRAWN)
        elif name in ("bernoulli", "bernoulli_"):
            chance = args[1] if len(args) > 1 else args[0] if name == "bernoulli" else 0.5
            result.copy_(torch.as_tensor(chance > _DRAWN))
        elif torch.Tag.nondeterministic_seeded in func.tags and not name.endswith("attention_for_cpu"):
            self.saw_other_draws = True
        return result


def compare_with_pytorch(call: Call, program: Program) -> None:
    if program.draws_by_itself:
        return
    with torch.random.fork_rng([call.device] if call.device.type == "cuda" else []):
        with _FixedDraws() as draws:
            ours, theirs = _leaves(call), _leaves(call)
            actual = list(program.outputs(call, ours))
            # Copies, since the module may change them in place.
            given = [
                x if isinstance(y, torch.nn.Parameter) else x.clone() for x, y in zip(theirs, call.tensors, strict=True)
            ]
            numbered = call.run_on(given)[1]
        expected = [*numbered.found[len(given) :], *(given[index] for index in program.export.changed)]
        if draws.saw_other_draws or len(actual) != len(expected):  # without a trace, two results may be one tensor
            return
        narrow = call.autocast or any(x.is_floating_point() and x.element_size() < 4 for x in call.tensors)
        tolerance = _TOLERANCE_IN_16_BITS if narrow else _TOLERANCE
        names = [*program.export.names, *(call.names[index] for index in program.export.changed)]
        for name, first, second in zip(names, actual, expected, strict=True):
            # A near tie may rightly turn an index or a comparison either way.
            if first.is_floating_point():
                _compare({f"the result {name!r}" if name else "the result": (first, second)}, tolerance)
        pairs = [(a, b) for a, b in zip(actual, expected, strict=True) if a.requires_grad and b.requires_grad]
        seeds = [torch.randn_like(a) for a, _ in pairs]
    if pairs and program.sources:
        found = (
            _gradients(outputs, [leaves[index] for index in program.sources], seeds)
            for outputs, leaves in zip(zip(*pairs, strict=True), (ours, theirs), strict=True)
        )
        labels = (f"the gradient of {call.names[index]!r}" for index in program.sources)
        _compare(dict(zip(labels, zip(*found, strict=True), strict=True)), tolerance)


def _leaves(call: Call) -> list[torch.Tensor]:
    """The same memory, without the hooks that watch the real tensors' gradients."""
    return [x.detach().requires_grad_(call.differentiable and x.requires_grad) for x in call.tensors]


def _gradients(
    outputs: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return [torch.zeros_like(x) if dx is None else dx.to_dense() for x, dx in zip(leaves, found, strict=True)]


def _compare(pairs: dict[str, tuple[torch.Tensor, ...]], tolerance: float) -> None:
    """Judges the tensors as one vector, because a gradient that is 0 in theory is all rounding."""
    errors, size = {}, 0.0
    for name, (actual, expected) in pairs.items():
        if actual.shape != expected.shape:
            _refuse(f"{name} has the shape {list(actual.shape)}, not {list(expected.shape)}")
        if not expected.isfinite().all():
            return  # an overflow is for the optimizer to skip
        error = float((actual.detach().double() - expected.detach().double()).norm())
        errors[name], size = error if error == error else math.inf, math.hypot(size, expected.detach().double().norm())
    if (error := math.hypot(*errors.values())) > tolerance * size + _NEGLIGIBLE:
        _refuse(f"{max(errors, key=errors.__getitem__)} is off by {error / (size or 1):.2g} of its norm")


def _refuse(difference: str) -> None:
    raise Error(
        f"The exported graph disagrees with PyTorch: {difference}. Keep the operator at fault outside the wrapped "
        "module; or, if rounding or ties explain it, pass DebugOptions(compare=False)."
    )

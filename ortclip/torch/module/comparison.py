"""Holds each new export to PyTorch, on the call that caused it.

The exporter translates hundreds of operators, and some translations ignore an argument. This catches them all alike.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ortclip.errors import Error
from ortclip.torch.module.program import Program
from ortclip.torch.module.trace import Call

# Rounding stays far below these shares of the norm, and a wrong formula seldom does.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-2, 0.25
_NEGLIGIBLE = 1e-4
_DRAWN = 0.01

# Ours and PyTorch's, by what they are.
_Pairs = dict[str, tuple[torch.Tensor, torch.Tensor]]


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
    narrow = call.autocast or any(x.is_floating_point() and x.element_size() < 4 for x in call.tensors)
    with torch.random.fork_rng([call.device] if call.device.type == "cuda" else []):
        for pairs in _evidence(call, program):
            _compare(pairs, _TOLERANCE_IN_16_BITS if narrow else _TOLERANCE)


def _evidence(call: Call, program: Program) -> list[_Pairs]:
    """Each result by itself, then all the gradients of a random projection of the results."""
    ours, theirs = _leaves(call), _leaves(call)
    # Copies, since the module may change them in place.
    given = [x if isinstance(y, torch.nn.Parameter) else x.clone() for x, y in zip(theirs, call.tensors, strict=True)]
    with _FixedDraws() as draws:
        actual, numbered = program.outputs(call, ours), call.run_on(given)[1]
    expected = [*numbered.found[len(given) :], *(given[index] for index in program.export.changed)]
    if draws.saw_other_draws or len(actual) != len(expected):  # without a trace, two results may be one tensor
        return []
    names = [*program.export.names, *(call.names[index] for index in program.export.changed)]
    results = list(zip(actual, expected, strict=True))
    # A near tie may rightly turn an index or a comparison either way.
    evidence: list[_Pairs] = [
        {f"the result {name!r}" if name else "the result": pair}
        for name, pair in zip(names, results, strict=True)
        if pair[0].is_floating_point()
    ]
    # What the graph leaves alone, PyTorch must have left alone too.
    untouched = (i for i, x in enumerate(given) if x is not theirs[i] and i not in program.export.changed)
    evidence += [{repr(call.names[i]): (ours[i], given[i])} for i in untouched if given[i].is_floating_point()]
    pairs = [(a, b) for a, b in results if a.requires_grad and b.requires_grad and a.shape == b.shape]
    if not pairs or not program.sources:
        return evidence
    seeds = [torch.randn_like(a) for a, _ in pairs]
    with draws, call.surroundings.standing_in(given):  # a checkpointed layer runs again
        first = _gradients([a for a, _ in pairs], [ours[index] for index in program.sources], seeds)
        second = _gradients([b for _, b in pairs], [theirs[index] for index in program.sources], seeds)
    found = zip(program.sources, first, second, strict=True)
    return [*evidence, {f"the gradient of {call.names[index]!r}": (a, b) for index, a, b in found}]


def _leaves(call: Call) -> list[torch.Tensor]:
    """The same memory, without the hooks that watch the real tensors' gradients."""
    return [x.detach().requires_grad_(call.differentiable and x.requires_grad) for x in call.tensors]


def _gradients(
    outputs: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return [torch.zeros_like(x) if dx is None else dx.to_dense() for x, dx in zip(leaves, found, strict=True)]


def _compare(pairs: _Pairs, tolerance: float) -> None:
    """Judges the tensors as one vector, because a gradient that is 0 in theory is all rounding."""
    errors, size = {}, 0.0
    for name, (actual, expected) in pairs.items():
        if actual.shape != expected.shape:
            _refuse(f"{name} has the shape {list(actual.shape)}, not {list(expected.shape)}")
        if not expected.isfinite().all():
            return  # an overflow is for the optimizer to skip
        errors[name], size = _norm(actual - expected), math.hypot(size, _norm(expected))
    if (error := math.hypot(*errors.values())) > tolerance * size + _NEGLIGIBLE:
        _refuse(f"{max(errors, key=errors.__getitem__)} is off by {error / (size or 1):.2g} of its norm")


def _norm(x: torch.Tensor) -> float:
    norm = float(torch.linalg.vector_norm(x.detach(), dtype=torch.float64))
    return math.inf if math.isnan(norm) else norm


def _refuse(difference: str) -> None:
    raise Error(
        f"The exported graph disagrees with PyTorch: {difference}. Keep the operator at fault outside the wrapped "
        "module; or, if rounding or ties explain it, pass DebugOptions(compare=False)."
    )

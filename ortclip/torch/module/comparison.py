"""The self-check: holds each new graph to Dynamo's recording in PyTorch, on the values of its first call.

The tests go through PyTorch's table of operators. This catches an argument or a size that they have not met.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from torch.autograd.graph import saved_tensors_hooks

from ortclip.errors import Error
from ortclip.torch.internals import DispatchMode
from ortclip.torch.module.lowering import device_of
from ortclip.torch.module.partition import NAME

aten = torch.ops.aten

# Rounding stays far below these shares of the norm, and a wrong formula seldom does.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-2, 0.25
_NEGLIGIBLE = 1e-4
# Below these shares of the whole gradient, one tensor's may be nothing but rounding.
_ROUNDING, _ROUNDING_IN_16_BITS = 1e-6, 1e-3

# While it is set, a failure of the runtime is a disagreement, and not a call to hand over to PyTorch.
COMPARING = ContextVar("comparing", default=False)

Function = Callable[..., Sequence[Any]]
# Ours and PyTorch's, by what they are.
_Pairs = dict[str, tuple[torch.Tensor, torch.Tensor]]


def compare(
    graph: fx.Graph,
    ours: Function,
    theirs: Function,
    inputs: Sequence[Any],
    *,
    changed: Sequence[int] = (),
    numbers: bool = True,
) -> None:
    """Each result and `changed` input by itself, then all the gradients of a random projection of them.

    Without `numbers` it compares only shapes, types, and which inputs get a gradient. `graph` is the lowered one.
    """
    narrow = any(getattr(x.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16) for x in graph.nodes)
    tolerance = math.inf if not numbers else _TOLERANCE_IN_16_BITS if narrow else _TOLERANCE
    leaves = [leaf(x, getattr(x, "requires_grad", False)) for x in inputs]
    names = [node.meta.get(NAME, node.name) for node in graph.find_nodes(op="placeholder")][-len(leaves) :]
    sources = {i: x for i, x in enumerate(leaves) if getattr(x, "requires_grad", False)}
    sorts = any(node.target in (aten.sort.default, aten.topk.default) for node in graph.nodes)
    with _StableSorts() if sorts else contextlib.nullcontext():  # type: ignore[no-untyped-call]
        expected = run_aside(theirs, leaves, changed)
    results = [(a, b) for a, b in zip(run_aside(ours, leaves, changed), expected, strict=True) if torch.is_tensor(b)]
    for actual, wanted in results:
        if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            _refuse(f"its result is {actual.dtype}{list(actual.shape)}, not {wanted.dtype}{list(wanted.shape)}")
        if wanted.is_floating_point() or wanted.is_complex():  # a near tie may rightly turn an index either way
            _compare({"its result": (actual, wanted)}, tolerance)
    if not sources or not (pairs := [(a, b) for a, b in results if b.requires_grad]):
        return
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(a.shape, dtype=a.dtype, device="cpu", generator=generator).to(a.device) for a, _ in pairs]
    try:
        second = gradients_of([b for _, b in pairs], list(sources.values()), seeds)
    except RuntimeError:  # PyTorch has none here, and the program may never ask for it
        return
    first, gradients = gradients_of([a for a, _ in pairs], list(sources.values()), seeds), _Pairs()
    for index, a, b in zip(sources, first, second, strict=True):
        if (a is None) != (b is None) and sources[index].numel():
            _refuse(f"{names[index]!r} gets {'no' if a is None else 'a'} gradient, unlike in PyTorch")
        if a is not None and b is not None:
            gradients[f"the gradient of {names[index]!r}"] = a.to_dense(), b.to_dense()
    _compare(gradients, tolerance)
    # A small gradient that is lost would vanish in the norm of all.
    whole = math.hypot(1, *(_norm(b) for _, b in gradients.values()))
    rounding = (_ROUNDING_IN_16_BITS if narrow else _ROUNDING) * whole
    for name, (a, b) in gradients.items():
        if numbers and not a.any() and _norm(b) > rounding:
            _refuse(f"{name} is all zeros, unlike in PyTorch")


class _StableSorts(DispatchMode):  # type: ignore[no-untyped-call]
    """PyTorch leaves the order of ties open. Under this mode it takes ONNX's, so that they are no disagreement."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.sort.default:
            return _stable_sort(*args, **(kwargs or {}))
        if func is aten.sort.stable:
            return func(*args, **{**kwargs, "stable": True})
        return (_stable_topk if func is aten.topk.default and args[0].ndim else func)(*args, **(kwargs or {}))


def _stable_sort(x: torch.Tensor, dim: int = -1, descending: bool = False) -> Any:
    return aten.sort.stable(x, stable=True, dim=dim, descending=descending)


def _stable_topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(y.narrow(dim, 0, k).contiguous() for y in _stable_sort(x, dim, largest))


def leaf(x: Any, requires_grad: bool) -> Any:
    """The same memory, without the hooks that watch the real tensor's gradient."""
    if not isinstance(x, torch.Tensor):
        return x
    with torch.inference_mode(False):
        return (_copy(x) if x.is_inference() else x).detach().requires_grad_(bool(requires_grad))


def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone() if 0 in x.stride() else x.new_empty_strided(x.shape, x.stride()).copy_(x)


@contextlib.contextmanager
def aside(inputs: Sequence[Any]) -> Iterator[None]:
    """Leaves the random numbers as they were, and saves nothing that a checkpoint around us counts."""
    devices = [device] if (device := device_of(inputs)).type == "cuda" else []
    outer = COMPARING.set(True)
    try:
        with torch.random.fork_rng(devices), saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
            yield
    finally:
        COMPARING.reset(outer)


def run_aside(function: Function, inputs: Sequence[Any], changed: Sequence[int]) -> list[Any]:
    """The results, then the new values of the `changed` inputs, which stay as they were."""
    with aside(inputs):
        given = [_copy(x) if index in changed else x for index, x in enumerate(inputs)]
        return [*function(*given), *(given[index] for index in changed)]


def gradients_of(outputs: Sequence[Any], leaves: Sequence[Any], seeds: Sequence[Any], **options: Any) -> Sequence[Any]:
    pairs = [(y, dy) for y, dy in zip(outputs, seeds, strict=True) if dy is not None and y.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    ys, dys = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, leaves, dys, allow_unused=True, **options)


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

"""Marks where gradients stop while a graph is lowered, since a list of ATen's operators would not show it.

That is at `detach` and `.data`, and at each operator under `no_grad`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.autograd.graph import saved_tensors_hooks

from ortclip.errors import Error
from ortclip.torch import internals
from ortclip.torch.internals import pytree, version_of
from ortclip.torch.module import markers

aten = torch.ops.aten

_SCALED_DRAWS = (aten.bernoulli.default, aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
_HIDDEN_CHANGE = "changes a parameter or an activation in place, hidden from autograd by no_grad, detach or .data"


class GradientStops(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # By the id of a stopped tensor: itself, its source, and the version of that.
        self._stopped: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}

    @contextmanager
    def marking(self) -> Iterator[None]:
        with saved_tensors_hooks(lambda _: None, lambda _: refuse("computes a gradient")), self:
            yield
        if any(internals.is_changed(stopped) for stopped, _, _ in self._stopped.values()):
            refuse(_HIDDEN_CHANGE)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            refuse("talks to other processes")
        if func.namespace == "prim":
            return func(*args, **kwargs)
        for x in pytree.tree_leaves(args) if self._stopped else ():
            if (found := self._stopped.get(id(x))) and version_of(found[1]) != found[2]:
                refuse(_HIDDEN_CHANGE)
        if internals.in_autograd_function():
            # That is how an operator from outside ATen gets its gradient, which its node will have again.
            if func.namespace == "aten" and func is not aten.detach.default:
                refuse("calls an autograd Function that Dynamo has not looked into")
            return func(*args, **kwargs)
        if func is aten.detach.default and args[0].requires_grad:
            return self._stop(args[0])
        if func is aten._linalg_check_errors.default:
            markers.as_one_node(check_for_errors, lambda x, *_, **__: x.new_empty(0), *args, **kwargs)
            return None
        if func in _SCALED_DRAWS and not kwargs:
            return _scaled_draw(func, *args)
        if not torch.is_grad_enabled():
            if _is_in_place(func) and getattr(args[0], "requires_grad", False):
                return self._change_unseen(func, args, kwargs)
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._stop, (args, kwargs))
        return func(*args, **kwargs)

    def before_detach(self, x: Any) -> Any:
        """The tensor whose memory `x` has in PyTorch. In the trace, a stopped tensor is a copy."""
        return self._stopped[id(x)][1] if id(x) in self._stopped else x

    def _stop(self, x: torch.Tensor) -> torch.Tensor:
        if not x.requires_grad:
            return x
        with internals.below_autograd():
            stopped: torch.Tensor = markers.STOP(x)
        self._stopped[id(stopped)] = stopped, x, version_of(x)
        return stopped

    def _change_unseen(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Under no_grad a tensor takes its new values, and its gradient still goes where it went."""
        x, ((old, *others), kwargs) = args[0], pytree.tree_map_only(torch.Tensor, self._stop, (args, kwargs))
        if internals.base_of(x) is not None or torch.Tag.inplace_view in func.tags:
            refuse(_HIDDEN_CHANGE)
        new = func(old.clone(), *others, **kwargs)
        return aten.copy_.default(x, new + torch.where(old.isfinite(), x - old, 0.0))


def _scaled_draw(func: Any, *args: Any) -> torch.Tensor:
    """From standard numbers, as PyTorch's CPU kernels do. Those can be drawn before the graph runs."""
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    blank = tensors[0].new_empty(torch.broadcast_shapes(*(x.shape for x in tensors)))  # type: ignore[no-untyped-call]
    if func is aten.bernoulli.default:
        aten._assert_async(((args[0] >= 0) & (args[0] <= 1)).all())
        drawn = (torch.rand_like(blank) < args[0]).to(blank.dtype)
    else:
        drawn = torch.randn_like(blank) * (*args, 1.0)[1] + args[0]
    # The gradient is 0, and not None.
    return sum((torch.where(x.isfinite(), x, 0.0) * 0 for x in tensors if x.requires_grad), markers.STOP(drawn))


def check_for_errors(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Linear algebra's check. The tracer takes no operator that has an effect and no result."""
    aten._linalg_check_errors(*args, **kwargs)
    return torch.empty(0)


def _is_in_place(func: Any) -> bool:
    return isinstance(func, internals.OpOverload) and any(x.is_write for x in internals.schema_of(func).arguments[:1])


def refuse(what: str) -> NoReturn:
    raise Error(f"Its forward pass {what}.")

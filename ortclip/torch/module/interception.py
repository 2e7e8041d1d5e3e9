"""Keeps, while a module is traced, what PyTorch's ONNX exporter would drop in silence.

The exporter serves inference. It forgets where gradients stop, and how normalisation and losses behave in training.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from ortclip.autodiff.registry import gradient
from ortclip.autodiff.stops import STOP
from ortclip.errors import Error
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor

_DETACHING = frozenset({"detach", "tensor", "new_tensor", "item", "tolist"})
# The autograd.Functions that stand for an operator of the graph, which has a gradient rule.
_IN_GRAPH = ("GeneratedBackwardFor_onnx_symbolic", "CondAutogradOp")
_REFUSED = {
    "register_hook": "registers a hook on a tensor",
    "retain_grad": "retains the gradient of an inner tensor",
    "detach_": "detaches a tensor in place",
    "grad": "differentiates by itself",
    "backward": "differentiates by itself",
}


class Interception(torch.overrides.TorchFunctionMode):
    """`writes_statistics` is false when the reader of the graph updates running statistics by itself."""

    def __init__(self, *, writes_statistics: bool) -> None:
        super().__init__()
        self._writes_statistics = writes_statistics
        self._stopped: list[torch.Tensor] = []
        self._replacements: dict[Callable[..., Any], Callable[..., torch.Tensor | None]] = {
            F.batch_norm: self._batch_norm,
            F.instance_norm: _instance_norm,
            F.embedding: self._embedding,
            F.cross_entropy: _cross_entropy,
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__ if hasattr(func.__self__, "__name__") else ""
            if name == "data":  # the tracer would lose sight of it
                return self._stop(args[0]).detach()
            if name not in ("T", "mT", "H", "mH"):
                return func(*args, **kwargs)
        elif name == "__set__" and func.__self__.__name__ == "data":
            _refuse("assigns to a tensor's .data")
        if name in _REFUSED and any(getattr(x, "requires_grad", False) for x in tree_leaves(args)):
            _refuse(_REFUSED[name])
        if name in _DETACHING or not torch.is_grad_enabled():
            args, kwargs = tree_map_only(torch.Tensor, self._stop, (args, kwargs))
        if func in self._replacements and (result := self._replacements[func](*args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)

    def check(self, results: Iterable[torch.Tensor]) -> None:
        """Refuses a finished trace whose gradient ONNX cannot express."""
        if any(tensor._version for tensor in self._stopped):
            _refuse("changes a parameter or an activation in place, hidden from autograd by no_grad, detach or .data")
        seen, pending = set(), [tensor.grad_fn for tensor in results]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                name = type(node).__name__
                if isinstance(node, torch.autograd.function.BackwardCFunction) and not name.startswith(_IN_GRAPH):
                    _refuse_function(name.removesuffix("Backward"))
                seen.add(node)
                pending.extend(earlier for earlier, _ in node.next_functions)

    def _stop(self, x: torch.Tensor) -> torch.Tensor:
        if not x.requires_grad:
            return x
        stopped = torch.onnx.ops.symbolic(STOP, [x.detach()], dtype=x.dtype, shape=x.shape, version=1)
        self._stopped.append(stopped)
        return stopped

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor | None:
        if not training:
            return None
        F._verify_batch_size(input.size())  # type: ignore[attr-defined]
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        scale = x.new_ones(x.shape[1]) if weight is None else weight.to(x.dtype)
        shift = x.new_zeros(x.shape[1]) if bias is None else bias.to(x.dtype)
        if running_mean is None or running_var is None:
            axes, along = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
            centred = x - x.mean(axes, keepdim=True)
            y = centred / ((centred * centred).mean(axes, keepdim=True) + eps).sqrt()
            return (y * scale.reshape(along) + shift.reshape(along)).to(input.dtype)
        y, mean, variance = torch.onnx.ops.symbolic_multi_out(
            "BatchNormalization",
            [x, scale, shift, running_mean, running_var],
            {"epsilon": float(eps), "momentum": 1.0 - momentum, "training_mode": 1},
            dtypes=[x.dtype, running_mean.dtype, running_var.dtype],
            shapes=[x.shape, running_mean.shape, running_var.shape],
        )
        if self._writes_statistics:
            running_mean.copy_(mean.detach())
            running_var.copy_(variance.detach())
        return y.to(input.dtype)

    def _embedding(
        self,
        input: torch.Tensor,
        weight: torch.Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> torch.Tensor | None:
        if max_norm is not None or (scale_grad_by_freq and weight.requires_grad):
            _refuse("has an embedding with max_norm or scale_grad_by_freq")
        if padding_idx is None or not weight.requires_grad:
            return None
        rows, padding = F.embedding(input, weight), padding_idx % weight.shape[0]
        return torch.where((input == padding).unsqueeze(-1), self._stop(rows), rows)


def _instance_norm(
    input: torch.Tensor, running_mean: torch.Tensor | None = None, *others: Any, **settings: Any
) -> None:
    if running_mean is not None and settings.get("use_input_stats", True):
        _refuse("trains an instance norm with track_running_stats")


def _cross_entropy(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **deprecated: Any,
) -> torch.Tensor | None:
    """ONNX's loss has neither label smoothing nor probabilities as targets."""
    if not label_smoothing and not target.is_floating_point():
        return None
    axis = min(1, input.ndim - 1)
    log_p = input.to(torch.promote_types(input.dtype, torch.float32)).log_softmax(axis)
    weighted = log_p if weight is None else log_p * weight.reshape(-1, *[1] * (input.ndim - 2))
    if target.is_floating_point():
        hits, counts = -(weighted * target).sum(axis), torch.ones_like(weighted.sum(axis))
        spread = -weighted.mean(axis)
    else:
        hits = F.nll_loss(log_p, target, weight, ignore_index=ignore_index, reduction="none")
        kept = target != ignore_index
        counts = kept if weight is None else kept * weight[target * kept]
        spread = -weighted.mean(axis) * kept
    losses = (1 - label_smoothing) * hits + label_smoothing * spread
    return losses if reduction == "none" else losses.sum() / (counts.sum() if reduction == "mean" else 1)


def _refuse(what: str) -> NoReturn:
    raise Error(f"Its forward pass {what}, which the graph cannot do. Move that part outside the wrapped module.")


def _refuse_function(name: str) -> NoReturn:
    if name == "CheckpointFunction":
        raise Error("It uses reentrant activation checkpointing. Pass use_reentrant=False, or turn checkpointing off.")
    if name == "BackwardHookFunction":
        raise Error("It has a module with a backward hook, which the graph cannot call. Remove the hook.")
    _refuse(f"calls the autograd.Function {name!r}, and so needs a backward pass in Python")


@gradient(STOP, settings=[0])
def stop_gradient(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> None:
    """Its one input counts as a setting, and no gradient flows to those."""

"""The composite operators that a trace keeps whole, because ONNX has them, and runs them faster than their parts.

All others come apart just as they do for autograd, so their gradients are PyTorch's by construction.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ortclip.torch.internals import is_functionalizing
from ortclip.torch.module.markers import as_one_node
from ortclip.torch.operators.resizing import BLENDING, CENTRED, NEAREST

aten = torch.ops.aten


def _has_plain_labels(scores: torch.Tensor, labels: torch.Tensor, *settings: Any) -> bool:
    smoothing = settings[3:]
    return not labels.is_floating_point() and not any(smoothing) and scores.ndim > 1


# With the condition on its arguments, if there is one.
_KEPT: dict[Any, Callable[..., bool] | None] = {
    aten.linear.default: None,
    aten.matmul.default: None,
    aten.bilinear.default: None,
    aten.einsum.default: lambda equation, operands, **_: not torch.is_autocast_enabled(operands[0].device.type),
    aten.scaled_dot_product_attention.default: None,
    aten.layer_norm.default: None,
    aten.instance_norm.default: lambda x, weight, bias, running_mean, *_: running_mean is None,
    aten.cross_entropy_loss.default: _has_plain_labels,
    aten.max_pool1d.default: None,
    aten.max_pool2d.default: None,
    aten.max_pool3d.default: None,
    aten.stft.default: None,
    # The parts of these have other gradients than they do.
    aten.cosine_similarity.default: None,
    aten.multi_margin_loss.default: None,
    aten.multilabel_margin_loss_forward.default: None,
    # Its parts need the values of the lengths. Whole, it runs in PyTorch between two graphs.
    aten.ctc_loss.Tensor: None,
    aten.ctc_loss.IntList: None,
    **dict.fromkeys((*NEAREST, *CENTRED, *BLENDING)),
}
_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def _whole(operator: Any, parts: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    condition = _KEPT[operator]
    if not is_functionalizing() or (condition and not condition(*args, **kwargs)):
        return parts(*args, **kwargs)
    return as_one_node(operator, _SIZES.get(operator, parts), *args, **kwargs)


def _linear_sizes(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The commonest operator, whose parts take ten times as long to work this out."""
    if x.shape[-1] != weight.shape[-1] or x.dtype != weight.dtype:
        raise RuntimeError("linear: the input does not fit the weight")
    return x.new_empty((*x.shape[:-1], *weight.shape[:-1]))


def _ctc_sizes(scores: torch.Tensor, *args: Any) -> torch.Tensor:
    is_reduced = args[4] if len(args) > 4 else True
    return scores.new_empty(() if is_reduced else scores.shape[1:-1])


def _pool_sizes(x: torch.Tensor, window: Any, stride: Any = (), pad: Any = (0,), gap: Any = (1,), *rest: Any) -> Any:
    """Its parts would fix the length."""
    lifted = [1, *window], [1, *(stride or window)], [0, *pad], [1, *gap]
    return aten.max_pool2d_with_indices(x.unsqueeze(-2), *lifted, *rest)[0].squeeze(-2)


_SIZES: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear_sizes,
    aten.max_pool1d.default: _pool_sizes,
    aten.ctc_loss.Tensor: _ctc_sizes,
    aten.ctc_loss.IntList: _ctc_sizes,
}


def _by_layer(
    operator: Any,
    parts: Any,
    x: torch.Tensor,
    start: Any,
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    """One node for each layer, whatever the length, with the dropout between them in the open."""
    directions, count, ends = 1 + bidirectional, len(weights) // layers, []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        state = start[rows] if isinstance(start, torch.Tensor) else [part[rows] for part in start]
        own = list(weights[layer * count : (layer + 1) * count])
        x = F.dropout(x, dropout, train) if layer else x
        x, *end = as_one_node(operator, _layer_sizes, x, state, own, has_biases, 1, 0.0, train, bidirectional, False)
        ends.append(end)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))


def _layer_sizes(x: torch.Tensor, start: Any, *_: Any) -> tuple[torch.Tensor, ...]:
    state = [start] if isinstance(start, torch.Tensor) else start
    return x.new_empty(*x.shape[:2], state[0].shape[0] * state[0].shape[2]), *(x.new_empty(s.shape) for s in state)


def _recurrent_sizes(operator: Any, parts: Any, x: torch.Tensor, start: Any, weights: Any, *settings: Any) -> Any:
    """From one step in time. That keeps the results attached to what they come from."""
    time = 1 if settings[-1] else 0
    y, *end = parts(x.narrow(time, 0, 1), start, weights, *settings)
    return y.expand(*x.shape[:2], -1).contiguous(), *end


KERNELS: dict[Any, Callable[..., Any]] = {**dict.fromkeys(_KEPT, _whole), **dict.fromkeys(_RECURRENT, _by_layer)}
# To learn the sizes of these, Dynamo and torch.export would fix the length: see test_a_step_takes_other_lengths.
SIZING_KERNELS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_RECURRENT, _recurrent_sizes),
    aten.max_pool1d.default: lambda operator, parts, *args: _pool_sizes(*args),
}

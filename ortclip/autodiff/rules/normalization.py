"""Layer and batch normalisation."""

from ortclip.autodiff.registry import gradient, lowering
from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor


@lowering("LayerNormalization")
def layer_norm_with_statistics(
    op: Builder, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, ...]:
    return op.emit("LayerNormalization", [x, scale, bias], {"axis": axis, "epsilon": epsilon}, outputs=3)


@gradient("LayerNormalization", several_outputs=True, broadcasts=True)
def layer_norm(
    op: Builder,
    dys: tuple[Tensor | None, ...],
    ys: tuple[Tensor, ...],
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
) -> tuple[Tensor, ...]:
    dy, d_mean, d_inverse = dys
    dy = shapes.zeros_like(op, x) if dy is None else dy
    axes = list(range(axis % x.rank, x.rank))
    mean, inverse_deviation = (op.cast(statistic, x.dtype) for statistic in ys[1:])
    normalized, d_normalized = (x - mean) * inverse_deviation, dy * scale
    along = op.ReduceMean(d_normalized * normalized, axes)
    if d_inverse is not None:
        along += op.cast(d_inverse, x.dtype) * inverse_deviation / shapes.element_count(op, x, axes, x.dtype)
    dx = (d_normalized - op.ReduceMean(d_normalized, axes) - normalized * along) * inverse_deviation
    if d_mean is not None:
        dx += op.cast(d_mean, x.dtype) / shapes.element_count(op, x, axes, x.dtype)
    return op.assume(dx, x.dims), dy * normalized, dy


@lowering("BatchNormalization")
def batch_norm(
    op: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> tuple[Tensor, ...]:
    """Always decomposed: in training mode the CPU kernel overwrites its input, and CUDA has none."""
    axes = [0, *range(2, x.rank)]

    def per_channel(vector: Tensor) -> Tensor:
        return op.cast(vector if x.rank <= 2 else op.Unsqueeze(vector, list(range(1, x.rank - 1))), x.dtype)

    mean = op.ReduceMean(x, axes, keepdims=0) if training_mode else running_mean
    centred = x - per_channel(mean)
    variance = op.ReduceMean(centred * centred, axes, keepdims=0) if training_mode else running_variance
    y = centred * (per_channel(scale) / op.Sqrt(per_channel(variance) + epsilon)) + per_channel(bias)
    if not training_mode:
        return (y,)
    count = shapes.element_count(op, x, axes, x.dtype)
    unbiased = variance * count / op.Max(count - 1, 1)  # as PyTorch keeps it; ONNX's own is biased
    statistics = zip((running_mean, running_variance), (mean, unbiased), strict=True)
    return y, *(old * momentum + op.cast(new, old.dtype) * (1 - momentum) for old, new in statistics)

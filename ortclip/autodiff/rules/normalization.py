"""Normalisations."""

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
    biased: int = 0,
) -> tuple[Tensor, ...]:
    """Always decomposed: in training mode the CPU kernel overwrites its input, and CUDA has none."""
    axes = [0, *range(2, x.rank)]

    def per_channel(vector: Tensor) -> Tensor:
        return op.cast(shapes.along(op, vector, 1, x.rank), x.dtype)

    mean = op.ReduceMean(x, axes, keepdims=0) if training_mode else running_mean
    centred = x - per_channel(mean)
    variance = op.ReduceMean(centred * centred, axes, keepdims=0) if training_mode else running_variance
    y = centred * (per_channel(scale) / op.Sqrt(per_channel(variance) + epsilon)) + per_channel(bias)
    if not training_mode:
        return (y,)
    count = shapes.element_count(op, x, axes, x.dtype)
    unbiased = variance * count / op.Max(count - 1, 1)  # as PyTorch keeps it; ONNX's own is biased
    statistics = zip((running_mean, running_variance), (mean, variance if biased else unbiased), strict=True)
    return y, *(old * momentum + op.cast(new, old.dtype) * (1 - momentum) for old, new in statistics)


def _standardized(op: Builder, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    centred = x - op.ReduceMean(x, axes)
    return centred * op.Reciprocal(op.Sqrt(op.ReduceMean(centred * centred, axes) + epsilon))


def _scaled_by_channel(op: Builder, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return x * shapes.along(op, scale, 1, x.rank) + shapes.along(op, bias, 1, x.rank)


@lowering("InstanceNormalization")
def instance_norm(op: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return _scaled_by_channel(op, _standardized(op, x, list(range(2, x.rank)), epsilon), scale, bias)


@lowering("GroupNormalization")
def group_norm(
    op: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Tensor:
    groups = _standardized(op, op.Reshape(x, [0, num_groups, -1]), [2], epsilon)
    if op.opset < 21:  # scale and bias had one element for each group
        return shapes.reshape_like(op, _scaled_by_channel(op, groups, scale, bias), x)
    return _scaled_by_channel(op, shapes.reshape_like(op, groups, x), scale, bias)


@lowering("MeanVarianceNormalization")
def mean_variance_norm(op: Builder, x: Tensor, *, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    centred = x - op.ReduceMean(x, list(axes))
    return centred / (op.Sqrt(op.ReduceMean(centred * centred, list(axes))) + epsilon)


@lowering("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    op: Builder, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, ...]:
    inverse = op.Reciprocal(op.Sqrt(op.ReduceMean(x * x, list(range(axis % x.rank, x.rank))) + epsilon))
    return op.cast(x * inverse, scale.dtype) * scale, inverse


@lowering("LpNormalization")
def lp_norm(op: Builder, x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = op.ReduceL1(x, [axis]) if p == 1 else op.ReduceL2(x, [axis])
    return x / op.Where(op.Equal(norm, 0), 1, norm)


@lowering("LRN")
def local_response_norm(op: Builder, x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    squares = shapes.pad(op, x * x, [(size - 1) // 2, size // 2], [1])
    channels = shapes.size(op, x, 1)
    nearby = op.Sum(*(op.Slice(squares, [offset], channels + offset, [1]) for offset in range(size)))
    return x * op.Pow(bias + alpha / size * nearby, op.constant(-beta, x.dtype))

"""The stages that optimizers are chained from. Each is named for its effect."""

import math
from collections.abc import Callable

from ortclip.graph.builder import Builder
from ortclip.graph.tensor import DOUBLE, FLOAT, Tensor
from ortclip.optim.grad_norm import sum_of_squares
from ortclip.optim.parameter import Parameter

Scalars = Callable[[str], Tensor]
Bounds = tuple[float, float]


def unscale_and_clip(op: Builder, p: Parameter, gradient: Tensor) -> Tensor:
    return gradient * p.scalar("gradient_factor")


def clip_by_value(op: Builder, p: Parameter, gradient: Tensor) -> Tensor:
    return op.Clip(gradient, -p.scalar("clip_value"), p.scalar("clip_value"))


def add_l2_penalty(op: Builder, p: Parameter, gradient: Tensor, *, strength: str) -> Tensor:
    return gradient + p.scalar("l2", lambda op, scalar: scalar(strength)) * p.weight


def track_moments(op: Builder, p: Parameter, gradient: Tensor, *, averaging: bool) -> Tensor:
    first = p.scalar("m_gain", lambda op, scalar: 1 - scalar("beta1") if averaging else op.constant(1.0))
    second = p.scalar("v_gain", lambda op, scalar: 1 - scalar("beta2"))
    p.store("v", p.scalar("beta2") * p.slot("v") + second * gradient * gradient)
    return p.store("m", p.scalar("beta1") * p.slot("m") + first * gradient)


def track_largest_v(op: Builder, p: Parameter, m: Tensor) -> Tensor:
    p.store("v_max", op.Max(p.slot("v_max"), p.slot("v")))
    return m


def divide_by_root(
    op: Builder, p: Parameter, m: Tensor, *, of: str, bias_correction: str, bounds: tuple[float, float] | None
) -> Tensor:
    """Adam's direction. `bounds` is AdaBound's final rate, as a multiple of lr, and its gamma."""

    def remaining(op: Builder, scalar: Scalars, beta: str) -> Tensor:
        return 1 - op.Pow(scalar(beta), scalar("t"))

    def numerator(op: Builder, scalar: Scalars) -> Tensor:
        top = op.Sqrt(remaining(op, scalar, "beta2")) if bias_correction == "step_size" else 1
        return op.constant(1.0) if bias_correction == "none" else top / remaining(op, scalar, "beta1")

    def denominator(op: Builder, scalar: Scalars) -> Tensor:
        return 1 / op.Sqrt(remaining(op, scalar, "beta2")) if bias_correction == "moments" else op.constant(1.0)

    root = op.Sqrt(p.slot(of)) * p.scalar("root_correction", denominator) + p.scalar("eps")
    correction = p.scalar("m_correction", numerator)
    if bounds is None:
        return m * correction / root
    final, gamma = bounds
    low = p.scalar("lowest_rate", lambda op, scalar: final * (1 - 1 / (gamma * scalar("t") + 1)))
    high = p.scalar("highest_rate", lambda op, scalar: final * (1 + 1 / (gamma * scalar("t"))))
    return m * op.Clip(correction / root, low, high)


def add_momentum(op: Builder, p: Parameter, gradient: Tensor, *, nesterov: bool) -> Tensor:
    # As in PyTorch, the first gradient is not dampened.
    gain = p.scalar("m_gain", lambda op, scalar: op.Where(scalar("t") > 1, 1 - scalar("dampening"), 1))
    m = p.store("m", p.scalar("momentum") * p.slot("m") + gain * gradient)
    return gradient + p.scalar("momentum") * m if nesterov else m


def add_weight_decay(op: Builder, p: Parameter, direction: Tensor) -> Tensor:
    return direction + p.scalar("weight_decay") * p.weight


def scale_by_trust_ratio(
    op: Builder, p: Parameter, direction: Tensor, *, ratio_bounds: Bounds | None, weight_norm_bounds: Bounds | None
) -> Tensor:
    def bounded(x: Tensor, bounds: Bounds | None) -> Tensor:
        if bounds is None:
            return x
        return op.Clip(x, op.constant(bounds[0], DOUBLE), None if bounds[1] == math.inf else bounds[1])

    weight_norm = bounded(op.Sqrt(sum_of_squares(op, p.weight)), weight_norm_bounds)
    direction_norm = op.Sqrt(sum_of_squares(op, direction))
    ratio = op.Where((weight_norm > 0) & (direction_norm > 0), bounded(weight_norm / direction_norm, ratio_bounds), 1)
    # A vanishing direction can push the ratio past float32, and inf times its zeros would be NaN.
    return direction * p.report("trust_ratio", op.Cast(op.Min(ratio, LARGEST_RATIO), to=FLOAT))


LARGEST_RATIO = 3e38


def descend(op: Builder, p: Parameter, direction: Tensor) -> Tensor:
    return p.weight - p.scalar("lr") * direction


def shrink_new_weight(op: Builder, p: Parameter, weight: Tensor) -> Tensor:
    return weight - p.scalar("shrinkage", lambda op, scalar: scalar("lr") * scalar("weight_decay")) * weight

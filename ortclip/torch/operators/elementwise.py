"""Functions of single elements, in forms that neither overflow nor lose their digits."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ortclip.torch.operators.formulas import Untranslatable, fixed, floating, formula
from ortclip.torch.versions import SPLITS_TIES

aten = torch.ops.aten

# Of the polynomial in t = 1 / (1 + x/2) whose exponential is erfcx(x) / t within 1.2e-7.
# From Press et al., Numerical Recipes.
_ERFCX = (
    -1.26551223,
    1.00002368,
    0.37409196,
    0.09678418,
    -0.18628806,
    0.27886807,
    -1.13520398,
    1.48851587,
    -0.82215223,
    0.17087277,
)


def _log1p(x: Tensor) -> Tensor:
    """The logarithm of the rounded sum, corrected for the rounding. Spelt 1 + x, it could pass for a softplus."""
    total = 1 - (-x)
    lost = (x - (total - 1)) / total
    return total.log() + fixed(torch.where(x.abs() < 0.5, lost, 0.0))


@formula(aten.log1p.default)
def log1p(x: Tensor) -> Tensor:
    return _log1p(floating(x))


@formula(aten.expm1.default)
def expm1(x: Tensor) -> Tensor:
    x = floating(x)
    small = x.abs() < 0.5
    t = (torch.where(small, x, 0.0) / 2).tanh()
    return torch.where(small, 2 * t / (1 - t), x.exp() - 1)


@formula(aten.softplus.default)
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """Its gradient is the sigmoid everywhere, 0 included."""
    scaled = x if beta == 1 else x * beta
    positive = scaled > 0
    y = torch.where(positive, scaled, 0.0) + _log1p(torch.where(positive, -scaled, scaled).exp())
    return torch.where(scaled > threshold, x, y if beta == 1 else y / beta)


@formula(aten.logaddexp.default)
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    first = a > b
    larger, smaller = torch.where(first, a, b), torch.where(first, b, a)
    return larger + _log1p(torch.where(smaller.isinf(), -torch.inf, smaller - larger).exp())


@formula(aten.logaddexp2.default)
def logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


@formula(aten.hardtanh.default)
def hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Any:
    """Unlike clamp, it passes no gradient at its bounds. Nor does Clip between 0 and 6."""
    if (low, high) == (0, 6):
        return NotImplemented
    return torch.where(x <= low, low, torch.where(x >= high, high, x)).to(x.dtype)


@formula(aten.clamp.default, aten.clamp.Tensor)
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    if not isinstance(low, Tensor) or high is None:
        return clamp_max(clamp_min(x, low), high)
    if SPLITS_TIES:  # but not between two bounds that meet
        pinned = torch.where(x < low, low, torch.where(x > high, high, x))
        return torch.where(low == high, pinned, clamp_max(clamp_min(x, low), high))
    return clamp_max(clamp_min(x, torch.where(low < high, low, fixed(low))), high)


@formula(aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp_min(x: Tensor, low: Any) -> Tensor:
    return x if low is None else _bounded(x, low, x < low)


@formula(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(x: Tensor, high: Any) -> Tensor:
    return x if high is None else _bounded(x, high, x > high)


def _bounded(x: Tensor, bound: Any, is_beyond: Tensor) -> Tensor:
    if not isinstance(bound, Tensor):
        return torch.where(is_beyond | (x == bound) if SPLITS_TIES else is_beyond, bound, x)
    takes_bound = is_beyond | bound.isnan() if bound.is_floating_point() else is_beyond
    return _at_ties(x, bound, torch.where(takes_bound, bound, x))


def _at_ties(a: Tensor, b: Tensor, picked: Tensor) -> Tensor:
    """Where the two are equal, torch.maximum splits the gradient between them."""
    return torch.where(a == b, torch.maximum(a, b), picked) if SPLITS_TIES and picked.is_floating_point() else picked


@formula(aten.elu.default)
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    positive = x > 0
    return torch.where(positive, x * scale, (torch.where(positive, 0.0, x) * input_scale).expm1() * (alpha * scale))


@formula(aten.celu.default)
def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


@formula(aten.sinc.default)
def sinc(x: Tensor) -> Tensor:
    angle = torch.where(x == 0, 1.0, floating(x) * math.pi)
    return torch.where(x == 0, 1.0, angle.sin() / angle)


def _operands(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """As tensors of the floating type of the result."""
    like, dtype = a if isinstance(a, Tensor) else b, torch.result_type(a, b)
    first, second = (
        floating(x.to(dtype) if isinstance(x, Tensor) else like.new_full((), x, dtype=dtype)) for x in (a, b)
    )
    return first, second


@formula(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
def xlogy(x: Any, y: Any) -> Tensor:
    a, b = _operands(x, y)
    return a * torch.where((a == 0) & ((b <= 0) | b.isinf()), 1.0, b).log()


@formula(aten.special_xlog1py.default, aten.special_xlog1py.self_scalar, aten.special_xlog1py.other_scalar)
def xlog1py(x: Any, y: Any) -> Tensor:
    a, b = _operands(x, y)
    return a * torch.where((a == 0) & ((b <= -1) | b.isinf()), 0.0, b).log1p()


def _is_negative(x: Tensor) -> Tensor:
    """True of -0 too."""
    return (x < 0) | (1 / x < 0)


@formula(aten.signbit.default)
def signbit(x: Tensor) -> Any:
    return _is_negative(x) if x.is_floating_point() else NotImplemented


@formula(aten.angle.default)
def angle(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() or x.is_complex() else floating(x).angle()


@formula(aten.atan2.default)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = _operands(y, x)
    half_turn, backwards = torch.where(_is_negative(y), -math.pi, y.new_full((), math.pi)), _is_negative(x)
    origin, corner, steep = (x == 0) & (y == 0), x.isinf() & y.isinf(), y.abs() > x.abs()
    y = torch.where(origin, 0.0, torch.where(corner, y.sign(), y))
    x = torch.where(origin, 1.0, torch.where(corner, x.sign(), x))
    angle = (torch.where(steep, x, y) / torch.where(steep, y, x)).atan()
    return torch.where(steep, half_turn / 2 - angle, torch.where(backwards, angle + half_turn, angle))


@formula(aten.hypot.default)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    size = fixed(torch.maximum(a.abs(), b.abs()))
    size = torch.where((size > 0) & size.isfinite(), size, 1.0)
    return size * ((a / size).square() + (b / size).square()).sqrt()


@formula(aten.fmax.default)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return _at_ties(a, b, torch.where((a >= b) | b.isnan(), a, b))


@formula(aten.fmin.default)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return _at_ties(a, b, torch.where((a <= b) | b.isnan(), a, b))


@formula(aten.logit.default)
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = floating(x)
    if eps is not None and eps >= 0:
        x = torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log()


@formula(aten._conj_physical.default)
def conjugate(x: Tensor) -> Tensor:
    pairs = torch.view_as_real(x)
    return torch.view_as_complex(torch.stack([pairs[..., 0], -pairs[..., 1]], -1))


@formula(aten.copy.default)
def copy(x: Tensor, new: Any, non_blocking: bool = False) -> Any:
    """The translation does not broadcast."""
    return new.to(x.dtype).expand(x.shape) if isinstance(new, Tensor) else NotImplemented


@formula(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Any, sign: Any) -> Tensor:
    x, sign = _operands(x, sign)
    return torch.where(_is_negative(sign), -x.abs(), x.abs())


@formula(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Any, b: Any) -> Any:
    if not (dtype := torch.result_type(a, b)).is_floating_point:
        return a % a.new_full((), b, dtype=dtype) if isinstance(b, torch.SymInt) else NotImplemented
    a, b = _operands(a, b)
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@formula(aten.floor_divide.default, aten.div.Tensor_mode, aten.div.Scalar_mode)
def floor_divide(a: Any, b: Any, *, rounding_mode: str | None = "floor") -> Any:
    """1 // 0.1 is 9, though 1 / 0.1 rounds to 10."""
    if rounding_mode != "floor" or not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    a, b = _operands(a, b)
    rest = a.fmod(b)
    whole = ((a - rest) / b).round() - ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    return torch.where(b == 0, (a / b).round(), whole)


@formula(aten.rsub.Scalar)
def subtracted_from(x: Tensor, other: Any, alpha: Any = 1) -> Any:
    """`1.0 - mask`, for a mask of integers."""
    dtype = torch.result_type(x, other)
    return x.new_full((), other, dtype=dtype).sub(x.to(dtype), alpha=alpha)


@formula(aten.where.self)
def where(condition: Tensor, a: Tensor, b: Tensor) -> Any:
    """The runtime has no Where for masks."""
    return (condition & a) | (~condition & b) if a.dtype == b.dtype == torch.bool else NotImplemented


@formula(aten.masked_fill.Scalar)
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Any:
    if x.dtype != torch.bool:
        return NotImplemented
    return x | mask if value else x & ~mask


@formula(aten.pow.Tensor_Scalar)
def power(x: Tensor, exponent: Any) -> Any:
    """By squaring, for integers. The runtime would go through floats."""
    if x.dtype not in (torch.int32, torch.int64) or type(exponent) is not int or exponent < 2:
        return NotImplemented
    result = x
    for digit in f"{exponent:b}"[1:]:
        result = result * result * x if digit == "1" else result * result
    return result


def _erfcx_of_size(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        raise Untranslatable("ONNX Runtime has no error function in float64")
    t = 1 / (1 + torch.where(x < 0, -x, x) / 2)
    return t * functools.reduce(lambda total, c: total * t + c, _ERFCX[-2::-1], torch.full_like(t, _ERFCX[-1])).exp()


@formula(aten.erfc.default)
def erfc(x: Tensor) -> Tensor:
    """1 - erf(x) has no digits left in the tail."""
    x = floating(x).clamp(-30, 30)
    tail = _erfcx_of_size(x) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


@formula(aten.special_erfcx.default)
def erfcx(x: Tensor) -> Tensor:
    tail, negative = _erfcx_of_size(x := floating(x)), torch.where(x < 0, x, 0.0)
    return torch.where(x < 0, 2 * (negative * negative).exp() - tail, tail)


@formula(aten.special_log_ndtr.default)
def log_ndtr(x: Tensor) -> Tensor:
    z = floating(x) * -math.sqrt(0.5)
    lower, upper = torch.where(z > 0, z, 0.0), torch.where(z > 0, 0.0, z)
    return torch.where(z > 0, (_erfcx_of_size(lower) / 2).log() - lower * lower, (erfc(-upper) / -2).log1p())

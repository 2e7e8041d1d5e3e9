"""What generated kernels call. Triton's own versions of these differ by vendor, or its interpreter lacks them."""

import triton
import triton.language as tl

from ortclip.fusion.canonical.intrinsics import MULTIPLIERS

# The interpreter truncates to bfloat16, and multiplies its bits as integers.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FIRST, SECOND, STRIDE = map(tl.constexpr, MULTIPLIERS)


@triton.jit
def to_bfloat16(x):
    if INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(tl.bfloat16)


@triton.jit
def from_bfloat16(x):
    if INTERPRETED:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def dot(a, b, total):
    if INTERPRETED and a.dtype == tl.bfloat16:
        a, b = from_bfloat16(a), from_bfloat16(b)
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")  # not TF32
    return tl.dot(a, b, total)


@triton.jit
def fma(a, b, c):
    """The interpreter's own does not broadcast."""
    if INTERPRETED:
        return a * b + c
    return tl.fma(a, b, c)


@triton.jit
def sqrt(x):
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    return tl.sqrt(x)


@triton.jit
def expm1(x):
    """Kahan's form: the error of exp cancels against that of its logarithm."""
    u = tl.exp(x)
    return tl.where(tl.abs(x) > 0.5, u - 1, tl.where(u == 1, x, (u - 1) * x / tl.log(u)))


@triton.jit
def tanh(x):
    e = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, e, -e) / (2 + e)


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    u = 1 + small
    return tl.where(x < 0, 0, x) + tl.where(u == 1, small, tl.log(u) * small / (u - 1))


@triton.jit
def power(base, exponent):
    """x ** y in float64, so that a power that float32 holds exactly comes out so."""
    x, y = base.to(tl.float64), exponent.to(tl.float64)
    size = tl.where(y == 0, 1, tl.where(tl.abs(x) == 1, 1, tl.exp(y * tl.log(tl.abs(x)))))
    signed = tl.where(tl.floor(y * 0.5) * 2 == y, size, -size)
    return tl.where(x < 0, tl.where(tl.floor(y) == y, signed, float("nan")), size).to(base.dtype)


@triton.jit
def divide(x, y):
    """Triton's own is off by up to two units on NVIDIA's GPUs, which a Floor after it would show."""
    if x.dtype == tl.float32:
        return tl.div_rn(x, y)
    return x / y


@triton.jit
def modulo(x, y):
    """The remainder, with the divisor's sign."""
    rest = x % y
    return tl.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@triton.jit
def mixed(x):
    x = (x ^ (x >> 16)) * FIRST
    x = (x ^ (x >> 15)) * SECOND
    return x ^ (x >> 15)


@triton.jit
def random_bits(counter, salt, row, column):
    seed = mixed(mixed(counter.to(tl.uint32)) + salt.to(tl.uint32))
    key = mixed(row.to(tl.uint32) + seed) ^ seed
    return mixed(key + column.to(tl.uint32) * STRIDE)


@triton.jit
def uniform(counter, salt, row, column):
    """The formula of the same name in fusion/canonical/intrinsics.py."""
    return (random_bits(counter, salt, row, column) >> 8).to(tl.float32) * 5.9604644775390625e-08


@triton.jit
def survives(counter, salt, row, column, rate):
    """uniform(...) >= rate, with no conversion for each element."""
    least = tl.ceil(tl.clamp(rate, 0.0, 1.0) * 16777216.0).to(tl.uint32)
    return (random_bits(counter, salt, row, column) >= least << 8) & (least < 16777216)

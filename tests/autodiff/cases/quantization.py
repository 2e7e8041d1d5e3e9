import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.autodiff.case import Case

PAIR = "q = QuantizeLinear<axis=0>(x, s, z) \n y = DequantizeLinear<axis=0>(q, s, z)"
SCALES = np.float32([2**-7, 2**-3])


def per_channel(x, bits=8):
    half = 2 ** (bits - 1)
    scales, zero_points = torch.tensor(SCALES * 128 / half), torch.tensor([3, -1], dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(x.float(), scales, zero_points, 0, -half, half - 1).double()


def packed_bytes(levels, bits):
    """Along the last axis, with the first number in the lowest bits."""
    per_byte = 8 // bits
    levels = np.pad(levels, [(0, 0), (0, -levels.shape[1] % per_byte)]).reshape(len(levels), -1, per_byte)
    return (levels << bits * np.arange(per_byte)).sum(-1).astype(np.uint8)


def n_bits(bits, width, zero_points=None, regrouped=False):
    random, blocks = np.random.default_rng(bits), -(-width // 16)
    levels, scales = (
        random.integers(2**bits, size=(3, 16 * blocks)),
        np.float32(random.uniform(1, 2, (3, blocks)) / 2**bits),
    )
    zeros = random.integers(2**bits, size=(3, blocks)) if zero_points else np.full((3, blocks), 2 ** (bits - 1))
    inputs = {"x": (2, 2, width), "w": packed_bytes(levels, bits).reshape(3, blocks, -1), "s": scales}
    if zero_points:
        inputs["z"] = packed_bytes(zeros, bits) if zero_points is int else (zeros := np.float32(zeros + 0.25))
    groups = np.arange(width, dtype=np.int32) // 16
    if regrouped:
        inputs["g"] = groups = random.permutation(groups)
    weights = torch.tensor((levels[:, :width] - zeros[:, groups]) * np.float64(scales[:, groups]))
    text = f"y = com.microsoft.MatMulNBits<K={width}, N=3, bits={bits}, block_size=16>({', '.join(inputs)})"
    # With groups, the CPU's kernel departs from this formula, and the gradient must be that of what runs.
    return Case(text, inputs, None if regrouped else lambda x: x @ weights.T, constants=("s", "z"))


def dynamically(x):
    """With the straight-through estimator."""
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = (high - low) / 255
    zero = (-low / scale).round()
    return x + ((((x / scale).round() + zero).clamp(0, 255) - zero) * scale - x).detach()


def linear(x):
    return dynamically(x) @ torch.tensor((INTEGERS - np.float64(ZEROS)) * SCALES)


INTEGERS, ZEROS = np.int8([[3, -7], [50, 2], [-1, 9]]), np.int8([1, -2])
WEIGHTS = {"x": (2, 4, 3), "w": INTEGERS, "s": SCALES, "z": ZEROS}
KERNEL = np.arange(12, dtype=np.uint8).reshape(2, 3, 2)
DYNAMIC = """
    q, qs, qz = DynamicQuantizeLinear(x) \n p = {}(q, w, qz, z) \n f = Cast<to=1>(p) \n t = Mul(qs, s) \n y = Mul(f, t)
"""
TABLE = np.random.default_rng(2).integers(16, size=(5, 16))
SIGNS, THREE = TABLE[:3] % 3 - 1, np.float32([0.5, 2, 3])

CASES = [
    n_bits(4, 48, int),
    n_bits(4, 24, float),
    n_bits(4, 32, int, regrouped=True),
    n_bits(8, 32),
    n_bits(2, 32, int),
    Case(
        "e = com.microsoft.GatherBlockQuantized<bits=4, block_size=16>(w, i, s) \n y = MatMul(e, x)",
        {"x": (16, 2), "w": packed_bytes(TABLE, 4), "i": np.int64([[4, 0, 4]]), "s": np.full((5, 1), 0.5, np.float32)},
        lambda x: torch.tensor((TABLE[[4, 0, 4]] - 8) / 2)[None] @ x,
        constants=("s",),
    ),
    Case(DYNAMIC.format("MatMulInteger"), WEIGHTS, linear, constants=("s",)),
    Case("y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z)", WEIGHTS, linear, constants=("s",)),
    Case(
        "q, qs, qz = DynamicQuantizeLinear(x) \n y = com.microsoft.MatMulIntegerToFloat(q, w, qs, s, qz, z, b)",
        {**WEIGHTS, "b": (2,)},
        lambda x, b: linear(x) + b,
        constants=("s",),
    ),
    Case(
        DYNAMIC.format("ConvInteger<pads=[1, 0]>"),
        {"x": (2, 3, 4), "w": KERNEL, "s": SCALES[1], "z": np.uint8(5)},
        lambda x: torch.conv1d(torch.nn.functional.pad(dynamically(x), (1, 0)), torch.tensor((KERNEL - 5.0) / 8)),
        constants=("s",),
    ),
    Case(
        "d = DequantizeLinear(w, s, z) \n t = Transpose(d) \n y = Gemm<transB=1>(x, t)",
        {**WEIGHTS, "x": (4, 3)},
        lambda x: x @ torch.tensor((INTEGERS - np.float64(ZEROS)) * SCALES),
        constants=("s",),
    ),
    Case(
        PAIR,
        {"x": (4, 5), "s": SCALES[0], "z": np.uint8(100)},
        lambda x: torch.fake_quantize_per_tensor_affine(x.float(), 2**-7, 100, 0, 255).double(),
        constants=("s",),
    ),
    Case(
        PAIR.replace("= ", "= com.microsoft."),
        {"x": (2, 9), "s": SCALES / 256, "z": np.int16([3, -1])},
        lambda x: per_channel(x, 16),
        constants=("s",),
    ),
    Case(
        "q, qs, qz = DynamicQuantizeLinear(x) \n y = com.microsoft.QAttention<num_heads=1>(q, w, b, qs, s, , qz)",
        {"x": (2, 4, 3), "w": np.tile(INTEGERS, 3), "b": (6,), "s": SCALES[0]},
        lambda x, b: scaled_dot_product_attention(
            *(dynamically(x) @ torch.tensor(np.tile(INTEGERS, 3) / 128) + b).chunk(3, -1)
        ),
        constants=("s",),
    ),
    Case(
        "y = com.microsoft.MatMulBnb4<K=16, N=3, block_size=16, quant_type=1>(x, w, s)",
        # In NormalFloat4, the codes 0, 7 and 15 stand for -1, 0 and 1. The first of a byte is in its high bits.
        {
            "x": (2, 16),
            "w": packed_bytes(np.choose(SIGNS + 1, [0, 7, 15]).reshape(-1, 2)[:, ::-1], 4).ravel(),
            "s": THREE,
        },
        lambda x: x @ torch.tensor(SIGNS.T * THREE),
        constants=("s",),
    ),
    Case(PAIR, {"x": (2, 9), "s": SCALES, "z": np.int8([3, -1])}, per_channel, constants=("s",)),
    Case(
        "y = com.microsoft.MatMulNBits<K=16, N=3, bits=4, block_size=16>(x, w, s, , , b)",
        {"x": (1, 2, 16), "w": packed_bytes(TABLE[:3], 4).reshape(3, 1, 8), "s": THREE, "b": (3,)},
        lambda x, b: x @ torch.tensor((TABLE[:3].T - 8) * THREE) + b,
        constants=("s",),
    ),
]

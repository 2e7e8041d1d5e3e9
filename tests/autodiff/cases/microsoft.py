"""The runtime's kernels define these operators, so most are checked against those."""

import numpy as np
import torch
import torch.nn.functional as F

from tests.autodiff.case import Case, ints

X = (2, 3, 4)
IDS = np.int32([[0, 2, 2], [3, 1, 0]])
MASK = np.int32([[1, 1, 0], [1, 1, 1]])
SMALL = 0.4 * np.random.default_rng(5).standard_normal((4, 12), np.float32)
PROJECTION = {"x": X, "w": SMALL, "b": (12,)}


def fused(text, inputs, reference=None, **options):
    outputs, _, call = text.rpartition(" = ")
    return Case(
        f"{outputs or 'y'} = com.microsoft.{call}", inputs, reference, 17, step=1 if reference else 2**-8, **options
    )


CASES = [
    fused("Gelu(x)", {"x": X}, F.gelu),
    fused("BiasGelu(x, b)", {"x": X, "b": (4,)}),
    fused("FastGelu(x, b)", {"x": X, "b": (4,)}),
    fused("QuickGelu(x)", {"x": X}),
    fused(
        "GemmFastGelu(x, w, b)", {"x": X, "w": (4, 2), "b": (2,)}, lambda x, w, b: F.gelu(x @ w + b, approximate="tanh")
    ),
    fused("BiasSplitGelu(x, b)", {"x": X, "b": (4,)}, lambda x, b: (x + b)[..., :2] * F.gelu((x + b)[..., 2:])),
    fused("BiasAdd(x, b, s)", {"x": X, "b": (4,), "s": X}, lambda x, b, s: x + b + s),
    fused("GatedAdd(x, s, g)", {"x": X, "s": X, "g": (2, 3, 1)}, lambda x, s, g: x + s * g),
    fused(
        'CausalConvWithState<activation="swish", dilation=2>(x, w, b, past)',
        {"x": X, "w": (3, 1, 2), "b": (3,), "past": (2, 3, 2)},
        lambda x, w, b, past: F.silu(F.conv1d(torch.cat([past, x], 2), w, b, dilation=2, groups=3)),
        fixed=("w",),
    ),
    fused("FusedMatMul<alpha=0.5, transB=1>(a, b)", {"a": X, "b": (5, 4)}),
    fused("FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(a, b)", {"a": (3, 2, 1, 4), "b": (3, 2, 1, 2)}),
    fused("TransposeMatMul<transA=1>(a, b)", {"a": X, "b": (2, 3, 2)}),
    fused(
        'FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(a, b, c)',
        {"a": (2, 3), "b": (4, 3), "c": (4,)},
    ),
    fused(
        'FusedConv<activation="Clip", activation_params=[0.0, 1.0], pads=[1, 0]>(x, w, b, z)',
        {"x": (1, 2, 3), "w": (2, 2, 2), "b": (2,), "z": (1, 2, 3)},
        fixed=("w",),
    ),
    fused('FusedConv<activation="Tanh">(x, w)', {"x": (1, 2, 3, 2), "w": (2, 2, 2, 1)}, fixed=("w",)),
    fused(
        "y, m, v, y1 = SkipLayerNormalization<epsilon=0.1>(x, s, g, b, c)",
        {"x": X, "s": X, "g": (4,), "b": (4,), "c": (4,)},
    ),
    fused("y, m, v, y1 = SkipSimplifiedLayerNormalization<epsilon=0.1>(x, s, g)", {"x": X, "s": (3, 4), "g": (4,)}),
    fused(
        "y, n = EmbedLayerNormalization<epsilon=0.1>(i, j, w, p, s, g, b, m)",
        {"i": IDS, "j": MASK, "w": (4, 4), "p": (5, 4), "s": (2, 4), "g": (4,), "b": (4,), "m": MASK},
    ),
    fused("Attention<num_heads=2, unidirectional=1>(x, w, b)", PROJECTION),
    *(
        fused("Attention<num_heads=2>(x, w, b, m)", {**PROJECTION, "m": mask})
        for mask in (MASK, np.int32([2, 3]), np.int32([2, 3, 0, 1]), np.tril(np.ones((2, 3, 3), np.int32)))
    ),
    fused(
        "Attention<num_heads=2, qkv_hidden_sizes=[2, 2, 8], scale=0.5>(x, w, b, , , a)",
        {**PROJECTION, "a": (1, 2, 3, 3)},
    ),
    fused(
        "MultiHeadAttention<num_heads=2>(q, k, v, b, m)",
        {"q": (2, 2, 4), "k": X, "v": (2, 3, 2), "b": (10,), "m": MASK},
    ),
    fused(
        "y, y1, y2 = MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, , m, , pk, pv)",
        {**dict.fromkeys("qkv", (2, 2, 4)), "m": MASK, "pk": (2, 2, 1, 2), "pv": (2, 2, 1, 2)},
    ),
    fused("MultiHeadAttention<num_heads=2>(q, k, v)", {"q": X, "k": (2, 2, 1, 2), "v": (2, 2, 1, 2)}),
    fused("y, y1 = Attention<num_heads=2, unidirectional=1>(x, w, b, , p)", {**PROJECTION, "p": (2, 2, 2, 1, 2)}),
    fused("RotaryEmbedding(x, p, c, s)", {"x": (2, 3, 8), "p": ints(1), "c": (5, 2), "s": (5, 2)}, fixed=("x", "c")),
    fused(
        "RotaryEmbedding<interleaved=1>(x, p, c, s)", {"x": (2, 2, 3, 4), "p": np.int64(IDS), "c": (5, 2), "s": (5, 2)}
    ),
]

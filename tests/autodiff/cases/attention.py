import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.autodiff.case import Case, ints

QKV = {"q": (2, 4, 3, 2), "k": (2, 2, 5, 2), "v": (2, 2, 5, 3)}
SEEN = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]], bool)
POSITIONS = np.array([[0, 2, 2], [3, 1, 0]])


def heads(x, count):
    return x.unflatten(2, (count, -1)).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).flatten(2)


def cached(q, k, v, past_k, past_v):
    k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
    scores = 2 * (q @ k.mT * 0.3 / 2).tanh()
    weights = scores.masked_fill(~torch.ones(3, 5).tril(2).bool(), -torch.inf).softmax(-1)
    return weights @ v, k, v, weights


def windowed(q, k, v):
    keys, counts = torch.arange(5), torch.tensor([5, 4]).view(2, 1, 1, 1)
    distance = keys - (torch.arange(3)[:, None] + counts - 3)
    return attend(q, k, v, (keys < counts) & (distance >= -1) & (distance <= 1), enable_gqa=True)


def rotated(x, cos, sin, interleaved):
    """Complex multiplication of the first pairs."""
    width = 2 * cos.shape[-1]
    pairs = x[..., :width].unflatten(-1, (-1, 2)) if interleaved else x[..., :width].unflatten(-1, (2, -1)).mT
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.complex(cos, sin)[:, None])
    return torch.cat([(turned if interleaved else turned.mT).flatten(-2), x[..., width:]], -1)


CASES = [
    Case("y = Attention<is_causal=1>(q, k, v)", QKV, lambda *qkv: attend(*qkv, is_causal=True, enable_gqa=True), 23),
    Case(
        "y = Attention(q, k, v, m)",
        {**QKV, "m": SEEN},
        lambda *qkv: attend(*qkv, torch.tensor(SEEN), enable_gqa=True),
        23,
    ),
    Case(
        "y = Attention<q_num_heads=2, kv_num_heads=1, scale=0.7>(q, k, v, m)",
        {"q": (2, 3, 8), "k": (2, 5, 4), "v": (2, 5, 3), "m": (2, 1, 3, 5)},
        lambda q, k, v, m: joined(attend(heads(q, 2), heads(k, 1), heads(v, 1), m, scale=0.7, enable_gqa=True)),
        23,
    ),
    Case(
        "y, y1, y2, y3 = Attention<is_causal=1, scale=0.3, softcap=2.0, qk_matmul_output_mode=3>(q, k, v, , a, b)",
        {"q": (1, 2, 3, 2), "k": (1, 2, 3, 2), "v": (1, 2, 3, 4), "a": (1, 2, 2, 2), "b": (1, 2, 2, 4)},
        cached,
        24,
    ),
    Case(
        "y = Attention<left_window_size=1, right_window_size=1>(q, k, v, , , , n)",
        {**QKV, "n": ints(5, 4)},
        windowed,
        25,
    ),
    Case(
        "y = RotaryEmbedding(x, c, s, p)",
        {"x": (2, 2, 3, 4), "c": (4, 2), "s": (4, 2), "p": POSITIONS},
        lambda x, c, s: rotated(x, c[torch.tensor(POSITIONS)], s[torch.tensor(POSITIONS)], False),
        23,
    ),
    Case(
        "y = RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=4>(x, c, s)",
        {"x": (2, 3, 12), "c": (2, 3, 2), "s": (2, 3, 2)},
        lambda x, c, s: joined(rotated(heads(x, 2), c, s, True)),
        23,
    ),
]

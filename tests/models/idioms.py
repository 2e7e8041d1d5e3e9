"""Ordinary layers and idioms of PyTorch programs, and a seeded generator of small modules made of them."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

WIDTH, LENGTH, CHANNELS, WORDS = 6, 5, 4, 7


class Formula(nn.Module):
    """`formula(self, x)`, with the given layers and parameters. Tensors whose names end in _ are buffers."""

    def __init__(self, formula, **members):
        super().__init__()
        self.formula = formula
        for name, member in members.items():
            if name.endswith("_"):
                self.register_buffer(name[:-1], member)
            else:
                setattr(self, name, nn.Parameter(member) if type(member) is torch.Tensor else member)

    def forward(self, x):
        return self.formula(self, x)


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def conv(kernel=3, **options):
    return nn.Conv2d(CHANNELS, CHANNELS, kernel, padding="same", **options)


def matrix():
    return torch.randn(WIDTH, WIDTH) / 2


def zero_bias(layer):
    nn.init.zeros_(layer.bias)
    return layer


def pruned(layer):
    with torch.no_grad():
        return prune.l1_unstructured(layer, "weight", 0.5)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def copies(layer):
    return nn.Sequential(layer, nn.Tanh(), copy.deepcopy(layer))


def without_gradient(m, x):
    with torch.no_grad():
        target = x.tanh()
    return x * target


def running_mean(m, x):
    if m.training:
        m.centre.mul_(0.5).add_(x.detach().flatten(0, -2).mean(0), alpha=0.5)
    return x - m.centre.clone()


def attention(m, x):
    q, k, v = m.packed(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def channels_first(layer):
    return Formula(lambda m, x: m.layer(x.transpose(1, 2)).transpose(1, 2), layer=layer)


def recurrent(kind, **options):
    hidden = WIDTH // (1 + options.get("bidirectional", False))
    return Formula(lambda m, x: m.layer(x)[0], layer=kind(WIDTH, hidden, batch_first=True, **options))


def quantized(m, x):
    rounded = m.codes[torch.argmin((x[..., None, :] - m.codes).square().sum(-1), -1)]
    return x + (rounded - x).detach() + 0.1 * (rounded - x.detach())


ACTIVATIONS = {
    kind.__name__: kind
    for kind in (
        *(nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.LeakyReLU, nn.Mish, nn.Softplus),
        *(nn.Hardswish, nn.ReLU6, nn.PReLU, nn.LogSigmoid, nn.Softsign, nn.SELU),
    )
}
# These take any shape.
GRADIENT_IDIOMS = {
    "detach": lambda: Formula(lambda m, x: x * x.detach().tanh()),
    "detach-self": lambda: Formula(lambda m, x: x * x.detach()),
    "detach-scale": lambda: Formula(lambda m, x: x / (x.detach().abs().amax(-1, keepdim=True) + 1)),
    "detach-clone": lambda: Formula(lambda m, x: x + 0.5 * x.detach().clone().sin()),
    "straight-through": lambda: Formula(lambda m, x: x + (x.clamp(-0.3, 0.3) - x).detach()),
    "reversal": lambda: Formula(lambda m, x: 2 * x.detach() - x),
    "no-grad": lambda: Formula(without_gradient),
    "scalar": lambda: Formula(lambda m, x: x * m.gate + 0.5, gate=torch.tensor(0.5)),
    "unit-scalar": lambda: Formula(lambda m, x: x * m.gate, gate=torch.tensor(1.0)),
    "rezero": lambda: Formula(lambda m, x: x + m.gate * x.tanh(), gate=torch.zeros(1)),
    "temperature": lambda: Formula(lambda m, x: x * m.log_scale.exp(), log_scale=torch.tensor(0.3)),
}
# These work on the last axis.
FEATURES = {
    "linear": linear,
    "linear-plain": lambda: linear(bias=False),
    "linear-zero-bias": lambda: zero_bias(linear()),
    "layer-norm": lambda: nn.LayerNorm(WIDTH),
    "layer-norm-plain": lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
    "rms": lambda: Formula(lambda m, x: m.weight * x * (x.pow(2).mean(-1, True) + 1e-2).rsqrt(), weight=torch.ones(6)),
    "residual": lambda: Formula(lambda m, x: x + m.layer(m.norm(x)), layer=zero_bias(linear()), norm=nn.LayerNorm(6)),
    "glu": lambda: nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GLU()),
    "twice": lambda: Formula(lambda m, x: m.layer(m.layer(x).tanh()), layer=linear()),
    "tied": tied,
    "transposed": lambda: Formula(lambda m, x: F.linear(m.layer(x).tanh(), m.layer.weight.t()), layer=linear()),
    "copies": lambda: copies(linear()),
    "copies-plain": lambda: copies(linear(bias=False)),
    "pruned": lambda: pruned(linear()),
    "weight-norm": lambda: parametrizations.weight_norm(linear()),
    "spectral-norm": lambda: parametrizations.spectral_norm(linear()),
    "matrix": lambda: Formula(lambda m, x: x @ m.w, w=matrix()),
    "einsum": lambda: Formula(lambda m, x: torch.einsum("...i,ij->...j", x, m.w), w=matrix()),
    "scaled": lambda: Formula(lambda m, x: x @ (m.w * 0.1), w=10 * matrix()),
    "equalized": lambda: Formula(lambda m, x: F.linear(x, m.w * 0.3, m.b), w=3 * matrix(), b=torch.zeros(WIDTH)),
    "masked": lambda: Formula(lambda m, x: x @ (m.w * m.mask), w=matrix(), mask_=torch.ones(6, 6).triu()),
    "triangular": lambda: Formula(lambda m, x: x @ m.w.tril(), w=matrix()),
    "low-rank": lambda: Formula(lambda m, x: x @ (m.a @ m.b), a=torch.randn(6, 2) / 2, b=torch.randn(2, 6) / 2),
    "cosine": lambda: Formula(lambda m, x: F.linear(F.normalize(x + 0.1, dim=-1), F.normalize(m.w)), w=matrix()),
    "log-std": lambda: Formula(lambda m, x: x * m.log_std.exp(), log_std=torch.zeros(WIDTH)),
    "one-plus": lambda: Formula(lambda m, x: x * (1 + m.weight), weight=torch.zeros(WIDTH)),
    "mixture": lambda: Formula(lambda m, x: x * m.a.softmax(0)[0] + x.tanh() * m.a.softmax(0)[1], a=torch.zeros(2)),
    "gated": lambda: Formula(lambda m, x: x * m.gate.sigmoid(), gate=torch.randn(WIDTH)),
    "snake": lambda: Formula(lambda m, x: x + (m.a + 1e-9).reciprocal() * (m.a * x).sin() ** 2, a=torch.ones(WIDTH)),
    "chunks": lambda: Formula(lambda m, x: (x + m.p.chunk(2)[0]).tanh() + m.p.chunk(2)[1], p=torch.zeros(2 * WIDTH)),
    "rows-of-one": lambda: Formula(lambda m, x: x * m.p[0] + m.p[1], p=torch.randn(2, WIDTH)),
    "buffer": lambda: Formula(lambda m, x: x @ m.projection, projection_=matrix()),
    "standardized": lambda: Formula(lambda m, x: (x - m.mean) / m.std, mean_=torch.randn(6), std_=torch.rand(6) + 1),
    "running-mean": lambda: Formula(running_mean, centre_=torch.zeros(WIDTH)),
    "detached-weight": lambda: Formula(lambda m, x: (x @ m.w).tanh() @ m.w.detach(), w=matrix()),
    "codebook": lambda: Formula(quantized, codes=torch.randn(4, WIDTH)),
    "softmax": lambda: nn.Softmax(-1),
    "frozen": lambda: linear().requires_grad_(False),
}
ROWS = {"batch-norm": lambda: nn.BatchNorm1d(WIDTH), "normed": lambda: nn.Sequential(linear(), nn.BatchNorm1d(WIDTH))}
SEQUENCES = {
    "lstm": lambda: recurrent(nn.LSTM),
    "lstm-deep": lambda: recurrent(nn.LSTM, num_layers=2, bidirectional=True),
    "gru": lambda: recurrent(nn.GRU),
    "learned-start": lambda: Formula(
        lambda m, x: m.gru(x, m.start.expand(1, x.shape[0], WIDTH).contiguous())[0],
        gru=nn.GRU(WIDTH, WIDTH, batch_first=True),
        start=torch.zeros(1, 1, WIDTH),
    ),
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True),
    "cross-attention": lambda: Formula(
        lambda m, x: m.layer(x, x.flip(1)), layer=nn.TransformerDecoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True)
    ),
    "three-inputs": lambda: Formula(
        lambda m, x: m.layer(x, x.tanh(), x.sin())[0], layer=nn.MultiheadAttention(WIDTH, 2, batch_first=True)
    ),
    "causal": lambda: Formula(attention, packed=nn.Linear(WIDTH, 3 * WIDTH)),
    "positions": lambda: Formula(lambda m, x: x + m.table[:, :LENGTH], table=torch.randn(1, 8, WIDTH)),
    "looked-up": lambda: Formula(lambda m, x: x + m.table(torch.arange(LENGTH)), table=nn.Embedding(8, WIDTH)),
    "token": lambda: Formula(
        lambda m, x: torch.cat([m.token.expand(x.shape[0], -1, -1), x[:, 1:]], 1), token=torch.zeros(1, 1, WIDTH)
    ),
    "conv1d": lambda: channels_first(nn.Conv1d(WIDTH, WIDTH, 3, padding=2, dilation=2)),
    "instance-norm": lambda: channels_first(nn.InstanceNorm1d(WIDTH, 0.01, affine=True)),
    "instance-statistics": lambda: channels_first(nn.InstanceNorm1d(WIDTH, 0.01, track_running_stats=True)),
    "cumulative": lambda: Formula(lambda m, x: x.cumsum(1) / LENGTH),
}
IMAGES = {
    "conv": conv,
    "conv-zero-bias": lambda: zero_bias(conv()),
    "depthwise": lambda: conv(groups=CHANNELS, bias=False),
    "conv-copies": lambda: copies(conv(1)),
    "conv-normed": lambda: nn.Sequential(conv(bias=False), nn.BatchNorm2d(CHANNELS)),
    "conv-pruned": lambda: pruned(conv()),
    "standardized-weights": lambda: Formula(
        lambda m, x: F.conv2d(x, m.w - m.w.mean((1, 2, 3), True), m.b, padding=1), w=conv().weight, b=conv().bias
    ),
    "reflected": lambda: nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, padding_mode="reflect"),
    "group-norm": lambda: nn.GroupNorm(2, CHANNELS, 0.01),
    "batch-norm-2d": lambda: nn.BatchNorm2d(CHANNELS),
    "channel-slopes": lambda: nn.PReLU(CHANNELS),
    "layer-scale": lambda: Formula(lambda m, x: x * m.gamma.view(1, -1, 1, 1), gamma=torch.full((CHANNELS,), 0.5)),
    "down-and-up": lambda: nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(CHANNELS, CHANNELS, 2, 2)),
    "bilinear": lambda: nn.Sequential(nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")),
    "excite": lambda: Formula(lambda m, x: x * m.layer(x.mean((2, 3), True)).sigmoid(), layer=conv(1)),
    "blur": lambda: Formula(
        lambda m, x: F.conv2d(x, m.blur, padding=1, groups=CHANNELS), blur_=torch.full((CHANNELS, 1, 3, 3), 1 / 9)
    ),
}
STEMS = {
    "rows": (lambda: torch.randn(8, WIDTH), linear, FEATURES | ROWS),
    "sequences": (lambda: torch.randn(4, LENGTH, WIDTH), linear, FEATURES | SEQUENCES),
    "words": (lambda: torch.randint(WORDS, (4, LENGTH)), lambda: nn.Embedding(WORDS, WIDTH), FEATURES | SEQUENCES),
    "padded": (lambda: torch.randint(3, (4, LENGTH)), lambda: nn.Embedding(WORDS, WIDTH, 0), FEATURES | SEQUENCES),
    "images": (lambda: torch.randn(4, CHANNELS, 4, WIDTH), conv, IMAGES),
}


def assembled(stem, *names):
    """The named blocks between a stem and a linear head, and an input for them."""
    sample, first, blocks = STEMS[stem]
    blocks = blocks | ACTIVATIONS | GRADIENT_IDIOMS
    return nn.Sequential(first(), *(blocks[name]() for name in names), nn.Linear(WIDTH, 3)), sample()


def drawn(seed):
    """The arguments of `assembled`: two layers or idioms, with an activation between them."""
    choose = random.Random(seed).choice
    stem = choose(list(STEMS))
    names = [*STEMS[stem][2], *STEMS[stem][2], *GRADIENT_IDIOMS]
    return stem, choose(names), choose(list(ACTIVATIONS)), choose(names)

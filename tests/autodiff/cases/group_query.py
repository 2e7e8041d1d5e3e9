"""Each form is held to PyTorch in float64, and PyTorch's formula to the runtime's kernel in test_rules.py."""

import numpy as np
import torch

from tests.autodiff.case import Case

BATCH, LENGTH, HEADS, GROUPS, SIZE = 2, 4, 4, 2, 32
RANDOM = np.random.default_rng(3)
ANGLES = RANDOM.uniform(0, 6, (7, SIZE // 2)).astype(np.float32)
POSITIONS = np.int64([[2, 3, 4, 5]] * BATCH)
SLOTS = ["q", "k", "v", "", "", "last", "total", "cos", "sin", "positions", "bias", "sink", "", "", "q_norm", "k_norm"]


def turned(x, cos, sin, interleaved):
    half = cos.shape[-1]
    front, rest = x[..., : 2 * half], x[..., 2 * half :]
    a, b = (front[..., ::2], front[..., 1::2]) if interleaved else front.chunk(2, -1)
    pair = a * cos - b * sin, a * sin + b * cos
    return torch.cat([torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1), rest], -1)


def attend(t, positions, last, *, scale=SIZE**-0.5, softcap=0, local_window_size=LENGTH, causal=1, **options):
    parts = [t["q"], t["k"], t["v"]] if "k" in t else t["q"].split([HEADS * SIZE, GROUPS * SIZE, GROUPS * SIZE], -1)
    q, k, v = (x.unflatten(-1, (-1, SIZE)).transpose(1, 2) for x in parts)
    if "q_norm" in t:
        q, k = (torch.nn.functional.rms_norm(x, [SIZE], t[name], 1e-6) for x, name in [(q, "q_norm"), (k, "k_norm")])
    if "cos" in t:
        cos, sin = t["cos"][positions][:, None], t["sin"][positions][:, None]
        q, k = (turned(x, cos, sin, options.get("rotary_interleaved")) for x in (q, k))
    scores = q @ k.repeat_interleave(HEADS // GROUPS, 1).mT * scale
    scores = ((scores / softcap).tanh() * softcap if softcap else scores) + t.get("bias", 0)
    back = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    seen = (back >= 0) & (back < local_window_size) if causal else torch.arange(LENGTH) <= last.reshape(-1, 1, 1, 1)
    scores = scores.masked_fill(~seen, -torch.inf)
    if "sink" in t or options.get("smooth_softmax"):
        sink = t.get("sink", torch.zeros(HEADS).double())
        scores = torch.cat([scores, sink[:, None, None].expand(BATCH, -1, LENGTH, 1)], -1)
    y = scores.softmax(-1)[..., :LENGTH] @ v.repeat_interleave(HEADS // GROUPS, 1)
    return y.transpose(1, 2).flatten(2), k, v


def case(packed=False, half=0, extras=(), last=(LENGTH - 1, LENGTH - 1), **attributes):
    widths = {"q": HEADS + 2 * GROUPS} if packed else {"q": HEADS, "k": GROUPS, "v": GROUPS}
    inputs = {name: (BATCH, LENGTH, heads * SIZE) for name, heads in widths.items()}
    optional = {"bias": (BATCH, 1, LENGTH, LENGTH), "sink": (HEADS,), "q_norm": (SIZE,), "k_norm": (SIZE,)}
    inputs |= {name: optional[name] for name in extras if name in optional}
    floats, positions = list(inputs), POSITIONS if "positions" in extras else POSITIONS - 2
    inputs |= {"last": np.int32(last), "total": np.int32(LENGTH)}
    inputs |= {"positions": positions} if "positions" in extras else {}
    if half:
        inputs |= {"cos": np.cos(ANGLES[:, :half]), "sin": np.sin(ANGLES[:, :half])}
        attributes["do_rotary"] = 1
    settings = ", ".join(f"{k}={v}" for k, v in {"num_heads": HEADS, "kv_num_heads": GROUPS, **attributes}.items())
    names = ", ".join(name if name in inputs else "" for name in SLOTS).rstrip(", ")

    def reference(*tensors):
        given = dict(zip([*floats, "cos", "sin"], tensors, strict=False))
        return attend(given, torch.tensor(positions), torch.tensor(last), **attributes)

    return Case(
        f"y, y1, y2 = com.microsoft.GroupQueryAttention<{settings}>({names})", inputs, reference, fixed=("cos", "sin")
    )


CASES = [
    case(),
    case(packed=True, half=SIZE // 2, scale=0.125),
    case(half=SIZE // 4, extras=["positions"], rotary_interleaved=1),
    case(packed=True, local_window_size=2, softcap=1.5),
    case(extras=["bias", "sink"]),
    case(smooth_softmax=1),
    case(half=SIZE // 2, extras=["q_norm", "k_norm"]),
    case(causal=0, last=(3, 1)),
]

import numpy as np
import torch
from torch.nn.utils import rnn

from tests.autodiff.case import Case

TIME, BATCH, INPUT, HIDDEN = 4, 3, 2, 3
# Where PyTorch's gates are among ONNX's.
GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}


def inputs_of(kind, directions, lengths):
    rows, random = len(GATES[kind]) * HIDDEN, np.random.default_rng(2)
    shapes = {"x": (TIME, BATCH, INPUT), "w": (directions, rows, INPUT), "r": (directions, rows, HIDDEN)}
    shapes |= {"b": (directions, 2 * rows), "h": (directions, BATCH, HIDDEN)}
    shapes |= {"c": shapes["h"]} if kind == "LSTM" else {}
    inputs = {name: 0.6 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return inputs | ({"n": np.int32(lengths)} if lengths else {})


def text_of(kind, attributes, lengths, last=""):
    outputs, states = ("y, y1, y2", "h, c") if kind == "LSTM" else ("y, y1", "h")
    return (
        f"{outputs} = {kind}<hidden_size={HIDDEN}, {attributes}>(x, w, r, b, {'n' if lengths else ''}, {states}{last})"
    )


def by_pytorch(kind, lengths, x, w, r, b, *states):
    layer = getattr(torch.nn, kind)(INPUT, HIDDEN, bidirectional=len(w) == 2).double()
    tensors = (t for i in range(len(w)) for t in (w[i], r[i], *b[i].chunk(2)))
    reordered = (t.unflatten(0, (-1, HIDDEN))[GATES[kind]].flatten(0, 1) for t in tensors)
    weights = dict(zip(layer.state_dict(), reordered, strict=True))
    packed = rnn.pack_padded_sequence(x, lengths or [TIME] * BATCH, enforce_sorted=False)
    y, final = torch.func.functional_call(layer, weights, (packed, states if kind == "LSTM" else states[0]))
    y = rnn.pad_packed_sequence(y, total_length=TIME)[0].unflatten(2, (-1, HIDDEN)).transpose(1, 2)
    return y, *(final if kind == "LSTM" else [final])


def like_pytorch(kind, direction, lengths=None):
    attributes = f'direction="{direction}"' + (", linear_before_reset=1" if kind == "GRU" else "")
    inputs = inputs_of(kind, 1 + (direction == "bidirectional"), lengths)
    return Case(text_of(kind, attributes, lengths), inputs, lambda *xs: by_pytorch(kind, lengths, *xs))


def unlike_pytorch(kind, attributes, lengths=None, directions=1, peepholes=False):
    inputs = inputs_of(kind, directions, lengths) | ({"p": (directions, 3 * HIDDEN)} if peepholes else {})
    return Case(text_of(kind, attributes, lengths, ", p" * peepholes), inputs, step=2**-8)


def batch_first(x, w, r, b, h):
    y, final = by_pytorch("RNN", None, x.transpose(0, 1), w, r, b, h.transpose(0, 1))
    return y.permute(2, 0, 1, 3), final.transpose(0, 1)


def last_state(x, w, r):
    zeros = x.new_zeros(1, BATCH, HIDDEN)
    return by_pytorch("LSTM", None, x, w, r, x.new_zeros(1, 8 * HIDDEN), zeros, zeros)[1]


CASES = [
    *(like_pytorch(kind, "forward") for kind in GATES),
    *(like_pytorch(kind, "bidirectional", [2, 4, 1]) for kind in GATES),
    *(unlike_pytorch(kind, 'direction="reverse"', [3, 0, 4]) for kind in GATES),
    unlike_pytorch("LSTM", "input_forget=0", peepholes=True),
    unlike_pytorch("LSTM", "input_forget=1"),
    unlike_pytorch(
        "LSTM",
        'activations=["Sigmoid", "ScaledTanh", "Affine"], activation_alpha=[1.5, 0.5], activation_beta=[0.7, 0.1]',
    ),
    unlike_pytorch(
        "GRU",
        'direction="bidirectional", activations=["Sigmoid", "Softsign", "Tanh", "Elu"], activation_alpha=[1.0]',
        directions=2,
    ),
    unlike_pytorch(
        "RNN",
        'direction="bidirectional", activations=["Affine", "ScaledTanh"], '
        "activation_alpha=[0.5, 1.5], activation_beta=[0.1, 0.7]",
        directions=2,
    ),
    *(unlike_pytorch(kind, "clip=0.5") for kind in GATES),
    Case(
        text_of("RNN", "layout=1", None),
        inputs_of("RNN", 1, None) | {"x": (BATCH, TIME, INPUT), "h": (BATCH, 1, HIDDEN)},
        batch_first,
    ),
    Case(
        f"unused, y = LSTM<hidden_size={HIDDEN}>(x, w, r)",
        {k: inputs_of("LSTM", 1, None)[k] for k in "xwr"},
        last_state,
        opset=9,
    ),
]

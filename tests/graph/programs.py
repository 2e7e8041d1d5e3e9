"""Random programs of broadcasts and shape arithmetic, built in ONNX and computed in PyTorch side by side.

The inputs' sizes are symbols to the builder, and often turn out to be 1.
"""

import random

import numpy as np
import torch

from ortclip.graph.builder import Builder
from ortclip.graph.dims import symbol
from ortclip.graph.tensor import FLOAT


class Program:
    def __init__(self, seed, steps=14):
        self.op, self.random = Builder(), random.Random(seed)
        sizes = {name: self.random.choice([1, 1, 2, 3]) for name in "abc"}
        # Pairs of a tensor in the graph and its value.
        self.inputs = []
        for index in range(4):
            dims = self.random.choices(["a", "b", "c", "a", 1, 2, 3], k=self.random.randint(1, 3))
            value = np.random.default_rng([seed, index]).standard_normal([sizes.get(d, d) for d in dims], np.float32)
            tensor = self.op.input(f"x{index}", FLOAT, [symbol(d) if d in sizes else d for d in dims])
            self.inputs.append((tensor, torch.tensor(value, dtype=torch.float64, requires_grad=True)))
        self.values = list(self.inputs)
        while len(self.values) < len(self.inputs) + steps:
            step = self.random.choice(STEPS)
            (x, a), (y, b) = self.random.choices(self.values[-6:], k=2)
            try:
                value = step.in_pytorch(a, b, axis := self.random.randrange(-a.ndim, a.ndim))
            except (RuntimeError, IndexError):
                continue  # the shapes do not fit
            if 0 < value.numel() <= 200 and 0 < value.ndim <= 4:
                self.values.append((step.in_onnx(self.op, x, y, axis), value))

    @property
    def feeds(self):
        return {tensor.name: value.detach().float().numpy() for tensor, value in self.inputs}


class Step:
    def __init__(self, in_onnx, in_pytorch):
        self.in_onnx, self.in_pytorch = in_onnx, in_pytorch


def size(op, x, axis):
    return op.Gather(op.Shape(x), [axis])


def padded(a, axis):
    return torch.cat([torch.zeros_like(a.narrow(axis, 0, 1)), a], axis)


STEPS = [
    *[Step(lambda op, x, y, _: x + y, lambda a, b, _: a + b)] * 2,
    *[Step(lambda op, x, y, _: op.Tanh(x * y), lambda a, b, _: (a * b).tanh())] * 2,
    Step(lambda op, x, y, _: op.MatMul(x, y), lambda a, b, _: a @ b),
    Step(lambda op, x, y, _: op.Transpose(x), lambda a, b, _: a.permute(*reversed(range(a.ndim)))),
    Step(lambda op, x, y, _: op.Expand(x, op.Shape(y)), lambda a, b, _: torch.broadcast_tensors(a, b)[0]),
    Step(lambda op, x, y, _: op.Reshape(x, op.Shape(y)), lambda a, b, _: a.reshape(b.shape)),
    Step(lambda op, x, y, k: op.Concat(x, y, axis=k), lambda a, b, k: torch.cat([a, b], k)),
    Step(lambda op, x, y, k: op.Unsqueeze(x, [k]), lambda a, b, k: a.unsqueeze(k)),
    Step(lambda op, x, y, k: op.Softmax(x, axis=k), lambda a, b, k: a.softmax(k)),
    Step(lambda op, x, y, k: op.ReduceMean(x, [k]), lambda a, b, k: a.mean(k, True)),
    Step(lambda op, x, y, k: op.ReduceSum(x, [k], keepdims=0), lambda a, b, k: a.sum(k)),
    Step(lambda op, x, y, k: op.Flatten(x, axis=k), lambda a, b, k: a.reshape(-1, a.shape[k:].numel())),
    Step(lambda op, x, y, k: op.Gather(x, [0, -1], axis=k), lambda a, b, k: a.movedim(k, 0)[[0, -1]].movedim(0, k)),
    Step(lambda op, x, y, k: op.Slice(x, [1], [2**63 - 1], [k]), lambda a, b, k: a.movedim(k, 0)[1:].movedim(0, k)),
    Step(lambda op, x, y, k: op.Slice(x, [-1], [-(2**63)], [k], [-1]), lambda a, b, k: a.flip(k)),
    Step(
        lambda op, x, y, k: op.Slice(x, [0], size(op, y, 0), [k]),
        lambda a, b, k: a.movedim(k, 0)[: len(b)].movedim(0, k),
    ),
    Step(
        lambda op, x, y, k: op.Slice(x, -size(op, y, 0), size(op, x, k), [k]),
        lambda a, b, k: a.movedim(k, 0)[-len(b) :].movedim(0, k),
    ),
    Step(
        lambda op, x, y, k: op.Reshape(x, op.Concat([-1], size(op, y, 0), axis=0)),
        lambda a, b, k: a.reshape(-1, len(b)),
    ),
    Step(
        lambda op, x, y, k: op.Pad(x, [int(i == k % x.rank) for i in range(2 * x.rank)]), lambda a, b, k: padded(a, k)
    ),
    Step(
        lambda op, x, y, k: x * op.cast(op.Range(0, op.Squeeze((size(op, y, 0) + size(op, x, k)) / 2), 1), FLOAT),
        lambda a, b, k: a * torch.arange((len(b) + a.shape[k]) // 2),
    ),
    Step(
        lambda op, x, y, k: op.Tile(x, op.Concat(size(op, y, -1), [1] * (x.rank - 1), axis=0)),
        lambda a, b, k: torch.cat([a] * b.shape[-1]),
    ),
]

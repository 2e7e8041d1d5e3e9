"""Seeded models that mix what the planner moves, merges and recomputes. Their input is x[batch, length, 6]."""

import random

import numpy as np
import onnx_ir as ir

from ortclip.graph import shapes
from ortclip.graph.builder import Builder
from ortclip.graph.dims import symbol
from ortclip.graph.tensor import FLOAT, INT64

WIDTH, WORDS = 6, 11
UNARY = ("Tanh", "Sigmoid", "Relu", "Neg", "Abs", "Erf", "Softplus", "LeakyRelu", "Elu", "HardSigmoid", "Gelu", "Sin")


class Maker:
    """Each move takes a tensor [batch, length, width] to another, of any width."""

    def __init__(self, seed, batch, length):
        self.chance, self.numbers, self.op = random.Random(seed), np.random.default_rng(seed), Builder()
        self.pool = [self.op.input("x", FLOAT, [batch, length, WIDTH])]
        self.ids = self.op.input("ids", INT64, [batch, length])

    def weight(self, *shape):
        data = np.asarray(self.numbers.standard_normal(shape) * 0.5, np.float32)
        return self.op.initializer(self.op.unused_name("layer.weight"), ir.tensor(data))

    def other(self, x):
        return self.chance.choice([y for y in self.pool if y.dims == x.dims])

    def unary(self, x):
        return self.op.emit(self.chance.choice(UNARY), [x])[0]

    def binary(self, x):
        y = self.chance.choice([self.other(x), self.weight(x.dims[2]), self.weight(1, 1, x.dims[2]), self.weight(1)])
        forms = (
            lambda: x + y,
            lambda: x * y,
            lambda: y - x,
            lambda: x / (1 + y * y),
            lambda: self.op.Where(x > 0.1, x, y),
        )
        return self.chance.choice(forms)()

    def bounded(self, x):
        return self.chance.choice([self.op.Clip(x, -0.7, 0.9), self.op.Pow(1 + x * x, 0.7), self.op.Log(1 + x * x)])

    def linear(self, x):
        width = self.chance.choice([1, 4, 6, 9, 20])
        return self.op.MatMul(x, self.op.Transpose(self.weight(width, x.dims[2]))) + self.weight(width)

    def embedding(self, x):
        return x + self.op.Gather(self.weight(WORDS, x.dims[2]), self.ids)

    def picked(self, x):
        places = self.op.Mod(self.op.Unsqueeze(self.ids, [2]), x.dims[2])
        return x * self.op.GatherElements(x, places, axis=2)

    def shuffled(self, x):
        return self.op.Gather(x, self.numbers.integers(-x.dims[2], x.dims[2], 5), axis=2)

    def reduced(self, x):
        axes = self.chance.choice([[0], [1], [2], [0, 1], [1, 2], [0, 2], [0, 1, 2]])
        return x - 0.3 * self.op.emit(self.chance.choice(["ReduceMean", "ReduceSum"]), [self.op.Tanh(x), axes])[0]

    def softmax(self, x):
        return self.op.emit(self.chance.choice(["Softmax", "LogSoftmax"]), [x], {"axis": self.chance.choice([1, 2])})[0]

    def normalized(self, x):
        return self.op.LayerNormalization(x, self.weight(x.dims[2]), self.weight(x.dims[2]), epsilon=0.1)

    def joined(self, x):
        start = self.chance.randrange(x.dims[2])
        return self.op.Concat(-self.op.Slice(x, [start], [99], [2], [self.chance.choice([1, 1, 2])]), x, axis=2)

    def padded(self, x):
        return self.op.Pad(x, [0, 0, self.chance.randrange(3), 0, 0, self.chance.randrange(3)], 0.5)

    def regrouped(self, x):
        first = self.chance.choice([n for n in (1, 2, 3, 4) if x.dims[2] % n == 0])
        order = self.chance.sample(range(4), 4)
        y = self.op.Transpose(
            shapes.reshape(self.op, x, shapes.shape(self.op, x, 0, 2), first, x.dims[2] // first), perm=order
        )
        y = self.op.Transpose(self.unary(y), perm=[order.index(axis) for axis in (0, 1, 3, 2)])
        return shapes.reshape_like(self.op, y, x)

    def shifted(self, x):
        return self.op.assume(self.op.Pad(self.op.Slice(x, [1], [2**62], [1]), [0, 1, 0, 0, 0, 0]), x.dims)

    def attention(self, x):
        op, heads, size = self.op, self.chance.choice([1, 2]), self.chance.choice([1, 3, 16])

        def project():
            y = shapes.reshape(
                op, op.MatMul(x, self.weight(x.dims[2], heads * size)), shapes.shape(op, x, 0, 2), heads, size
            )
            return op.Transpose(y, perm=[0, 2, 1, 3])

        scores = op.MatMul(project() * 0.3, shapes.swap_axes(op, project()))
        scores = op.Tanh(scores) * 2 if self.chance.random() < 0.3 else scores
        if self.chance.random() < 0.5:
            places = shapes.positions(op, shapes.size(op, x, 1))
            scores = op.Where(places <= op.Unsqueeze(places, [1]), scores, -1e38)
        if self.chance.random() < 0.5:
            scores += op.Where(op.Unsqueeze(self.ids, [1, 2]) > 3, op.constant(0.0), -3e38)
        y = op.Transpose(op.MatMul(op.Softmax(scores), project()), perm=[0, 2, 1, 3])
        return shapes.reshape(op, y, shapes.shape(op, x, 0, 2), heads * size)

    def convolved(self, x):
        taps, groups = self.chance.choice([1, 3]), self.chance.choice([1, x.dims[2]])
        w = self.weight(2 * groups, x.dims[2] // groups, taps)
        y = self.op.Conv(shapes.swap_axes(self.op, x), w, pads=[taps // 2] * 2, group=groups)
        return self.op.assume(shapes.swap_axes(self.op, y), [*x.dims[:2], 2 * groups])

    def model(self, moves):
        x = self.pool[0] * self.weight(WIDTH)
        for _ in range(self.chance.randint(3, 8)):
            self.pool.append(x)
            x = getattr(self, self.chance.choice(moves))(x)
            x = self.op.Slice(x, [0], [20], [2]) if x.dims[2] > 20 else x
        self.op.output("y", self.op.MatMul(x, self.weight(x.dims[2], 2)))
        return ir.to_proto(ir.Model(self.op.graph, ir_version=10))


# These hold for tensors without elements too.
SAFE_WHEN_EMPTY = (
    *("unary", "binary", "binary", "bounded", "linear", "embedding", "picked", "shuffled", "reduced", "softmax"),
    *("normalized", "joined", "padded", "regrouped", "attention"),
)


def case(seed):
    """A model, and batches for it: two plain ones, and one each with inf, with NaN and, where it can, without rows."""
    chance = random.Random(-seed)
    sizes = [(chance.choice([1, 2, 5]), chance.choice([1, 3, 8, 37])) for _ in range(2)]
    is_fixed, may_be_empty = seed % 4 == 0, seed % 2 == 1
    sizes = [(sizes[0][0], max(sizes[0][1], 2))] * 2 if is_fixed else sizes
    maker = Maker(seed, *(sizes[0] if is_fixed else (symbol("batch"), symbol("length"))))
    model = maker.model(SAFE_WHEN_EMPTY + (() if may_be_empty else ("shifted", "convolved")))

    def batch(shape, poison=None):
        x, labels = (maker.numbers.standard_normal((*shape, width), np.float32) for width in (WIDTH, 2))
        if poison is not None:
            x[-1, -1] = poison
        return {"x": x, "ids": maker.numbers.integers(WORDS, size=shape), "labels": labels}

    odd = [batch(sizes[0], np.inf), batch(sizes[0], np.nan), *([batch((0, 3))] if may_be_empty else [])]
    return model, [batch(sizes[0]), *odd, batch(sizes[1])]

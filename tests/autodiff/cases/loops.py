import numpy as np
import torch

from tests.autodiff.case import Case, ints

ON = np.array(True)
# Reads a row of x and all of w from outside, and stacks a value in each step.
RECURRENT = """
    y, y1 = Loop(n, on, h) <body = cell (int64 i, bool go, s) => (still, next, out) {
        still = Identity(go) \n row = Gather<axis=1>(x, i) \n p = MatMul(s, w) \n q = Add(p, row) \n next = Tanh(q)
        out = Mul(next, s)
    }>
"""
# As TensorFlow writes it: the weights and the counter are carried too.
HANDED_ON = """
    t, y, same = Loop(n, on, zero, h, w) <body = cell (int64 i, bool go, k, s, v) => (still, k1, next, v) {
        still = Identity(go) \n k1 = Add(k, one) \n row = Gather(x, k) \n p = MatMul(s, v) \n next = Mul(p, row)
    }>
    y1 = Sin(same)
"""
UNTIL_LARGE = """
    y = Loop(, on, x) <body = grow (int64 i, bool go, s) => (still, next) {
        next = Mul(s, w) \n norm = ReduceL1<keepdims=0>(next) \n f = Cast<to=1>(norm) \n still = Less(f, most)
    }>
"""
GROWING = """
    y = Loop(n, on, x) <body = grow (int64 i, bool go, s) => (still, next) {
        still = Identity(go) \n p = MatMul(s, w) \n t = Tanh(p) \n next = Concat<axis=0>(s, t)
    }>
"""
# The loss reads b alone, and a reaches it only a step later.
RELAYED = """
    last, y = Loop(n, on, a, b) <body = swap (int64 i, bool go, p, q) => (still, p1, q1) {
        still = Identity(go) \n p1 = Mul(p, w) \n q1 = Sin(p)
    }>
"""
NESTED = """
    y = Loop(n, on, x) <body = outer (int64 i, bool go, s) => (still, next) {
        still = Identity(go)
        u = Loop(i, go, s) <body = inner (int64 j, bool g, r) => (g1, r1) { g1 = Identity(g) \n r1 = Mul(r, w) }>
        first = Less(i, one)
        next = If(first) <then_branch = a () => (t) { t = Tanh(u) }, else_branch = b () => (e) { e = Add(u, w) }>
    }>
"""
IN_A_BRANCH = """
    y = If(c) <else_branch = b () => (e) { e = Neg(x) }, then_branch = a () => (t) {
        t = Loop(n, on, x) <body = l (int64 i, bool g, r) => (g1, r1) {
            g1 = Identity(g) \n p = Mul(r, w) \n r1 = Sin(p)
        }>
    }>
"""
# As TorchScript writes a list of results.
APPENDING = """
    rows = SplitToSequence<keepdims=0>(x) \n first = SequenceAt(rows, zero) \n none = SequenceEmpty()
    last, all = Loop(n, on, first, none) <body = cell (int64 i, bool go, s, list) => (still, next, longer) {
        still = Identity(go) \n row = SequenceAt(rows, i) \n p = Mul(s, row) \n next = Tanh(p)
        longer = SequenceInsert(list, next)
    }>
    y = ConcatFromSequence<axis=0, new_axis=1>(all)
"""
SCAN = """
    y, y1 = Scan(h, x, z) <num_scan_inputs=2, {} body = cell (s, a, b) => (next, out) {{
        p = MatMul(s, w) \n q = Add(p, a) \n next = Tanh(q) \n out = Mul(next, b)
    }}>
"""
TURNED = "scan_input_axes=[1, -1], scan_input_directions=[1, 0], scan_output_axes=[-1], scan_output_directions=[1],"


def recurrent(h, x, w, n):
    outs = []
    for i in range(n):
        h, before = (h @ w + x[:, i]).tanh(), h
        outs.append(h * before)
    return h, torch.stack(outs)


def handed_on(h, x, w):
    for row in x:
        h = h @ w * row
    return h, w.sin()


def until_large(x, w):
    while (x := x * w).abs().sum() < 30:
        pass
    return x


def growing(x, w):
    for _ in range(3):
        x = torch.cat([x, (x @ w).tanh()])
    return x


def nested(x, w):
    return (x.tanh() * w + w) * w * w + w


def appending(x):
    states = [x[0]]
    for row in x:
        states.append((states[-1] * row).tanh())
    return torch.stack(states[1:])


def scan(h, x, z, w):
    outs = []
    for a, b in zip(x, z, strict=True):
        h = (h @ w + a).tanh()
        outs.append(h * b)
    return h, torch.stack(outs)


def turned(h, x, z, w):
    h, outs = scan(h, x.transpose(0, 1).flip(0), z.T, w)
    return h, outs.flip(0).permute(1, 2, 0)


THREE = {"n": np.int64(3), "on": ON}
COUNTERS = {"zero": np.int64(0), "one": np.int64(1)}
CELL = {"h": (2, 3), "x": (2, 4, 3), "w": (3, 3), "on": ON}
CASES = [
    *(
        Case(
            RECURRENT,
            {**CELL, "n": np.int64(n)},
            lambda h, x, w, n=n: recurrent(h, x, w, n),
            computed=("n",),
            fixed=fixed,
        )
        for n, fixed in [(3, ()), (4, ("h", "x", "w"))]
    ),
    Case(
        RECURRENT.replace("y, y1 =", "y, unused ="),
        {**CELL, "n": np.int64(0)},
        lambda h, x, w: h + 0 * x.sum(),
        computed=("n",),
    ),
    Case(HANDED_ON, {"h": (2, 3), "x": (3, 2, 3), "w": (3, 3), **THREE, **COUNTERS}, handed_on),
    Case(
        UNTIL_LARGE,
        {"x": (2, 3), "w": np.float32([1.5, -1.25, 0.5]), "on": ON, "most": np.float32(30)},
        until_large,
        constants=("most",),
    ),
    Case(GROWING, {"x": (1, 3), "w": (3, 3), **THREE}, growing),
    Case(RELAYED, {"a": (3,), "b": (3,), "w": (3,), **THREE}, lambda a, b, w: (a * w * w).sin()),
    Case(NESTED, {"x": (2, 3), "w": (3,), **THREE, **COUNTERS}, nested),
    Case(
        IN_A_BRANCH,
        {"x": (2, 3), "w": (3,), "n": ints(2)[0], "on": ON, "c": ON},
        lambda x, w: ((x * w).sin() * w).sin(),
        computed=("c",),
    ),
    Case(APPENDING, {"x": (3, 2), **THREE, **COUNTERS}, appending),
    Case(SCAN.format(""), {"h": (2, 3), "x": (4, 2, 3), "z": (4, 3), "w": (3, 3)}, scan, fixed=("h", "x", "w")),
    Case(SCAN.format(TURNED), {"h": (2, 3), "x": (2, 4, 3), "z": (3, 4), "w": (3, 3)}, turned),
]

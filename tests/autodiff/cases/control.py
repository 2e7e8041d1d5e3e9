import numpy as np
import torch

from tests.autodiff.case import Case

BRANCHES = """
    y, y1 = If(c) <
        then_branch = first () => (t, t1) { p = MatMul(x, w) \n t = Tanh(p) \n t1 = Identity(x) },
        else_branch = second () => (e, e1) { e = Exp(x) \n e1 = Mul(e, x) }
    >
"""
NESTED = """
    y = If(c) <
        then_branch = outer () => (t) {
            h = Sin(x)
            u = If(d) <
                then_branch = first () => (a) { p = MatMul(h, w) \n a = Sigmoid(p) },
                else_branch = second () => (b) { q = Mul(h, x) \n b = Softmax(q) }
            >
            t = Mul(u, u)
        },
        else_branch = other () => (e) { e = Neg(x) }
    >
"""
LISTS = """
    s = If(c) <
        then_branch = first () => (t) { h = Tanh(x) \n t = SplitToSequence(h) },
        else_branch = second () => (e) { e = SequenceConstruct(x, x) }
    >
    y = ConcatFromSequence<axis=0>(s)
"""
INPUTS = {"x": (2, 3), "w": (3, 4)}


def branches(x, w, c):
    return ((x @ w).tanh(), x) if c else (x.exp(), x.exp() * x)


def nested(x, w, c, d):
    return ((x.sin() @ w).sigmoid() if d else (x.sin() * x).softmax(-1)) ** 2 if c else -x


CASES = [
    *(
        Case(BRANCHES, {**INPUTS, "c": np.array(c)}, lambda x, w, c=c: branches(x, w, c), computed=computed)
        for c in (True, False)
        for computed in [(), ("c",)]
    ),
    *(
        Case(
            NESTED,
            {**INPUTS, "c": np.array(c), "d": np.array(d)},
            lambda x, w, c=c, d=d: nested(x, w, c, d),
            computed=("c", "d"),
        )
        for c, d in [(True, True), (True, False), (False, True)]
    ),
    *(
        Case(LISTS, {"x": (2, 3), "c": np.array(c)}, f, computed=("c",))
        for c, f in [(True, torch.tanh), (False, lambda x: x.tile(2, 1))]
    ),
]

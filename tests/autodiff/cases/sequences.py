import numpy as np
import torch

from tests.autodiff.case import Case, ints

X = {"x": (2, 1, 6)}
AT = "s = SplitToSequence<axis=2>(x, n) \n y = SequenceAt(s, i)"
EDITS = """
    s = SequenceConstruct(a, b)
    longer = SequenceInsert(s, c, i)
    longest = SequenceInsert(longer, a)
    shorter = SequenceErase(longest, j)
    y = ConcatFromSequence<axis=-1>(shorter)
    y1 = SequenceAt(longer, j)
    rest = SequenceErase(longer)
    y2 = ConcatFromSequence<axis=1>(rest)
"""
PARTS = {"a": (2, 1), "b": (2, 2), "c": (2, 3), "i": np.array(-1), "j": np.array(0)}
STACK = "s = SplitToSequence<axis=-1, keepdims=0>(x) \n y = ConcatFromSequence<axis=0, new_axis=1>(s)"
MAP = """
    s = SequenceConstruct(a, b)
    mapped = SequenceMap<body = each (float[?] e, float[?] k) => (float[?] r) { r = Mul(e, k) }>(s, c)
    y = ConcatFromSequence<axis=0>(mapped)
"""

CASES = [
    *(
        case
        for computed in [(), ("i",)]
        for case in (
            Case(AT, {**X, "n": np.array(4), "i": np.array(-1)}, lambda x: x[..., 4:], computed=computed),
            Case(AT, {**X, "n": ints(2, 4), "i": np.array(1)}, lambda x: x[..., 2:], computed=computed),
            Case(AT.replace(", n", ""), {**X, "i": np.array(-2)}, lambda x: x[..., 4:5], computed=computed),
        )
    ),
    *(
        Case(EDITS, PARTS, lambda a, b, c: (torch.cat([c, b, a], 1), a, torch.cat([a, c], 1)), computed=computed)
        for computed in [(), ("i", "j")]
    ),
    Case(STACK, X, lambda x: x.permute(2, 0, 1)),
    Case(
        "e = SequenceEmpty() \n s = SequenceInsert(e, x) \n n = SequenceLength(s) \n"
        "k = CastLike(n, x) \n y = Mul(x, k)",
        X,
        torch.clone,
    ),
    Case(MAP, {"a": (2,), "b": (3,), "c": (1,)}, lambda a, b, c: torch.cat([a, b]) * c),
    Case("o = Optional(x) \n y = OptionalGetElement(o)", X, torch.clone),
]

import numpy as np
import torch

from tests.autodiff.case import Case, ints

X = {"x": (4, 5, 3)}
REPEATED = np.array([[0, 2, 2], [-1, 2, 0]])
ELEMENTS = np.array([[0, 0, 2], [1, 1, 1]])

CASES = [
    Case("y = Pad(x, p)", {"x": (2, 3), "p": ints(1, -1, 0, 2)}, lambda x: torch.nn.functional.pad(x, (-1, 2, 1, 0))),
    Case("y = Gather(x, i)", {**X, "i": REPEATED}, lambda x: x[REPEATED]),
    Case("y = Gather<axis=-2>(x, i)", {**X, "i": REPEATED.astype(np.int32)}, lambda x: x[:, REPEATED]),
    Case("y = Gather<axis=1>(x, i)", {**X, "i": np.array(-1)}, lambda x: x[:, -1]),
    Case(
        "y = GatherElements<axis=1>(x, i)", {"x": (2, 3), "i": ELEMENTS}, lambda x: x.gather(1, torch.tensor(ELEMENTS))
    ),
    Case("y = Slice(x, s, e)", {**X, "s": ints(1, -3), "e": ints(99, -1)}, lambda x: x[1:, -3:-1]),
    Case("y = Slice(x, s, e, a)", {**X, "s": ints(-99), "e": ints(2), "a": ints(-1)}, lambda x: x[..., :2]),
    Case(
        "y = Slice(x, s, e, a, k)",
        {**X, "s": ints(1, -1), "e": ints(5, -99), "a": ints(1, 0), "k": ints(2, -1)},
        lambda x: x[:, 1::2].flip(0),
    ),
]

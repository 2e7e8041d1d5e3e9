import numpy as np
import torch

from tests.autodiff.case import Case, ints

REPEATED, DISTINCT = np.array([[0, 0, 2], [1, 1, 1]]), np.array([[0, 3, 2], [1, 2, 0]])
REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
ROWS = np.array([[2], [0], [2]])
# Zeros for the products, and ties for the extremes.
WHOLE = {"x": np.float32([[0, 1, 2, 3], [2, 2, 1, 0]]), "i": REPEATED, "u": np.float32([[0, 3, 2], [2, 0, 2]])}


def scatter(x, u, index, axis, how):
    return x.scatter_reduce(axis, torch.tensor(index).expand_as(u), u, how)


CASES = [
    *(
        Case(
            f'y = ScatterElements<axis=1, reduction="{name}">(x, i, u)',
            inputs,
            lambda x, u, how=how: scatter(x, u, REPEATED, 1, how),
        )
        for name, how in REDUCTIONS.items()
        for inputs in ({"x": (2, 4), "i": REPEATED, "u": (2, 3)}, WHOLE)
    ),
    *(
        Case(
            f'y = ScatterND<reduction="{name}">(x, i, u)',
            {"x": (4, 2), "i": ROWS, "u": (3, 2)},
            lambda x, u, how=how: scatter(x, u, ROWS, 0, how),
        )
        for name, how in REDUCTIONS.items()
    ),
    *(
        Case(
            f"y = {name}<axis=-1>(x, i, u)",
            {"x": (2, 4), "i": DISTINCT, "u": (2, 3)},
            lambda x, u: x.scatter(1, torch.tensor(DISTINCT), u),
            opset,
        )
        for name, opset in [("ScatterElements", 20), ("Scatter", 10)]
    ),
    Case("y = ScatterND(x, i, u)", {"x": (3, 2, 2), "i": np.array([[0, 1], [-1, 0]]), "u": (2, 2)}),
    Case(
        'y = TensorScatter<mode="circular">(x, u, i)', {"x": (2, 2, 4, 1), "u": (2, 2, 2, 1), "i": ints(1, 3)}, opset=24
    ),
    Case(
        "y = TensorScatter<axis=1>(x, u)",
        {"x": (2, 4), "u": (2, 2)},
        lambda x, u: torch.cat([u, x[:, 2:]], 1),
        opset=24,
    ),
]

from itertools import product

import numpy as np
import torch

from tests.autodiff.case import Case, ints

MATMULS = [
    ((2, 3), (3, 4)),
    ((5, 2, 3), (3, 4)),
    ((3,), (3, 4)),
    ((2, 3), (3,)),
    ((3,), (3,)),
    ((3,), (2, 3, 4)),
    ((2, 3), (5, 3, 4)),
    ((2, 1, 2, 3), (1, 5, 3, 4)),
]

EINSUMS = {
    "bij,bjk->bik": [(2, 3, 4), (2, 4, 5)],
    "bhqd, bkhd -> bhqk": [(2, 3, 2, 4), (2, 5, 3, 4)],
    "ij,kj": [(2, 3), (4, 3)],
    "ba": [(2, 3)],
    "i,j->ij": [(2,), (3,)],
    "i,i->": [(3,), (3,)],
    "ii->i": [(3, 3)],
    "iji,k->k": [(3, 2, 3), (2,)],
    "abcd,cde->abe": [(2, 3, 2, 2), (2, 2, 4)],
    "...ij,...j->...i": [(2, 1, 3, 4), (1, 5, 4)],
    "...i,...i": [(2, 3, 4), (3, 4)],
    "bi,ijk,bj->bk": [(2, 3), (3, 4, 2), (2, 4)],
    "ij,jk->ik": [(2, 1), (3, 2)],
}
CHOSEN = ints(2, 0, 0, 0, 1, 2).reshape(3, 2)

CASES = [
    *(Case("y = MatMul(a, b)", {"a": a, "b": b}, torch.matmul) for a, b in MATMULS),
    *(
        Case(
            f"y = Gemm<alpha=0.5, beta=2.0, transA={ta}, transB={tb}>(a, b, c)",
            {"a": (3, 2) if ta else (2, 3), "b": (4, 3) if tb else (3, 4), "c": (4,) if ta else (2, 1)},
            lambda a, b, c, ta=ta, tb=tb: 0.5 * (a.T if ta else a) @ (b.T if tb else b) + 2 * c,
        )
        for ta, tb in product((0, 1), repeat=2)
    ),
    *(
        Case(
            f'y = Einsum<equation="{text}">({", ".join("abc"[: len(shapes)])})',
            dict(zip("abc", shapes, strict=False)),
            lambda *xs, text=text: torch.einsum(text, *xs),
        )
        for text, shapes in EINSUMS.items()
    ),
    Case("y = Det(x)", {"x": (2, 3, 3)}, torch.linalg.det),
    Case("y = Det(x)", {"x": np.float32([[1, 2], [2, 4]])}, lambda x: x[0, 0] * x[1, 1] - x[0, 1] * x[1, 0]),
    Case(
        "y = GroupedMatMul<transB=1>(x, w, i, b)",
        {"x": (3, 4), "w": (3, 2, 4), "i": CHOSEN, "b": (3, 2)},
        lambda x, w, b: torch.einsum("mk,msnk->msn", x, w[torch.tensor(CHOSEN)]) + b[torch.tensor(CHOSEN)],
        opset=29,
    ),
]

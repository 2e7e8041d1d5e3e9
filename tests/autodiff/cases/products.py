from itertools import product

import torch

from tests.autodiff.case import Case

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
]

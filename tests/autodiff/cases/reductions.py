from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

from tests.autodiff.case import Case, ints, positive

X = {"x": (2, 3, 4)}
REDUCTIONS = {
    "ReduceSum": torch.sum,
    "ReduceMean": torch.mean,
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceL1": partial(torch.linalg.vector_norm, ord=1),
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceSumSquare": lambda x, **axes: x.square().sum(**axes),
    "ReduceLogSumExp": lambda x, **axes: x.exp().sum(**axes).log(),
}
ZEROS = np.float32([[2, 3, 4, 5], [2, 0, 3, 4], [0, 2, 0, 3]])


def running(f, x, identity, exclusive, reverse):
    x = x.flip(1) if reverse else x
    y = f(F.pad(x, (1, -1), value=identity) if exclusive else x, 1)
    return y.flip(1) if reverse else y


CASES = [
    *(Case(f"y = {name}<keepdims=0>(x)", X, f) for name, f in REDUCTIONS.items()),
    *(
        Case(
            f"y = {name}<keepdims={k}>(x, a)",
            {**X, "a": ints(-1, 0)},
            lambda x, f=f, k=k: f(x, dim=(0, 2), keepdim=bool(k)),
        )
        for name, f in REDUCTIONS.items()
        for k in (0, 1)
    ),
    Case("y = ReduceMean<axes=[1]>(x)", X, lambda x: x.mean(1, keepdim=True), opset=11),
    Case("y = ReduceSum<noop_with_empty_axes=1>(x)", X, torch.clone),
    Case("y = ReduceL2<keepdims=0>(x)", {"x": np.zeros(3, np.float32)}, torch.linalg.vector_norm),
    Case("y = ReduceMean<keepdims=0>(x, a)", {**X, "a": ints(-1, 0)}, lambda x: x.mean((0, 2)), computed=("a",)),
    Case("y = ReduceMax(x, a)", {**X, "a": ints(1)}, lambda x: x.amax(1, True), computed=("a",)),
    Case("y = ReduceMin(x, a)", {"x": ZEROS, "a": ints(1)}, lambda x: x.amin(1, True)),
    Case("y = ReduceLogSum(x, a)", {"x": positive(2, 3), "a": ints(1)}, lambda x: x.sum(1, True).log()),
    Case("y = ReduceProd<keepdims=0>(x, a)", {"x": ZEROS, "a": ints(1)}, lambda x: x.prod(1)),
    *(
        Case(
            f"y = {name}<exclusive={e}, reverse={r}>(x, a)",
            {"x": ZEROS, "a": np.array(-1)},
            partial(running, f, identity=identity, exclusive=e, reverse=r),
            26,
        )
        for name, f, identity in [("CumSum", torch.cumsum, 0), ("CumProd", torch.cumprod, 1)]
        for e, r in product((0, 1), repeat=2)
    ),
    Case("y = LogCumSumExp<axis=1>(x)", X, lambda x: x.logcumsumexp(1), opset=29),
]

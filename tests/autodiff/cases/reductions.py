import numpy as np
import torch

from tests.autodiff.case import Case, ints

X = {"x": (2, 3, 4)}
REDUCTIONS = {"ReduceSum": torch.sum, "ReduceMean": torch.mean, "ReduceL2": torch.linalg.vector_norm}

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
]

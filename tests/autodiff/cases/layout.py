import numpy as np
import torch

from tests.autodiff.case import Case, ints

X = {"x": (2, 1, 6)}
AT = "s = SplitToSequence<axis=2>(x, n) \n y = SequenceAt(s, i)"

CASES = [
    Case("y = Reshape(x, s)", {**X, "s": ints(0, -1, 2)}, lambda x: x.reshape(2, 3, 2)),
    Case("y = Flatten<axis=2>(x)", X, lambda x: x.reshape(2, 6)),
    Case("y = Squeeze(x, a)", {**X, "a": ints(1)}, lambda x: x.squeeze(1)),
    Case("y = Unsqueeze<axes=[0]>(x)", X, lambda x: x[None], opset=11),
    Case("y = Transpose<perm=[2, 0, 1]>(x)", X, lambda x: x.permute(2, 0, 1)),
    Case("y = Transpose(x)", X, lambda x: x.permute(2, 1, 0)),
    Case("y = Expand(x, s)", {**X, "s": ints(3, 1, 4, 1)}, lambda x: x.expand(3, 2, 4, 6)),
    Case("y = Concat<axis=-1>(a, b, a)", {"a": (2, 1), "b": (2, 3)}, lambda a, b: torch.cat([a, b, a], -1)),
    Case("y, unused, y1 = Split<axis=2>(x, n)", {**X, "n": ints(1, 2, 3)}, lambda x: (x[..., :1], x[..., 3:])),
    Case("y, y1 = Split<axis=2>(x)", X, lambda x: x.chunk(2, 2), opset=13),
    Case(AT, {**X, "n": np.array(4), "i": np.array(-1)}, lambda x: x[..., 4:]),
    Case(AT, {**X, "n": ints(2, 4), "i": np.array(1)}, lambda x: x[..., 2:]),
]

import numpy as np
import torch
import torch.nn.functional as F

from tests.autodiff.case import Case, ints

X = {"x": (2, 1, 6)}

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
    *(Case("y = Tile(x, r)", {**X, "r": ints(2, 3, 1)}, lambda x: x.tile(2, 3, 1), computed=c) for c in [(), ("r",)]),
    Case("y = Trilu<upper=0>(x, k)", {"x": (2, 3, 4), "k": np.array(1)}, lambda x: x.tril(1)),
    Case("y = Trilu(x)", {"x": (3, 3)}, torch.triu),
    Case("y = ReverseSequence<batch_axis=0, time_axis=1>(x, n)", {"x": (2, 4, 2), "n": ints(3, 1)}),
    Case('y = DepthToSpace<blocksize=2, mode="CRD">(x)', {"x": (2, 8, 2, 3)}, lambda x: F.pixel_shuffle(x, 2)),
    Case("y = DepthToSpace<blocksize=2>(x)", {"x": (1, 8, 2, 3)}),
    Case("y = SpaceToDepth<blocksize=2>(x)", {"x": (1, 2, 4, 6)}),
    Case('y = SpaceToDepth<blocksize=2, mode="CRD">(x)', {"x": (1, 2, 4, 6)}, lambda x: F.pixel_unshuffle(x, 2), 28),
    Case("y = Squeeze(x)", X, torch.squeeze, fixed=("x",)),
]

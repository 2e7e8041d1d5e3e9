import numpy as np
import torch
import torch.nn.functional as F

from tests.autodiff.case import Case, ints

X = {"x": (4, 5, 3)}
REPEATED = np.array([[0, 2, 2], [-1, 2, 0]])
ELEMENTS = np.array([[0, 0, 2], [1, 1, 1]])

CASES = [
    Case("y = Pad(x, p)", {"x": (2, 3), "p": ints(1, -1, 0, 2)}, lambda x: F.pad(x, (-1, 2, 1, 0))),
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
    Case("y = Slice(x, s, e)", {**X, "s": ints(3, -2), "e": ints(1, 9)}, lambda x: x[3:1, -2:], computed=("s", "e")),
    Case(
        "y = Slice(x, s, e, a, k)",
        {**X, "s": ints(-1), "e": ints(0), "a": ints(1), "k": ints(-2)},
        lambda x: x[:, [4, 2]],
        computed=("s", "e", "k"),
    ),
    Case("y = Slice<starts=[1], ends=[3], axes=[1]>(x)", X, lambda x: x[:, 1:3], opset=9),
    *(
        Case(
            f'y = Pad<mode="{mode}">(x, p, , a)',
            {**X, "p": ints(2, 1, 1, 3), "a": ints(-1, 1)},
            lambda x, same=same: F.pad(x, (2, 1, 1, 3), same),
            computed=computed,
        )
        for mode, same in {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}.items()
        for computed in [(), ("p",)]
    ),
    Case('y = Pad<mode="reflect">(x, p)', {"x": (2, 5), "p": ints(0, -1, 0, 2)}),
    Case("y = Pad(x, p, v)", {"x": (2, 3), "p": ints(1, -1, 0, 2), "v": ()}),
    Case('y = Pad<mode="edge", pads=[0, 1, 0, 2]>(x)', {"x": (2, 3)}, opset=9),
    Case("y = CenterCropPad<axes=[0, -1]>(x, s)", {**X, "s": ints(1, 6)}, lambda x: F.pad(x[1:2], (1, 2))),
    Case("y = GatherND(x, i)", {**X, "i": np.array([[0, 1], [-1, 2], [0, 1]])}, lambda x: x[[0, -1, 0], [1, 2, 1]]),
    Case(
        "y = GatherND<batch_dims=1>(x, i)",
        {"x": (2, 3, 4), "i": REPEATED[..., None]},
        lambda x: x[[[0], [1]], REPEATED.tolist()],
    ),
    Case("y = Compress<axis=-2>(x, c)", {**X, "c": np.array([False, True, True])}, lambda x: x[:, 1:3]),
    Case("y = Compress(x, c)", {**X, "c": np.array([True, False, True])}, lambda x: x.flatten()[[0, 2]]),
    Case("y, i = TopK<axis=1, largest=0>(x, k)", {**X, "k": ints(2)}, lambda x: x.topk(2, 1, largest=False).values),
    Case("y = Unique(x)", {"x": (2, 3)}, lambda x: x.flatten().sort().values),
    Case(
        "y = OneHot(i, d, v)",
        {"i": ELEMENTS, "d": np.array(3), "v": (2,)},
        lambda v: v[F.one_hot(torch.tensor(ELEMENTS))],
        fixed=("v",),
    ),
]

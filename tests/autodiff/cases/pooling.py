from functools import partial

import torch
import torch.nn.functional as F

from tests.autodiff.case import Case, ints

X = {"x": (2, 3, 6, 7)}


def weighed_by_place(x, stride, pad):
    """PyTorch counts the places of each channel from 0."""
    largest, places = F.max_pool1d(x, 2, stride, pad, ceil_mode=True, return_indices=True)
    return largest * (places + x.shape[-1] * torch.arange(x.shape[1])[:, None])


CASES = [
    Case("y = GlobalAveragePool(x)", X, lambda x: x.mean((2, 3), keepdim=True)),
    Case("y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)", X, lambda x: F.max_pool2d(x, 2)),
    Case(
        "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)",
        X,
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
    Case(
        "y = MaxPool<kernel_shape=[2], dilations=[2], storage_order=1>(x)",
        {"x": (2, 2, 6)},
        lambda x: F.max_pool1d(x, 2, 1, 0, 2),
    ),
    Case("y = MaxPool<kernel_shape=[2, 1, 2]>(x)", {"x": (1, 2, 3, 2, 3)}, lambda x: F.max_pool3d(x, (2, 1, 2), 1)),
    Case(
        "y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(x, i, s)",
        {"x": (1, 1, 2, 2), "i": ints(5, 7, 13, 15).reshape(1, 1, 2, 2), "s": ints(1, 1, 5, 5)},
    ),
    Case("y = GlobalMaxPool(x)", X, lambda x: F.adaptive_max_pool2d(x, 1)),
    Case("y = GlobalLpPool<p=3>(x)", X, lambda x: x.norm(3, (2, 3), keepdim=True)),
    Case("y = LpPool<kernel_shape=[3, 2], strides=[2, 1]>(x)", X, lambda x: F.lp_pool2d(x, 2, (3, 2), (2, 1))),
    Case(
        "y = LpPool<kernel_shape=[3], p=1, pads=[1, 0]>(x)",
        {"x": (1, 2, 5)},
        lambda x: F.lp_pool1d(F.pad(x.abs(), (1, 0)), 1, 3, 1),
    ),
    Case("y = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(x)", X, lambda x: F.avg_pool2d(x, 2)),
    *(
        Case(
            f"y = AveragePool<kernel_shape=[3, 3], strides=[2, 3], pads=[1, 1, 1, 1], "
            f"ceil_mode={ceil}, count_include_pad={pad}>(x)",
            {"x": (2, 2, 6, 8)},
            lambda x, ceil=ceil, pad=pad: F.avg_pool2d(x, 3, (2, 3), 1, bool(ceil), bool(pad)),
            opset,
        )
        for ceil in (0, 1)
        for pad in (0, 1)
        for opset in (17, 22)
    ),
    # The last window would start in the padding, so it is left out; before opset 22, ONNX's inference counts it.
    Case(
        "y = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x)",
        {"x": (1, 2, 5)},
        lambda x: F.max_pool1d(x, 2, 2, 1, ceil_mode=True),
    ),
    *(
        Case(
            f"p, i = MaxPool<kernel_shape=[2], strides=[{stride}], pads=[{pad}, {pad}], ceil_mode=1>(x)"
            "  f = Cast<to=1>(i)  g = CastLike(f, p)  y = Mul(p, g)",
            {"x": (1, 2, size)},
            partial(weighed_by_place, stride=stride, pad=pad),
        )
        for size, stride, pad in [(5, 2, 1), (6, 3, 0)]
    ),
    Case("y = AveragePool<kernel_shape=[1], strides=[2], ceil_mode=1>(x)", {"x": (1, 2, 4)}, lambda x: x[..., ::2]),
    Case(
        "y = AveragePool<kernel_shape=[2, 2, 1], dilations=[2, 1, 1], pads=[1, 0, 0, 0, 1, 0]>(x)",
        {"x": (1, 1, 4, 3, 2)},
    ),
    *(
        Case(
            f'y = AveragePool<kernel_shape=[2, 3], strides=[1, 2], auto_pad="{side}", count_include_pad={pad}>(x)',
            {"x": (1, 2, 3, 4)},
        )
        for side in ("SAME_UPPER", "SAME_LOWER")
        for pad in (0, 1)
    ),
    Case(
        'y = AveragePool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)',
        {"x": (1, 2, 5)},
        lambda x: (F.pad(x, (1, 1))[..., :-2] + F.pad(x, (1, 1))[..., 2:]) / x.new_tensor([1, 2, 2, 2, 1]),
    ),
    Case(
        'y = MaxPool<kernel_shape=[1], strides=[4], auto_pad="SAME_UPPER">(x)', {"x": (1, 2, 8)}, lambda x: x[..., ::4]
    ),
    Case(
        "y = MaxUnpool<kernel_shape=[2], strides=[2]>(x, i)", {"x": (1, 2, 2), "i": ints(1, 2, 4, 7).reshape(1, 2, 2)}
    ),
]

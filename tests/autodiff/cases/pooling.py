import torch.nn.functional as F

from tests.autodiff.case import Case

X = {"x": (2, 3, 6, 7)}

CASES = [
    Case("y = GlobalAveragePool(x)", X, lambda x: x.mean((2, 3), keepdim=True)),
    Case("y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)", X, lambda x: F.max_pool2d(x, 2)),
    Case(
        "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)",
        X,
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
]

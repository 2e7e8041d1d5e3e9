from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from tests.autodiff.case import Case

PLAIN = {
    "Relu": F.relu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Softplus": F.softplus,
    "Gelu": F.gelu,
    'Gelu<approximate="tanh">': partial(F.gelu, approximate="tanh"),
    "Softmax": partial(F.softmax, dim=-1),
    "Softmax<axis=1>": partial(F.softmax, dim=1),
    "LogSoftmax<axis=0>": partial(F.log_softmax, dim=0),
    "Dropout": torch.clone,
    "Softsign": F.softsign,
    "LeakyRelu<alpha=0.3>": partial(F.leaky_relu, negative_slope=0.3),
    "ThresholdedRelu<alpha=0.5>": lambda x: F.threshold(x, 0.5, 0),
    "Shrink<bias=0.5>": F.softshrink,
    "Elu<alpha=2.0>": partial(F.elu, alpha=2),
    "Selu": F.selu,
    "Celu<alpha=2.0>": partial(F.celu, alpha=2),
    "HardSigmoid<alpha=0.9, beta=0.4>": lambda x: (0.9 * x + 0.4).clamp(0, 1),
    "Mish": F.mish,
}

CASES = [
    *(Case(f"y = {node}(x)", {"x": (2, 3, 4)}, f) for node, f in PLAIN.items()),
    *(
        Case(f"y = {node}(x)", {"x": np.float32([-200, -3.5, -1, 2, 3.5, 200])}, f)
        for node, f in {"HardSwish": F.hardswish, "Elu": F.elu, "Celu": F.celu, "Mish": F.mish}.items()
    ),
    Case("y = PRelu(x, s)", {"x": (2, 3, 4), "s": (3, 1)}, lambda x, s: F.prelu(x, s[:, 0])),
    Case("y = Swish<alpha=2.0>(x)", {"x": (5,)}, lambda x: F.silu(2 * x) / 2, opset=24),
    Case("y = SwiGLU(a, b)", {"a": (2, 3), "b": (2, 3)}, lambda a, b: F.silu(a) * b, opset=28),
    Case("y = GeGLU(a, b)", {"a": (2, 3), "b": (2, 3)}, lambda a, b: F.gelu(a) * b, opset=29),
    # Before opset 13, Softmax normalises over all axes from `axis` on.
    Case("y = Softmax<axis=1>(x)", {"x": (2, 3, 4)}, lambda x: x.flatten(1).softmax(1).view_as(x), opset=11),
    Case(
        "y = Dropout(x, p, on)", {"x": (9,), "p": np.float32(0.5), "on": np.array(False)}, torch.clone, constants=("p",)
    ),
]

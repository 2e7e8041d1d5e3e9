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
}

CASES = [
    *(Case(f"y = {node}(x)", {"x": (2, 3, 4)}, f) for node, f in PLAIN.items()),
    # Before opset 13, Softmax normalises over all axes from `axis` on.
    Case("y = Softmax<axis=1>(x)", {"x": (2, 3, 4)}, lambda x: x.flatten(1).softmax(1).view_as(x), opset=11),
    Case(
        "y = Dropout(x, p, on)", {"x": (9,), "p": np.float32(0.5), "on": np.array(False)}, torch.clone, constants=("p",)
    ),
]

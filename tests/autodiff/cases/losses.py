import numpy as np
import torch
import torch.nn.functional as F

from tests.autodiff.case import Case, positive

LABELS = np.array([[0, 2], [-100, 2], [1, 1]])


def loss(name, f, reduction, weighted, ignored):
    labels = LABELS if ignored else np.maximum(LABELS, 0)
    weights = positive(4) if weighted else None
    attributes = f'reduction="{reduction}"' + ", ignore_index=-100" * ignored
    return Case(
        f"y = {name}<{attributes}>(x, t{', w' * weighted})",
        {"x": (3, 4, 2), "t": labels} | ({"w": weights} if weighted else {}),
        lambda x: f(x, torch.tensor(labels), x.new_tensor(weights) if weighted else None, reduction=reduction),
        constants=("w",),
    )


CASES = [
    *(loss("SoftmaxCrossEntropyLoss", F.cross_entropy, "mean", w, i) for w in (False, True) for i in (False, True)),
    *(loss("NegativeLogLikelihoodLoss", F.nll_loss, reduction, True, True) for reduction in ("none", "sum")),
    Case(
        "y, y1 = SoftmaxCrossEntropyLoss(x, t)",
        {"x": (2, 3), "t": np.int32([2, 0])},
        lambda x: (F.cross_entropy(x, torch.tensor([2, 0])), x.log_softmax(1)),
        opset=13,
    ),
]

import torch.nn.functional as F

from tests.autodiff.case import Case, positive


def batch_norm(shape, training):
    return Case(
        f"y{', m1, v1' if training else ''} = BatchNormalization<training_mode={training}>(x, s, b, m, v)",
        {"x": shape, "s": (3,), "b": (3,), "m": positive(3), "v": positive(3)},
        lambda x, s, b: F.batch_norm(x, x.new_tensor(positive(3)), x.new_tensor(positive(3)), s, b, bool(training)),
        constants=("m", "v"),
    )


CASES = [
    Case(
        "y = LayerNormalization(x, s, b)",
        {"x": (2, 3, 4), "s": (4,), "b": (4,)},
        lambda x, s, b: F.layer_norm(x, [4], s, b),
    ),
    Case(
        "y, y1, y2 = LayerNormalization<axis=1, epsilon=0.1>(x, s)",
        {"x": (2, 3, 4), "s": (3, 4)},
        lambda x, s: (
            F.layer_norm(x, [3, 4], s, eps=0.1),
            x.mean((1, 2), keepdim=True),
            (x.var((1, 2), correction=0, keepdim=True) + 0.1).rsqrt(),
        ),
    ),
    *(batch_norm(shape, training) for shape in [(5, 3), (2, 3, 4, 2)] for training in (0, 1)),
]

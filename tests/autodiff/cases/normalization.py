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
    Case(
        "y = InstanceNormalization<epsilon=0.1>(x, s, b)",
        {"x": (2, 3, 4, 2), "s": (3,), "b": (3,)},
        lambda x, s, b: F.instance_norm(x, weight=s, bias=b, eps=0.1),
    ),
    Case(
        "y = GroupNormalization<num_groups=2>(x, s, b)",
        {"x": (2, 4, 3), "s": (4,), "b": (4,)},
        lambda x, s, b: F.group_norm(x, 2, s, b),
        opset=21,
    ),
    Case(
        "y = GroupNormalization<num_groups=2>(x, s, b)",
        {"x": (2, 4, 3), "s": (2,), "b": (2,)},
        lambda x, s, b: F.group_norm(x, 2, s.repeat_interleave(2), b.repeat_interleave(2)),
        opset=18,
    ),
    Case("y = MeanVarianceNormalization<axes=[1]>(x)", {"x": (2, 5)}, lambda x: F.layer_norm(x, [5], eps=0)),
    Case(
        "y = RMSNormalization<axis=1>(x, s)",
        {"x": (2, 3, 4), "s": (3, 4)},
        lambda x, s: F.rms_norm(x, [3, 4], s, 1e-5),
        23,
    ),
    Case(
        "y = SimplifiedLayerNormalization<epsilon=0.1, axis=-1, stash_type=1>(x, s)",
        {"x": (2, 3, 4), "s": (4,)},
        lambda x, s: F.rms_norm(x, [4], s, 0.1),
        14,
    ),
    *(
        Case(f"y = LpNormalization<p={p}, axis=0>(x)", {"x": (3, 2)}, lambda x, p=p: F.normalize(x, p, 0))
        for p in (1, 2)
    ),
    Case(
        "y = LRN<size=3, alpha=0.5, bias=2.0>(x)", {"x": (2, 5, 2, 2)}, lambda x: F.local_response_norm(x, 3, 0.5, k=2)
    ),
    Case(
        "y = LRN<size=2, alpha=0.5>(x)", {"x": (2, 5, 2, 2)}, lambda x: F.local_response_norm(x.flip(1), 2, 0.5).flip(1)
    ),
    Case(
        "y = BatchNormalization(x, s, b, m, v)",
        {"x": (2, 3, 2), "s": (3,), "b": (3,), "m": (3,), "v": positive(3)},
        lambda x, s, b, m, v: ((x.mT - m) / (v + 1e-5).sqrt() * s + b).mT,
        opset=9,
    ),
]

import torch.nn.functional as F

from tests.autodiff.case import Case


def conv(attributes, x, w, pad=(), **options):
    convolve = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[len(x)]
    return Case(
        f"y = Conv{attributes}(x, w, b)",
        {"x": x, "w": w, "b": w[:1]},
        lambda x, w, b: convolve(F.pad(x, pad), w, b, **options),
        fixed=("w", "b"),
    )


CASES = [
    conv("", (2, 3, 5, 6), (4, 3, 3, 2)),
    conv("<pads=[1, 1, 1, 1], strides=[2, 2]>", (2, 3, 6, 7), (4, 3, 3, 3), padding=1, stride=2),
    conv(
        "<pads=[0, 2, 1, 0], strides=[3, 1], dilations=[1, 2]>",
        (2, 2, 8, 7),
        (3, 2, 2, 3),
        (2, 0, 0, 1),
        stride=(3, 1),
        dilation=(1, 2),
    ),
    conv("<group=2, strides=[2]>", (3, 4, 9), (6, 2, 2), groups=2, stride=2),
    conv("<group=3, pads=[1, 1, 1, 1]>", (2, 3, 4, 4), (3, 1, 3, 3), groups=3, padding=1),
    conv("<strides=[1, 2, 2]>", (1, 2, 3, 4, 5), (2, 2, 2, 1, 2), stride=(1, 2, 2)),
    conv('<auto_pad="SAME_UPPER", strides=[2, 2]>', (2, 2, 6, 5), (3, 2, 3, 3), (1, 1, 0, 1), stride=2),
    conv('<auto_pad="SAME_LOWER">', (2, 2, 5), (3, 2, 2), (1, 0)),
]

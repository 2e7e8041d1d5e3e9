from functools import partial

import torch
import torch.nn.functional as F

from tests.autodiff.case import Case, ints


def conv(attributes, x, w, pad=(), **options):
    convolve = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[len(x)]
    return Case(
        f"y = Conv{attributes}(x, w, b)",
        {"x": x, "w": w, "b": w[:1]},
        lambda x, w, b: convolve(F.pad(x, pad), w, b, **options),
        fixed=("w", "b"),
    )


def transposed(attributes, x, w, group=1, **options):
    """With no options, PyTorch has no such padding."""
    convolve = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}[len(x)]
    reference = partial(convolve, groups=group, **options) if options else None
    inputs = {"x": x, "w": w, "b": (w[1] * group,)}
    return Case(f"y = ConvTranspose<group={group}, {attributes}>(x, w, b)", inputs, reference, fixed=("w", "b"))


def causal(x, w, b, past):
    whole = torch.cat([past, x], 2)
    return F.silu(F.conv1d(whole, w, b, groups=3)), whole[..., -2:]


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
    conv('<auto_pad="VALID", strides=[4]>', (2, 2, 8), (3, 2, 1), stride=4),
    Case(
        'y = Conv<auto_pad="SAME_UPPER", strides=[4]>(x, w)',
        {"x": (1, 2, 8), "w": (2, 2, 1)},
        lambda x, w: F.conv1d(x, w, stride=4),
        fixed=("w",),
    ),
    transposed("strides=[2, 2]", (2, 3, 3, 4), (3, 2, 2, 2), stride=2),
    transposed(
        "strides=[2], pads=[1, 1], output_padding=[1]", (2, 4, 5), (4, 3, 3), 2, stride=2, padding=1, output_padding=1
    ),
    transposed(
        "strides=[3], output_padding=[2], dilations=[2]", (2, 2, 4), (2, 3, 2), stride=3, output_padding=2, dilation=2
    ),
    transposed("strides=[1, 2, 1]", (1, 2, 2, 3, 2), (2, 2, 2, 1, 2), stride=(1, 2, 1)),
    transposed("strides=[2, 1], pads=[0, 2, 1, 0]", (1, 2, 3, 4), (2, 1, 2, 3)),
    transposed('strides=[2, 2], auto_pad="SAME_UPPER"', (1, 2, 3, 2), (2, 1, 3, 4)),
    transposed('strides=[2], auto_pad="SAME_LOWER"', (1, 2, 3), (2, 2, 3)),
    transposed('strides=[2], auto_pad="SAME_UPPER", output_padding=[1]', (1, 2, 3), (2, 2, 3)),
    transposed('strides=[3], auto_pad="SAME_UPPER"', (1, 2, 3), (2, 2, 2)),
    transposed('strides=[2], auto_pad="VALID"', (1, 2, 3), (2, 2, 3)),
    transposed("strides=[3, 2], output_shape=[10, 6]", (1, 1, 3, 3), (1, 2, 3, 3)),
    Case(
        'y, y1 = CausalConvWithState<activation="silu">(x, w, b, past)',
        {"x": (2, 3, 4), "w": (3, 1, 3), "b": (3,), "past": (2, 3, 2)},
        causal,
        opset=27,
        fixed=("w",),
    ),
    Case(
        "y = Col2Im<strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 2]>(x, image, block)",
        {"x": (2, 12, 9), "image": ints(5, 5), "block": ints(3, 2)},
        lambda x: F.fold(x, (5, 5), (3, 2), (1, 2), (1, 0), (2, 1)),
    ),
]

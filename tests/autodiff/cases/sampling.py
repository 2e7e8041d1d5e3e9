from functools import partial
from itertools import product

import numpy as np
import torch.nn.functional as F

from tests.autodiff.case import Case, ints

MODES = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}
BOXES = np.float32([[0.3, 1.1, 7.2, 6.4], [-2.5, 2, 3.1, 12.7], [4, 4, 4.4, 4.6]])
# Distinct, and far enough apart that a small step changes no maximum.
IMAGES = np.random.default_rng(3).permutation(80).reshape(2, 2, 4, 5).astype(np.float32) / 8 + 1
# On pixels, on the borders and on their mirror images, all exact in float32.
EIGHTHS = np.float32(np.random.default_rng(5).permutation(np.arange(-28, 28).repeat(2)) / 8).reshape(2, 4, 7, 2)


def grid_sample(mode, padding, align, x=(2, 2, 4, 5), grid=(2, 3, 4, 2)):
    return Case(
        f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={align}>(x, g)',
        {"x": x, "g": grid},
        partial(F.grid_sample, mode=MODES[mode], padding_mode=padding, align_corners=bool(align)),
    )


def roi_align(attributes, step=1.0, opset=20):
    return Case(
        f"y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5, {attributes}>(x, r, i)",
        {"x": IMAGES, "r": BOXES, "i": ints(1, 0, 1)},
        opset=opset,
        constants=("r",),
        step=step,
    )


def deformable(attributes, x, w, offset_groups, places):
    taps = offset_groups * w[2] * w[3]
    random = np.random.default_rng(4)
    shape = (x[0], 2 * taps, *places)
    offsets = np.float32(random.integers(-2, 2, shape) + random.uniform(0.2, 0.8, shape))  # clear of the kinks
    inputs = {"x": x, "w": w, "o": offsets, "b": w[:1], "m": (x[0], taps, *places)}
    return Case(f"y = DeformConv<{attributes}>(x, w, o, b, m)", inputs, fixed=("w",), step=0.125)


CASES = [
    *(grid_sample(*options) for options in product(MODES, ["zeros", "border", "reflection"], [0, 1])),
    *(grid_sample("linear", padding, 0, (2, 2, 4, 8), EIGHTHS) for padding in ["border", "reflection"]),
    *(grid_sample("linear", padding, 1, (2, 2, 5, 3), EIGHTHS) for padding in ["border", "reflection"]),
    grid_sample("linear", "zeros", 0, (1, 2, 3, 2, 4), (1, 2, 3, 2, 3)),
    Case(
        'y = GridSample<mode="bilinear">(x, g)',
        {"x": (1, 2, 3, 3), "g": (1, 2, 2, 2)},
        partial(F.grid_sample, align_corners=False),
        16,
    ),
    *(
        Case(
            f"y = AffineGrid<align_corners={align}>(t, s)",
            {"t": theta, "s": ints(*size)},
            partial(F.affine_grid, size=size, align_corners=bool(align)),
        )
        for align, theta, size in [(0, (2, 2, 3), (2, 1, 3, 4)), (1, (1, 3, 4), (1, 2, 2, 3, 4))]
    ),
    deformable("pads=[1, 0, 0, 1], strides=[2, 1]", (2, 2, 4, 3), (2, 2, 2, 2), 1, (2, 3)),
    deformable("group=2, offset_group=2, dilations=[2, 1]", (1, 4, 4, 3), (2, 2, 2, 1), 2, (2, 3)),
    roi_align("sampling_ratio=0"),
    roi_align('sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"'),
    roi_align("sampling_ratio=0", opset=11),
    roi_align('mode="max"', step=2**-8),
    Case(
        "y = MaxRoiPool<pooled_shape=[2, 3], spatial_scale=0.5>(x, r)",
        {"x": IMAGES, "r": np.hstack([np.float32([[1], [0], [1]]), BOXES])},
        constants=("r",),
        step=2**-5,
    ),
]

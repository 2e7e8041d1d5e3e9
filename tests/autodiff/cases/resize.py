from functools import partial

import numpy as np
import torch.nn.functional as F

from tests.autodiff.case import Case, ints

X = (1, 2, 4, 5)
TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def scaled(attributes, *scales, x=X, reference=None, opset=20):
    inputs = {"x": x, "s": np.float32(scales)}
    return Case(f"y = Resize<{attributes}>(x, , s)", inputs, reference, opset, constants=("s",))


def sized(attributes, *sizes, x=X, reference=None, computed=()):
    return Case(f"y = Resize<{attributes}>(x, , , s)", {"x": x, "s": ints(*sizes)}, reference, computed=computed)


CASES = [
    scaled(
        'coordinate_transformation_mode="asymmetric", nearest_mode="floor"',
        1,
        1,
        2,
        3,
        reference=partial(F.interpolate, scale_factor=(2, 3)),
    ),
    scaled('mode="linear"', 1, 1, 2, 2, reference=partial(F.interpolate, scale_factor=2, mode="bilinear")),
    sized('mode="cubic"', 1, 2, 7, 3, reference=partial(F.interpolate, size=(7, 3), mode="bicubic")),
    sized(
        'mode="linear"',
        1,
        1,
        3,
        4,
        2,
        x=(1, 1, 2, 2, 3),
        reference=partial(F.interpolate, size=(3, 4, 2), mode="trilinear"),
    ),
    sized('mode="linear"', 2, 2, 9, x=(2, 2, 4), reference=partial(F.interpolate, size=9, mode="linear")),
    *(
        scaled(f'mode="{mode}", coordinate_transformation_mode="{transformation}"', 1, 1, 1.7, 0.65)
        for mode in ("nearest", "linear", "cubic")
        for transformation in TRANSFORMATIONS
    ),
    *(
        scaled(f'nearest_mode="{mode}"', 1, 1, 2, 3)
        for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    ),
    *(scaled(f'mode="{mode}"', 1, 1, s, x=(1, 2, 11)) for mode in ("nearest", "linear") for s in (0.6, 2.3)),
    scaled('mode="linear"', 1, 1, 2, 1.1),
    scaled('mode="linear"', 1, 1, 1.1, 1.1),
    scaled('mode="linear"', 1, 2, 2, 1, x=(1, 3, 2, 2)),
    scaled('mode="linear", axes=[3, 2]', 2, 0.5),
    scaled('mode="linear", antialias=1', 1, 1, 0.5, 0.4),
    scaled('mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5', 1, 1, 0.6, 1.5),
    sized('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', 1, 2, 1, 7),
    sized('mode="nearest"', 1, 2, 8, 10),
    sized('mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_larger"', 7, 7),
    sized('mode="nearest", axes=[2, 3], keep_aspect_ratio_policy="not_smaller"', 3, 3),
    sized('mode="linear"', 1, 2, 6, 3, reference=partial(F.interpolate, size=(6, 3), mode="bilinear"), computed=("s",)),
    Case(
        'y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize", '
        "extrapolation_value=3.0>(x, r, , s)",
        {"x": X, "r": np.float32([0, 0, 0.2, 0.3, 1, 1, 0.9, 1.4]), "s": ints(1, 2, 4, 3)},
        constants=("r",),
    ),
    *(
        Case(
            f'y = {name}<mode="{mode}">(x, s)', {"x": X, "s": np.float32([1, 1, 2, 1.5])}, opset=opset, constants=("s",)
        )
        for name, opset in [("Resize", 10), ("Upsample", 9)]
        for mode in ("nearest", "linear")
    ),
    Case('y = Resize<mode="nearest">(x, s)', {"x": X, "s": np.float32([1, 1, 0.75, 0.7])}, opset=10, constants=("s",)),
    Case(
        'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(x, e, e, s)',
        {"x": X, "e": np.float32([]), "s": ints(1, 2, 6, 7)},
        opset=11,
        constants=("e",),
    ),
]

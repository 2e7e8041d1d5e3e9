import numpy as np
import torch

from tests.autodiff.case import Case

PAIR = "q = QuantizeLinear<axis=0>(x, s, z) \n y = DequantizeLinear<axis=0>(q, s, z)"
SCALES = np.float32([2**-7, 2**-3])


def per_channel(x):
    scales, zero_points = torch.tensor(SCALES), torch.tensor([3, -1], dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(x.float(), scales, zero_points, 0, -128, 127).double()


CASES = [
    Case(
        PAIR,
        {"x": (4, 5), "s": SCALES[0], "z": np.uint8(100)},
        lambda x: torch.fake_quantize_per_tensor_affine(x.float(), 2**-7, 100, 0, 255).double(),
        constants=("s",),
    ),
    Case(PAIR, {"x": (2, 9), "s": SCALES, "z": np.int8([3, -1])}, per_channel, constants=("s",)),
    Case(
        "y = com.microsoft.MatMulNBits<K=16, N=3, bits=4, block_size=16>(x, w, s, , , b)",
        {"x": (1, 2, 16), "w": np.arange(24, dtype=np.uint8).reshape(3, 1, 8) * 9, "s": SCALES[[0, 1, 1]], "b": (3,)},
        constants=("s",),
    ),
]

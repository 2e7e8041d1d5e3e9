import numpy as np
import torch
from torch import fft

from tests.autodiff.case import Case


def dft(attributes, x, transform, length=None):
    def reference(x):
        y = transform(torch.view_as_complex(x) if x.shape[-1] == 2 else x[..., 0], length, 1)
        return torch.view_as_real(y) if y.is_complex() else y[..., None]

    inputs = {"x": x, "a": np.array(1)} | ({"n": np.array(length)} if length else {})
    return Case(f"y = DFT<{attributes}>(x, {'n' if length else ''}, a)", inputs, reference)


def stft(x, w):
    return torch.view_as_real(torch.stft(x[..., 0], 4, 3, window=w, center=False, return_complex=True).mT)


CASES = [
    dft("inverse=0", (2, 4, 2), fft.fft),
    dft("inverse=0", (2, 5, 3, 1), fft.fft, 4),
    dft("inverse=1", (2, 3, 2), fft.ifft, 5),
    dft("onesided=1", (2, 5, 1), fft.rfft),
    dft("onesided=1", (2, 5, 1), fft.rfft, 8),
    dft("onesided=1, inverse=1", (2, 3, 2), fft.irfft),
    dft("onesided=1, inverse=1", (2, 3, 2), fft.irfft, 5),
    Case("y = DFT<axis=1>(x)", {"x": (1, 4, 2, 1)}, opset=17),
    Case("y = DFT(x)", {"x": (1, 4, 2, 1)}, opset=17),
    Case("y = STFT(x, hop, w)", {"x": (2, 11, 1), "hop": np.array(3), "w": (4,)}, stft),
    Case("y = STFT<onesided=0>(x, hop, , n)", {"x": (1, 8, 2), "hop": np.array(2), "n": np.array(4)}),
]

import numpy as np
import torch

from tests.autodiff.case import Case, positive

WITHIN_ONE = np.float32([-0.9, -0.2, 0, 0.6])
NAMES = ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"]

CASES = [
    *(Case(f"y = {name}(x)", {"x": WITHIN_ONE}, getattr(torch, name.lower())) for name in NAMES),
    Case("y = Acosh(x)", {"x": 1 + positive(4)}, torch.acosh),
]

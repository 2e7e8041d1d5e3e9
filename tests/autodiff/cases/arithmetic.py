import numpy as np
import torch

from tests.autodiff.case import Case, positive

BINARY = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Max": torch.maximum, "Min": torch.minimum}
BROADCASTS = [((2, 3), (2, 3)), ((2, 1, 4), (3, 1)), ((), (2, 3)), ((1, 3), (2, 3))]
UNARY = {"Neg": torch.neg, "Abs": torch.abs, "Exp": torch.exp, "Erf": torch.erf, "Identity": torch.clone}
ON_POSITIVES = {"Reciprocal": torch.reciprocal, "Sqrt": torch.sqrt, "Log": torch.log}
MASK = np.array([[True], [False]])
TIED = np.array([1, 2, 3], np.float32)

CASES = [
    *(Case(f"y = {name}(a, b)", {"a": a, "b": b}, f) for name, f in BINARY.items() for a, b in BROADCASTS),
    *(Case(f"y = {name}(x)", {"x": (2, 3)}, f) for name, f in UNARY.items()),
    *(Case(f"y = {name}(x)", {"x": positive(2, 3)}, f) for name, f in ON_POSITIVES.items()),
    Case("y = Max(a, b)", {"a": TIED, "b": TIED[::-1].copy()}, torch.maximum),
    Case("y = Mul(x, x)", {"x": (3,)}, lambda x: x * x),
    Case("y = Div(a, b)", {"a": (2, 1), "b": positive(2, 3)}, torch.div),
    Case("y = Pow(a, b)", {"a": positive(2, 3), "b": (3,)}, torch.pow),
    *(Case("y = Pow(x, p)", {"x": np.float32([-2, 0, 3]), "p": np.array(p)}, lambda x, p=p: x**p) for p in range(4)),
    Case("y = Sum(a, b, c)", {"a": (2, 3), "b": (3,), "c": (2, 1)}, lambda a, b, c: a + b + c),
    Case("y = Where(m, a, b)", {"m": MASK, "a": (3,), "b": (2, 3)}, lambda a, b: torch.where(torch.tensor(MASK), a, b)),
    Case("y = Clip(x, a, b)", {"x": (4, 5), "a": np.float32(-0.5), "b": np.float32(0.5)}, torch.clamp),
    Case("y = Clip(x, a)", {"x": (4, 5), "a": np.float32(0)}, torch.clamp),
    Case("y = Clip(x, , b)", {"x": (4, 5), "b": np.float32(0)}, lambda x, b: torch.clamp(x, max=b)),
    Case("d = Cast<to=11>(x) \n y = CastLike(d, x)", {"x": (3,)}, torch.clone),
    Case("f = Floor(x) \n y = Mul(f, x)", {"x": (5,)}, lambda x: x.floor() * x),
    Case("y = Mean(a, b, a)", {"a": (2, 3), "b": (3,)}, lambda a, b: (2 * a + b) / 3),
    Case("y = Mod<fmod=1>(a, b)", {"a": 5 * positive(2, 3) - 6, "b": (3,)}, torch.fmod),
    Case("y = Expm1(x)", {"x": (3,)}, torch.expm1, opset=29),
    Case("y = Log1p(x)", {"x": positive(3)}, torch.log1p, opset=29),
    Case(
        "y = Range(a, b, d)",
        {"a": np.float32(0.5), "b": np.float32(2), "d": np.float32(0.4)},
        lambda a, b, d: a + d * torch.arange(4),
    ),
    Case("y = Clip<min=0.0, max=6.0>(x)", {"x": np.float32([-1, 0, 3, 6, 7])}, torch.nn.functional.relu6, opset=9),
    Case("y = Clip<min=-0.5, max=0.5>(x)", {"x": (4, 5)}, lambda x: x.clamp(-0.5, 0.5), opset=9),
]

from tests.autodiff.case import Case, positive

CASES = [
    Case("y = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 3.0]>(x)", {"x": (3, 2)}),
    *(
        Case(f'y = ai.onnx.ml.Normalizer<norm="{norm}">(x)', {"x": positive(2, 3)}, step=2**-8)
        for norm in ("MAX", "L1", "L2")
    ),
]

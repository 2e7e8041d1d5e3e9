"""Real compilers, at the widths of real models. This process has Triton's interpreter, so another one compiles."""

import json

import pytest

import ortclip
from tests.backends import wheels
from tests.backends.gpu.models import NAMES, small
from tests.backends.gpu.test_chunked_loss import head
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    for name in NAMES:
        model = small(name, head=64, dropout=0.1)[1]
        for precision in ("fp16", "bf16", "fp32") if name == "llama" else ("fp16",):
            optimizer = "lamb" if name == "cnn" else "adamw"
            step = ortclip.transform(model, loss="cross_entropy", precision=precision, optimizer=optimizer)
            step.save(folder / f"{name}-{precision}.onnx")
    ortclip.transform(head(), loss="causal_lm", precision="fp16").save(folder / "classifier-fp16.onnx")
    return folder


@pytest.mark.parametrize(
    ("target", "precision"),
    [("sm_80", "fp16"), ("sm_90", "fp16"), ("gfx942", "fp16"), ("sm_90", "bf16"), ("sm_90", "fp32")],
)
def test_every_kernel_compiles(steps, target, precision):
    output = wheels.python(ROOT, "tests/backends/gpu/compile_kernels.py", target, *steps.glob(f"*-{precision}.onnx"))
    kernels = [json.loads(line) for line in output.splitlines()]
    assert all(kernel["fits"] for kernel in kernels)
    assert not [kernel for kernel in kernels if kernel["spills"] and target == "sm_90"]
    attention = [kernel["tensor_cores"] for kernel in kernels if kernel["is_attention"]]
    assert len(attention) >= 3 and set(attention) == {precision != "fp32"}  # float32 must not become TF32
    assert any(kernel["vector_loads"] for kernel in kernels if kernel["name"].startswith("ortclip_many"))

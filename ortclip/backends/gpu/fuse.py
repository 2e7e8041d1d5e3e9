"""Puts generated kernels into a model."""

from typing import Literal

import onnx_ir as ir

from ortclip.backends.backend import Fused, Run, inline


def fuse(
    model: ir.Model, vendor: Literal["cuda", "rocm"], device_id: int, *, carries_state: bool, insist: bool, run: Run
) -> Fused:
    """Comes before the target's rewrites, and leaves the model without functions."""
    inline(model)
    return Fused()

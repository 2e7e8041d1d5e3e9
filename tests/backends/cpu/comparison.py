"""Holds a kernel to the standard operators that it replaces."""

import numpy as np
import onnx_ir as ir
from hypothesis import settings
from numpy.testing import assert_allclose, assert_array_equal

import ortclip
from ortclip.backends.cpu.backend import Cpu
from ortclip.graph.io import load_model
from ortclip.runtime.session import Session
from tests.support import parse

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None, phases=["generate"])
SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-40, -1e-30, 88.7, 88.8, -87.4, -103, -200, 3e38, -3e38])


def opened(model, threads=1, fused=True, stage="forward"):
    model = load_model(model)
    for node in model.graph:
        node.metadata_props.setdefault("namespace", stage)
    ir.passes.common.ShapeInferencePass()(model)
    return Session(model, Cpu(), threads=threads, fused=fused)


def operators(session):
    return [node.op_type for node in session.model.graph if node.op_type != "Constant"]


def declared(arrays):
    """Inputs in ONNX text, with every size dynamic."""
    kinds = {"float32": "float", "float64": "double"}
    return ", ".join(
        f"{kinds.get(a.dtype.name, a.dtype.name)}[{','.join('?' * a.ndim)}] {name}".replace("[]", "")
        for name, a in arrays.items()
    )


def compare(model, inputs, kernel, rtol=1e-5, atol=1e-5, stage="forward"):
    """Returns the operators that ran."""
    sessions = [opened(model, n, n > 0, stage) for n in (0, 1, 3)]
    assert kernel in operators(sessions[1])
    expected, alone, threaded = (session.runtime.run(None, inputs) for session in sessions)
    for value, wanted, first, second in zip(sessions[1].model.graph.outputs, expected, alone, threaded, strict=True):
        assert_allclose(
            first, wanted, rtol, atol * max(1, np.abs(wanted[np.isfinite(wanted)]).max(initial=0)), strict=True
        )
        if value.producer().op_type == kernel:
            assert_array_equal(first, second)
    return operators(sessions[1])


def with_gradients(node, arrays, **constants):
    """The node's output against random targets, and the gradient of each float input."""
    signature = declared(arrays)
    signature = signature.replace(f"[{','.join('?' * arrays['w'].ndim)}] w", f"{list(arrays['w'].shape)} w")
    body = f"{'' if 'y = ' in node else 'y = '}{node} bent = Sin(y) wide = Cast<to=11>(bent)"
    body += " sum = ReduceSum<keepdims=0>(wide) loss = Cast<to=1>(sum)"  # the runtime's float32 sum drifts by 6e-5
    return ortclip.gradients(parse(f"g ({signature}) => (float loss) {{ {body} }}", **constants), wrt="*")

"""ONNX Runtime's adapters: a file of tensors that override inputs of a base model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.finetune.lora_branches import attach, detach
from ortclip.frontends.ort_training.checkpoint_writer import FlatWriter
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import FLOAT

SUFFIX = ".onnx_adapter"
_IDENTIFIER, _FORMAT_VERSION, _ALIGNMENT = b"TORT", 1, 8


def take_adapters_out(model: ir.Model) -> dict[str, Array]:
    """Makes the model a base: each factor is an optional input of any rank, and zero by default. Returns them."""
    adapters, factors = detach(model), {}
    op = Editor(model)
    for adapter in adapters:
        mark = attach(op, adapter, for_good=True)
        for name, rank_axis in ((mark.a, 0), (mark.b, 1)):
            value = model.graph.initializers[name]
            assert value.const_value is not None
            factors[name] = array = value.const_value.numpy()
            value.const_value = ir.Tensor(np.zeros_like(array.take([0], rank_axis)), name=name)
            value.shape = ir.Shape([None if axis == rank_axis else size for axis, size in enumerate(array.shape)])
            model.graph.inputs.append(value)
    return factors


def write_runtime_adapter(path: Path, factors: Mapping[str, Array]) -> None:
    """The runtime has a writer too, but exporting needs no runtime. Slots are those of its adapter_schema.fbs."""
    out, parameters = FlatWriter(), []
    for name, array in factors.items():
        text, dims = out.text(name), out.builder.CreateNumpyVector(np.array(array.shape, "<i8"))
        out.builder.Prep(_ALIGNMENT, array.nbytes)
        data = out.builder.CreateByteVector(array.astype("<f4").tobytes())
        parameters.append(out.table(text, dims, ("Int32", int(FLOAT)), data))
    root = out.table(("Int32", _FORMAT_VERSION), None, None, out.vector(parameters))
    out.builder.Finish(root, _IDENTIFIER)
    path.write_bytes(out.builder.Output())

"""ONNX Runtime's adapters: a file of tensors that override inputs of a base model."""

from collections.abc import Mapping
from pathlib import Path

import flatbuffers
import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.finetune.lora_branches import attach, detach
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
    out, parameters = flatbuffers.Builder(), []
    for name, array in factors.items():
        text, dims = out.CreateString(name), out.CreateNumpyVector(np.array(array.shape, "<i8"))
        out.Prep(_ALIGNMENT, array.nbytes)
        data = out.CreateByteVector(array.astype("<f4").tobytes())
        out.StartObject(4)
        for slot, offset in ((0, text), (1, dims), (3, data)):
            out.PrependUOffsetTRelativeSlot(slot, offset, 0)
        out.PrependInt32Slot(2, int(FLOAT), 0)
        parameters.append(out.EndObject())
    out.StartVector(4, len(parameters), 4)
    for offset in reversed(parameters):
        out.PrependUOffsetTRelative(offset)
    vector = out.EndVector()
    out.StartObject(4)
    out.PrependInt32Slot(0, _FORMAT_VERSION, 0)
    out.PrependUOffsetTRelativeSlot(3, vector, 0)
    out.Finish(out.EndObject(), _IDENTIFIER)
    path.write_bytes(out.Output())

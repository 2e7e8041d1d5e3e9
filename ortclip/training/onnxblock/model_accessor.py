"""The model to which blocks append. It stays a ModelProto, because users' blocks edit it as one."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import onnx

from ortclip import validate
from ortclip.errors import Error
from ortclip.frontends.ort_training.operators import MICROSOFT
from ortclip.graph.builder import OPSET
from ortclip.transforms.assembly import IR_VERSION


@dataclass(frozen=True)
class ModelAccessor:
    model: onnx.ModelProto


_CURRENT: ContextVar[ModelAccessor | None] = ContextVar("base", default=None)


@contextmanager
def base(model: onnx.ModelProto, model_path: str | None = None) -> Iterator[ModelAccessor]:
    """Blocks that are called inside it append to a copy of the model."""
    validate.instance("model", model, onnx.ModelProto)
    token = _CURRENT.set(accessor := ModelAccessor(copy.deepcopy(model)))
    try:
        yield accessor
    finally:
        _CURRENT.reset(token)


def empty_base(opset_version: int | None = None) -> AbstractContextManager[ModelAccessor]:
    opsets = [onnx.helper.make_opsetid("", opset_version or OPSET), onnx.helper.make_opsetid(MICROSOFT, 1)]
    return base(onnx.ModelProto(ir_version=IR_VERSION, graph=onnx.GraphProto(name="graph"), opset_import=opsets))


def current_model() -> onnx.ModelProto:
    if (accessor := _CURRENT.get()) is None:
        raise Error("A block needs a model to append to. Call it inside `with onnxblock.base(model):`.")
    return accessor.model

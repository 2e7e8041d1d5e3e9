"""The outermost blocks, which turn what was built into finished models."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.frontends.ort_training.artifacts import ACCUMULATOR, BUFFER, attach_forward_pass
from ortclip.frontends.ort_training.operators import MICROSOFT
from ortclip.graph.editor import Editor
from ortclip.graph.io import load_model, to_proto
from ortclip.graph.modes import switch_to_inference
from ortclip.training.gradients import differentiated
from ortclip.training.onnxblock.blocks import Block, described
from ortclip.transforms.assembly import IR_VERSION

_T = TypeVar("_T")
Parameters = tuple[list[onnx.TensorProto], list[onnx.TensorProto]]


class ForwardBlock(Block):
    """What its `build` returns becomes the model's outputs."""

    _model: onnx.ModelProto | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = super().__call__(*args, **kwargs)
        _set_outputs(self.base, results)
        self._model = self.base
        return results

    def to_model_proto(self) -> onnx.ModelProto:
        return _built(self._model)


class TrainingBlock(Block):
    """The first value that its `build` returns is the loss."""

    def __init__(self) -> None:
        super().__init__()
        self._trains: dict[str, bool] = {}
        self._parameters: Parameters | None = None
        self._models: tuple[onnx.ModelProto, onnx.ModelProto] | None = None

    def requires_grad(self, argument_name: str, value: bool = True) -> None:
        self._trains[argument_name] = bool(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = super().__call__(*args, **kwargs)
        _set_outputs(self.base, results)
        stored = {tensor.name: tensor for tensor in self.base.graph.initializer if tensor.name in self._trains}
        if unknown := [name for name, trains in self._trains.items() if trains and name not in stored]:
            raise Error(f"requires_grad: the model has no initializer named {listing(unknown)}.")
        trainable = [name for name in stored if self._trains[name]]
        if not trainable:
            raise Error("Nothing would train. Name the parameters in requires_grad.")
        self._parameters = [stored[name] for name in trainable], [x for n, x in stored.items() if not self._trains[n]]

        forward = load_model(self.base)
        forward.ir_version = min(forward.ir_version, IR_VERSION)
        parameters = [forward.graph.initializers.pop(name) for name in stored]
        for value in parameters:
            value.const_value = None
        forward.graph.inputs[:] = [*(x for x in forward.graph.inputs if x not in parameters), *parameters]
        training = _training_model(forward, trainable)
        switch_to_inference(forward)
        self._models = to_proto(training), to_proto(forward)
        return results

    def parameters(self) -> Parameters:
        """The trainable ones, and the frozen ones."""
        return _built(self._parameters)

    def to_model_proto(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The training model, and the eval model."""
        return _built(self._models)


def _training_model(forward: ir.Model, trainable: Sequence[str]) -> ir.Model:
    """The model with a backward pass in standard operators. Only its accumulators need the training runtime."""
    found = differentiated(forward, trainable)
    model, op = found.model, Editor(found.model)
    model.opset_imports[MICROSOFT] = 1
    values, count = ir.convenience.create_value_mapping(model.graph), len(forward.graph.outputs)
    del model.graph.outputs[count:]
    buffers = [
        op.input(name + BUFFER, values[name].dtype or ir.DataType.FLOAT, values[name].shape) for name in trainable
    ]
    reset = op.input("lazy_reset_grad", ir.DataType.BOOL, [1])
    written = [(name, buffer, found.gradients[name], reset) for name, buffer in zip(trainable, buffers, strict=True)]
    # An accumulator that always overwrites is how a graph changes a running statistic in place.
    for name, new in found.statistics.items():
        written.append((name, values[name], new, op.initializer("overwrite", np.array([True]))))
    for name, target, new, overwrites in written:
        done = ir.val(f"{name}_grad.accumulation.out", ir.DataType.BOOL, ir.Shape([1]))
        model.graph.append(ir.Node(MICROSOFT, ACCUMULATOR, [target, values[new], overwrites], outputs=[done]))
        model.graph.outputs.append(done)
    attach_forward_pass(model, forward)
    return model


def _set_outputs(model: onnx.ModelProto, names: str | Sequence[str]) -> None:
    outputs = [described(name) for name in dict.fromkeys([names] if isinstance(names, str) else names)]
    del model.graph.output[:]
    model.graph.output.extend(outputs)


def _built(result: _T | None) -> _T:
    if result is None:
        raise Error("The block has built nothing yet. Call it first, inside `with onnxblock.base(model):`.")
    return result

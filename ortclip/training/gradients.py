"""Differentiates a forward pass whose parameters are inputs, and whose first output is its loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.autodiff import Lower, backward
from ortclip.autodiff.gradient_types import widened
from ortclip.errors import Error
from ortclip.frontends.ort_training.operators import ignore_labels
from ortclip.graph import shapes
from ortclip.graph.builder import Builder, declared_dims
from ortclip.graph.modes import for_training, normalizes_by_batch
from ortclip.graph.replay import Inputs
from ortclip.graph.tensor import FLOAT, Tensor
from ortclip.transforms.assembly import finished_model


@dataclass
class Differentiated:
    # Its outputs are the forward pass's own, then the gradients, then the statistics.
    model: ir.Model
    # The names of those outputs, by parameter.
    gradients: dict[str, str]
    statistics: dict[str, str]


class _LowerWithStatistics(Lower):
    def __init__(self, op: Builder, bound: dict[ir.Value, Tensor]) -> None:
        super().__init__(op, bound)
        self.statistics: dict[ir.Value, Tensor] = {}

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        if not normalizes_by_batch(node):
            return super().apply(node, inputs)
        node.attributes["biased"] = ir.AttrInt64("biased", 1)  # as in that runtime's CPU kernel
        results = super().apply(node, inputs)
        for running, new in zip(node.inputs[3:], results[1:], strict=False):
            if running is not None and running.is_graph_input():
                self.statistics[running] = self.bound[running] = new
        return results


def differentiated(forward: ir.Model, trainable: Sequence[str]) -> Differentiated:
    ignore_labels(modern := for_training(forward, None))
    graph, op = modern.graph, Builder("training_model", modern.opset_imports[""])
    op.graph.opset_imports.update(modern.opset_imports)
    given = [x for x in graph.inputs if not x.is_initializer()]
    inputs = {x.name or "": op.input(x.name or "", x.dtype or FLOAT, declared_dims(x)) for x in given}
    lower = _LowerWithStatistics(op, {x: widened(op, inputs[x.name or ""]) for x in given})
    results = lower.inline(graph)
    if not (loss := results[0]).is_float:
        raise Error(f"The first output, {graph.outputs[0].name!r}, is the loss, so it must hold floats.")
    seed = op.cast(op.initializer(op.unused_name("loss_seed"), ir.tensor(np.float32(1))), loss.dtype)
    found = backward(op, {loss: shapes.expand_like(op, seed, loss)}, [inputs[name] for name in trainable])

    def output(wish: str, x: Tensor, dtype: ir.DataType | None) -> str:
        return op.output(wish, op.Identity(op.cast(x, dtype or x.dtype))).name

    for declared, result in zip(graph.outputs, results, strict=True):
        output(declared.name or "", result, declared.dtype)
    pairs = zip(trainable, found, strict=True)
    gradients = {name: output(op.unused_name(f"{name}_grad"), dx, inputs[name].dtype) for name, dx in pairs}
    statistics = {
        x.name or "": output(op.unused_name(f"{x.name}_new"), y, x.dtype) for x, y in lower.statistics.items()
    }
    return Differentiated(finished_model(op, modern.opset_imports), gradients, statistics)

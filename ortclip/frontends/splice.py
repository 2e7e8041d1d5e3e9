"""Adds nodes to a user's model, at the model's own opset and under names that it does not use."""

import zlib
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.files import Array

# The opset from which each operator takes its axes as an input.
_AXES_AS_INPUT = {"ReduceMean": 18, "ReduceSum": 13, "Unsqueeze": 13}


class Splice:
    def __init__(self, model: ir.Model) -> None:
        model.ir_version = max(model.ir_version, 4)  # from here on, initializers need not be inputs
        self.opset = model.opset_imports.setdefault("", 20)
        self.prefix = ""
        self._graph = model.graph
        self._taken = {*ir.convenience.create_value_mapping(model.graph), *(n.name for n in model.graph.all_nodes())}
        self._pending: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=self.unused(f"{self.prefix}/{op_type}"))
        node.outputs[0].name = self.unused(f"{node.name}_output")
        self._pending.append(node)
        return node.outputs[0]

    def along(self, op_type: str, x: ir.Value, axes: list[int], **attributes: Any) -> ir.Value:
        if self.opset < _AXES_AS_INPUT[op_type]:
            return self(op_type, x, axes=axes, **attributes)
        return self(op_type, x, self.constant(np.array(axes, np.int64)), **attributes)

    def constant(self, data: Array | np.generic) -> ir.Value:
        return self("Constant", value=ir.Tensor(np.asarray(data)))

    def initializer(self, name: str, data: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=self.unused(name), const_value=data, type=ir.TensorType(data.dtype))
        value.shape = ir.Shape(data.shape.numpy())
        self._graph.register_initializer(value)
        return value

    def unused(self, name: str) -> str:
        candidate, count = name, 0
        while candidate in self._taken:
            count += 1
            candidate = f"{name}_{count}"
        self._taken.add(candidate)
        return candidate

    def take(self) -> list[ir.Node]:
        """The nodes made since the last call, for the caller to place."""
        nodes, self._pending = self._pending, []
        return nodes


def linear_init(name: str, seed: int, shape: tuple[int, ...], fan_in: int) -> ir.TensorProtocol:
    """Uniform within 1/√fan_in, as PyTorch's Linear. The draw depends on the name and the seed alone."""
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return ir.Tensor((2 * random.random(shape, np.float32) - 1) / np.float32(max(fan_in, 1) ** 0.5))

"""A finished graph as the calls that the planner's finders read, without the cost of replaying it."""

from collections.abc import Iterable

import onnx_ir as ir

from ortclip.fusion.canonical.trace import Trace
from ortclip.graph.constant_propagation import MOST_ELEMENTS
from ortclip.graph.dataflow import reads
from ortclip.graph.dims import symbol
from ortclip.graph.tensor import Call, Tensor
from ortclip.graph.traits import SHAPE_READERS, constant_of

_ANY_SIZE = symbol()


class Declared(Trace):
    """Sizes are those that the graph declares, and all unknown ones pass for equal.

    So what is found here suits only a kernel that checks its operands' sizes. Readers of shapes are left out.
    """

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__("declared", graph.opset_imports[""])
        self._tensors: dict[ir.Value, Tensor] = {}
        for node in (node for node in graph if node.op_type not in SHAPE_READERS):
            inputs = tuple(None if value is None else self._of(value) for value in node.inputs)
            captures = tuple(self._of(value) for value in reads(node) if value not in node.inputs)
            settings = {name: attribute.value for name, attribute in node.attributes.items()}
            self.calls.append(call := Call(node, inputs, tuple(map(self._of, node.outputs)), settings, captures))
            for y in call.outputs:
                y.producer = call
            for axes in inputs[1:] if node.op_type == "ReduceSum" else ():
                if axes is not None:
                    axes.contents = constant_of(axes.value, MOST_ELEMENTS)

    def _of(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            dims = None if value.shape is None else tuple(d if isinstance(d, int) else _ANY_SIZE for d in value.shape)
            self._tensors[value] = Tensor(self, value, value.dtype or ir.DataType.UNDEFINED, dims)
        return self._tensors[value]

    def knows(self, dims: Iterable[object]) -> bool:
        return True

    def is_reshape(self, x: Tensor) -> bool:
        return False

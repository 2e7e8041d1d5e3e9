"""Autocast: matmuls and convolutions run in 16 bits, and everything that could lose range or digits in float32.

Only listed operators are narrowed. So sums, norms, softmax and attention masks are float32 by construction.
"""

from collections import Counter
from collections.abc import Collection, Sequence

import onnx_ir as ir

from ortclip.graph.builder import Builder
from ortclip.graph.dataflow import ancestors
from ortclip.graph.inference import find_schema
from ortclip.graph.replay import Inputs
from ortclip.graph.tensor import FLOAT, Tensor, qualified_name
from ortclip.graph.traits import MATMULS, RESHAPES, SHAPE_READERS
from ortclip.transforms.forward import Rebuild
from ortclip.transforms.gather_pushdown import EXACT, pick_early

PRECISIONS = {"fp32": FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}

# These round nothing, forwards or backwards, so a 16-bit tensor may pass through as it is.
_EXACT = SHAPE_READERS | RESHAPES - {"Identity"} | {"Transpose", "Slice", "Split", "Concat", "Relu"}


def own_precision(model: ir.Model) -> str:
    """The precision in which most of the model's weights are stored."""
    sizes: Counter[ir.DataType] = Counter()
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            sizes[value.const_value.dtype] += value.const_value.size
    return max(PRECISIONS, key=lambda name: sizes[PRECISIONS[name]])


def replay_lowered(
    op: Builder,
    lowered: Builder,
    bound: dict[ir.Value, Tensor],
    results: Sequence[Tensor],
    precision: str,
    keep: Collection[str],
    *,
    trusts_sizes: bool = False,
) -> "Autocast":
    """The passes between lowering and differentiating. They use `lowered` up, and leave its `results` in `op`."""
    pick_early(lowered, results)
    needed = ancestors(x.value for x in results)
    autocast = Autocast(op, bound, precision, keep, trusts_sizes=trusts_sizes)
    autocast.run(node for node in lowered.graph if node in needed)
    for name, function in lowered.functions.items():
        op.functions.setdefault(name, function)
    return autocast


class Autocast(Rebuild):
    """Replays a float32 graph that the builder made. Nodes in the namespaces of `keep` stay float32."""

    def __init__(
        self, op: Builder, bound: dict[ir.Value, Tensor], precision: str, keep: Collection[str], *, trusts_sizes: bool
    ) -> None:
        super().__init__(op, bound, trusts_sizes=trusts_sizes)
        self._narrow, self._keep = PRECISIONS[precision], keep

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        operator = qualified_name(node)
        floats = {x.dtype for x in inputs if x is not None and x.is_float}
        is_exact = operator == "Cast" or EXACT in node.outputs[0].meta or (operator in _EXACT and len(floats) < 2)
        is_narrow = self._is_narrowed(node) or (operator == "Relu" and self._feeds_convolution(node))
        if self._narrow == FLOAT or (is_exact and not (is_narrow and operator == "Relu")):
            return self.copy(node, inputs)
        # The standard has no bfloat16 convolution before opset 22. A float32 one between casts has its numbers.
        is_emulated = is_narrow and not self._allows_narrow(operator)
        with self.op.scope("cast/" + self.namespace(node).removeprefix("forward/")):
            for dtype in (self._narrow, FLOAT) if is_emulated else (self._narrow if is_narrow else FLOAT,):
                inputs = [None if x is None else self._cast(x, dtype) for x in inputs]
        return [self._cast(y, self._narrow) if is_emulated else y for y in self.copy(node, inputs)]

    def leaving(self, value: ir.Value, tensor: Tensor) -> Tensor:
        return self._cast(tensor, FLOAT) if value.dtype == FLOAT else tensor

    def _cast(self, x: Tensor, dtype: ir.DataType) -> Tensor:
        # Each reader gets a cast of its own, so that the gradients of a shared tensor are summed in float32.
        return self.op.cast(x, dtype) if x.dtype in (FLOAT, self._narrow) and not x.is_sequence else x

    def _is_narrowed(self, node: ir.Node) -> bool:
        return qualified_name(node) in MATMULS and self.namespace(node) not in self._keep

    def _feeds_convolution(self, node: ir.Node) -> bool:
        """Whether a convolution rounds this activation anyway. If all readers take that, a residual has one type."""
        matmuls = (reader for reader in node.outputs[0].consumers() if qualified_name(reader) in MATMULS)
        if any(self.namespace(other) in self._keep for other in (node, *matmuls)):
            return False
        return any(
            reader.op_type == "Conv" or self._feeds_convolution(reader)
            for reader in node.outputs[0].consumers()
            if reader.op_type in ("Conv", "MaxPool") and reader.inputs[0] is node.outputs[0]
        )

    def _allows_narrow(self, operator: str) -> bool:
        schema = find_schema(operator, self.op.opset)
        wanted = f"tensor({self._narrow.name.lower()})"
        return schema is not None and wanted in schema.type_constraints[0].allowed_type_strs

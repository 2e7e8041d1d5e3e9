"""Replays a model as primitives that have gradient rules, with 16-bit floats widened to float32.

Narrowing is left to the precision pass, so a float16 export is treated exactly like a float32 one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.autodiff.gradient_types import widened
from ortclip.autodiff.registry import LOWERINGS
from ortclip.autodiff.rules.sequences import elements_of
from ortclip.graph.builder import Builder
from ortclip.graph.idioms import restated
from ortclip.graph.inference import Inferred
from ortclip.graph.replay import OBSTACLE, Inputs, Replay, output_count
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Operand, Tensor, Unsupported, qualified_name


class Lower(Replay):
    def initializer(self, name: str, data: ir.TensorProtocol) -> Tensor:
        return widened(self._root, super().initializer(name, data))

    def apply(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor]:
        operator = qualified_name(node)
        if operator == "If" and inputs[0] is not None and (condition := inputs[0].constant) is not None:
            return self.inline(node.attributes["then_branch" if condition.item() else "else_branch"].as_graph())
        if operator == "SequenceMap" and (unrolled := self._unrolled(node, inputs)) is not None:
            return unrolled
        if (whole := restated(self.op, operator, [x for x in inputs if x is not None])) is not None:
            return [whole]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        obstacle = None
        try:
            if (lowered := _lowered(self.op, operator, inputs, attributes, output_count(node))) is not None:
                return lowered
        except Unsupported as error:
            obstacle = str(error)  # harmless unless a gradient must pass through this node
        results = self.copy(node, inputs, **_widened_attributes(attributes))
        if obstacle and results[0].producer is not None:
            results[0].producer.node.meta[OBSTACLE] = obstacle
        return [widened(self.op, tensor) for tensor in results]

    def _unrolled(self, node: ir.Node, inputs: Inputs) -> Sequence[Tensor] | None:
        """SequenceMap's body once for each element, if those are known."""
        given = [x for x in inputs if x is not None]
        count = len(elements_of(given[0]) or ())
        columns = [elements_of(x) or [] if x.is_sequence else [x] * count for x in given]
        if not count or any(len(column) != count for column in columns):
            return None
        body, rows = node.attributes["body"].as_graph(), []
        for row in zip(*columns, strict=True):
            self.bound.update(zip(body.inputs, row, strict=True))
            rows.append(self.inline(body))
        return [self.op.SequenceConstruct(*column) for column in zip(*rows, strict=True)]


def _widened_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {name: FLOAT for name in ("to", "dtype") if attributes.get(name) in HALF_TYPES}
    if getattr(attributes.get("value"), "dtype", None) in HALF_TYPES:
        changes["value"] = ir.Tensor(attributes["value"].numpy().astype(np.float32))
    return changes


def _lowered(
    op: Builder, operator: str, inputs: Inputs, attributes: Mapping[str, Any], outputs: int
) -> tuple[Tensor, ...] | None:
    if (rule := LOWERINGS.get(operator)) is None:
        return None
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    keywords = rule.keywords(operator, op.opset, attributes, outputs=outputs, operator=operator)

    def lower_again(
        inner: str, operands: Sequence[Operand], given: Mapping[str, Any], count: int | Sequence[Inferred]
    ) -> tuple[Tensor, ...] | None:
        if inner == operator or inner not in LOWERINGS or not isinstance(count, int):
            return None
        return _lowered(op, inner, op.as_tensors(inner, operands), given, count)

    with op.intercepted(lower_again):
        results = rule(op, *inputs, **keywords)
    return (results,) if isinstance(results, Tensor) else None if results is None else tuple(results)

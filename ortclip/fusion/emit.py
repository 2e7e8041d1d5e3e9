"""Writes the graph that a plan describes: a custom operator for each region, and a copy of each node that is left."""

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.fusion.canonical.intrinsics import spell_out
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import OVERWRITES, Region
from ortclip.graph.functions import DOMAIN


def emitted(plan: Plan, like: ir.Model) -> ir.Model:
    """Values keep their names. Building anew takes time in proportion to the result, which editing would not."""
    emitter = _Emitter(plan)
    graph = emitter.graph(plan)
    for value in emitter.constants.values():
        graph.register_initializer(value)
    graph.opset_imports.update({**like.opset_imports, DOMAIN: 1})
    model = ir.Model(graph, ir_version=like.ir_version, metadata_props=dict(like.metadata_props))
    spell_out(model)
    return model


class _Emitter:
    def __init__(self, plan: Plan) -> None:
        self._trace = plan.trace
        self._copies: dict[ir.Value, ir.Value] = {}
        self.constants: dict[object, ir.Value] = {}

    def graph(self, plan: Plan) -> ir.Graph:
        old = plan.op.graph
        inputs = list(map(self._defined, old.inputs))
        nodes = [self._kernel(x) if isinstance(x, Region) else self._node(x, plan) for x in plan.units()]
        return ir.Graph(inputs, list(map(self._read, old.outputs)), nodes=nodes, name=old.name)

    def _node(self, node: ir.Node, plan: Plan) -> ir.Node:
        attributes = dict(node.attributes)
        for name in (name for name in attributes if attributes[name].type == ir.AttributeType.GRAPH):
            attributes[name] = ir.AttrGraph(name, self.graph(plan.inner[attributes[name].as_graph()]))
        inputs = [None if x is None else self._read(x) for x in node.inputs]
        outputs, marks = list(map(self._defined, node.outputs)), dict(node.metadata_props)
        return ir.Node(
            node.domain,
            node.op_type,
            inputs,
            attributes.values(),
            outputs=outputs,
            name=node.name,
            metadata_props=marks,
        )

    def _kernel(self, region: Region) -> ir.Node:
        last = region.nodes[-1]
        name, marks = f"{region.outputs[0].name}/{region.kernel}", dict(last.metadata_props)
        inputs = [self._read(x) if isinstance(x, ir.Value) else self._constant(x) for x in region.operands()]
        outputs = list(map(self._defined, (*region.outputs, *region.extras)))
        for index in range(len(region.outputs), len(outputs)):
            outputs[index].name = f"{name}:{index}"
        for new, old in region.overwrites.items():
            self._copies[new].metadata_props[OVERWRITES] = old.name or ""
        return ir.Node(DOMAIN, region.kernel, inputs, outputs=outputs, name=name, metadata_props=marks)

    def _defined(self, old: ir.Value) -> ir.Value:
        self._copies[old] = new = ir.Value(name=old.name, type=old.type, shape=old.shape, const_value=old.const_value)
        return new

    def _read(self, old: ir.Value) -> ir.Value:
        if old not in self._copies:
            assert old.is_initializer()
            self.constants[old] = self._defined(old)
        return self._copies[old]

    def _constant(self, data: Array | list[int]) -> ir.Value:
        """Layers share their settings, since the runtime's time to load grows faster than their number."""
        key = tuple(data) if isinstance(data, list) else (data.dtype, data.shape, data.tobytes())
        if key not in self.constants:
            name = self._trace.unused_name(f"fused/settings/{len(self.constants)}")
            tensor = ir.tensor(np.array(data, np.int64 if isinstance(data, list) else None), name=name)
            self.constants[key] = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        return self.constants[key]

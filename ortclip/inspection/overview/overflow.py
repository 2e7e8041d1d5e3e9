"""Runs a step on data: where a value first stops being finite, and which gradients are too small for float16."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.format.signature import LOSS_SCALE, NEXT
from ortclip.fusion.regions import place_of
from ortclip.graph.dataflow import reads
from ortclip.graph.editor import Editor, redirect
from ortclip.graph.replay import label
from ortclip.graph.tensor import DOUBLE, FLOAT, FLOAT_TYPES, HALF_TYPES, INT64
from ortclip.graph.traits import SHAPE_READERS
from ortclip.inspection.probe import Batch, Probe, batch_inputs, batches
from ortclip.inspection.step_stages import layer_of, stage_of
from ortclip.inspection.subject import Subject
from ortclip.inspection.tensors import type_name
from ortclip.inspection.wording import operator_of
from ortclip.iterables import reachable

# Float16 rounds the first to zero, keeps fewer digits below the second, and rounds the third to infinity.
_ROUNDS_TO_ZERO, _SMALLEST_NORMAL, _ROUNDS_TO_INFINITY = 2.0**-25, 2.0**-14, 65520.0


@dataclass(frozen=True)
class NonFinite:
    # "NaN" or "inf", and the value that holds it.
    found: str
    value: str
    type: str
    # "data", "state" or "weight" if it came in so. Else the stage, and the node of the step.
    stage: str
    node: str | None
    operator: str | None
    # The model's own node that it belongs to.
    layer: str | None
    # The first row of the batch.
    row: int


@dataclass(frozen=True)
class Underflow:
    """Shares of the gradient's elements that are not zero in float32."""

    name: str
    # "layer" for the gradients that a node of the model passes back, or "parameter".
    kind: str
    elements: int
    zero: float
    subnormal: float
    overflow: float


@dataclass(frozen=True)
class NumericsReport:
    loss_scale: float
    batches: int
    non_finite: NonFinite | None
    underflow: list[Underflow]


def try_on(step: Subject, data: Batch, size: int) -> NumericsReport:
    """Every batch starts from the same state. Underflow is measured on the batch that fails, or else on the first."""
    watch, count, first, fault = _Watch(step), 0, dict[str, Array](), None
    for row, batch in batches(data, batch_inputs(step), size):
        count, fault = count + 1, watch.first_fault(batch, row)
        first = batch if fault or not first else first
        if fault:
            break
    del watch  # one session at a time
    scale = step.state[LOSS_SCALE].numpy().item() if LOSS_SCALE in step.state else 1.0
    return NumericsReport(scale, count, fault, _underflow(step, first))


def _is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in FLOAT_TYPES


def _count(op: Editor, condition: ir.Value) -> ir.Value:
    return op.ReduceSum(op.Cast(condition, to=int(INT64)), keepdims=0)


class _Watch:
    """Counts inside the graph, so that the runtime need not keep every value."""

    def __init__(self, step: Subject) -> None:
        model = step.model.clone()
        graph, self.signature = model.graph, step.step
        values = (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs))
        self._values = [value for value in dict.fromkeys(values) if _is_float(value)]
        names, cut = {value.name: value for value in self._values}, self.signature.cut
        self._types = {value: (value.name or "", type_name(value.dtype)) for value in self._values}
        gradients = (name for _, name in self.signature.cut.every_gradient())
        ends = [cut.loss, *cut.statistics.values(), *gradients, "grad_norm"]
        self._ends = [names[name] for name in (*ends, *(p + NEXT for p in self.signature.parameters)) if name in names]
        self._nodes = {value: value.producer() for value in self._values}
        self._sources = {y: [*reads(n)] if n and n.op_type not in SHAPE_READERS else [] for y, n in self._nodes.items()}
        op, counts = Editor(model), []
        for value in self._values:
            wide = value if value.dtype in (FLOAT, DOUBLE) else op.Cast(value, to=int(FLOAT))
            counts += [_count(op, op.IsNaN(wide)), _count(op, op.IsInf(wide))]
        self._probe = Probe(step, model, counts)

    def first_fault(self, batch: Mapping[str, Array], row: int) -> NonFinite | None:
        """Only what spoils the loss, a gradient or a weight counts. An attention mask may hold -inf by design."""
        counts = np.reshape(self._probe.run(batch), (-1, 2))
        found = zip(self._values, counts, strict=True)
        bad = {value: "NaN" if nans else "inf" for value, (nans, infs) in found if nans or infs}
        traced = set(reachable(bad.keys() & self._ends, lambda value: bad.keys() & self._sources[value]))
        by_design: set[ir.Value] = set()
        for value in (value for value in self._values if value in bad):
            node = self._nodes[value]
            constant = node is not None and node.op_type in ("Constant", "ConstantOfShape")
            if constant or (bad[value] == "inf" and (value.is_initializer() or by_design & set(self._sources[value]))):
                by_design.add(value)
        culprits = [value for value in self._values if value in traced]
        culprit = next((value for value in culprits if value not in by_design), next(iter(culprits), None))
        return None if culprit is None else self._described(culprit, bad[culprit], row)

    def _described(self, value: ir.Value, found: str, row: int) -> NonFinite:
        if (node := self._nodes[value]) is None:
            origin = "data" if value.name in self.signature.batch else "weight" if value.is_initializer() else "state"
            return NonFinite(found, *self._types[value], origin, None, None, None, row)
        stage = stage_of(node)
        layer = layer_of(node) if stage in ("forward", "cast", "backward", "loss", "optimizer") else None
        return NonFinite(found, *self._types[value], stage, label(node), operator_of(node), layer, row)


def _underflow(step: Subject, batch: Mapping[str, Array]) -> list[Underflow]:
    """What float16 would lose, measured in float32, since a flushed gradient looks like a true zero."""
    model = step.model.clone()
    _widen(model)
    op, watched = Editor(model), _gradients(step, model.graph)
    zero, tiny, normal, huge = (
        op.constant(np.float32(x)) for x in (0, _ROUNDS_TO_ZERO, _SMALLEST_NORMAL, _ROUNDS_TO_INFINITY)
    )
    counts = []
    for _, value in watched:
        size = op.Abs(op.Cast(value, to=int(FLOAT)))
        tests = ((op.Greater, zero), (op.Greater, tiny), (op.GreaterOrEqual, normal), (op.GreaterOrEqual, huge))
        counts += [_count(op, test(size, bound)) for test, bound in tests]
    totals: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros(4, np.int64))
    for (key, _), found in zip(watched, np.reshape(Probe(step, model, counts).run(batch), (-1, 4)), strict=True):
        totals[key] += found
    return [
        Underflow(*key, nonzero, (nonzero - alive) / nonzero, (alive - whole) / nonzero, large / nonzero)
        for key, (nonzero, alive, whole, large) in ((key, found.tolist()) for key, found in totals.items())
        if nonzero
    ]


def _gradients(step: Subject, graph: ir.Graph) -> Sequence[tuple[tuple[str, str], ir.Value]]:
    """What each layer hands to another, and each parameter's gradient."""
    parameters = {value: name for name, value in step.step.cut.every_gradient()}
    scaled = {value for value in graph.inputs if value.name == LOSS_SCALE}
    found = [((parameters[x.name], "parameter"), x) for x in graph.inputs if x.name in parameters]
    for node in graph:
        no_gradient = node.op_type in SHAPE_READERS or place_of(node).startswith("backward/recompute/")
        if no_gradient or (scaled and scaled.isdisjoint(reads(node))):
            continue
        for value in node.outputs:
            if scaled:
                scaled.add(value)
            if value.name in parameters:
                found.append(((parameters[value.name], "parameter"), value))
            elif stage_of(node) == "backward" and _is_float(value) and _leaves_layer(value, step.step.parameters):
                found.append(((layer_of(node), "layer"), value))
    return found


def _leaves_layer(value: ir.Value, parameters: Sequence[str]) -> bool:
    layer = layer_of(node) if (node := value.producer()) else None
    return any(layer_of(use.node) != layer for use in value.uses()) and layer not in parameters


def _widen(model: ir.Model) -> None:
    """Turns every 16-bit value into float32."""

    def wide(data: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.Tensor(data.numpy().astype(np.float32), name=data.name)

    main = model.graph
    for graph in (main, *main.subgraphs(), *(g for f in model.functions.values() for g in (f.graph, *f.subgraphs()))):
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.is_ref():
                    continue
                if name in ("to", "dtype") and attribute.value in HALF_TYPES:
                    node.attributes.add(ir.AttrInt64(name, int(FLOAT)))
                elif attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype in HALF_TYPES:
                    node.attributes.add(ir.AttrTensor(name, wide(attribute.as_tensor())))
        inner = (*(() if graph is main else graph.inputs), *graph.initializers.values())
        for value in (*inner, *(value for node in graph for value in node.outputs)):
            if value.dtype in HALF_TYPES:
                is_tensor = isinstance(value.type, ir.TensorType)
                value.type = ir.TensorType(FLOAT) if is_tensor else ir.SequenceType(ir.TensorType(FLOAT))
                value.const_value = value.const_value and wide(value.const_value)
    op = Editor(model)
    for value in (value for value in main.inputs if value.dtype in HALF_TYPES):
        redirect(list(value.uses()), op.view("Cast", value, to=int(FLOAT)))

"""The table of a step's parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortclip.format.signature import NEXT, PREFIX
from ortclip.graph.dataflow import ancestors
from ortclip.graph.tensor import HALF_TYPES
from ortclip.inspection.step_stages import stage_of
from ortclip.inspection.subject import Subject
from ortclip.inspection.tensors import type_name

_READING = ("cast", "forward", "loss")


@dataclass(frozen=True)
class ParameterRow:
    name: str
    shape: list[Any]
    size: int
    trained: bool
    # Why it is frozen.
    reason: str | None
    # The types in which it is stored, and in which the forward pass computes with it.
    stored: str
    precision: str
    # The folders of hyperparameters that its update reads besides the optimizer's own, such as "group0".
    group: str | None


def dims_of(value: ir.Value) -> list[Any]:
    return [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]


def size_of(value: ir.Value) -> int:
    return math.prod(dim for dim in dims_of(value) if isinstance(dim, int))


def parameter_rows(step: Subject) -> Iterator[ParameterRow]:
    signature, graph, inputs = step.step, step.model.graph, step.state_inputs()
    outputs = {value.name: value for value in graph.outputs}
    scalars = {inputs[key] for key in signature.hyperparameters if key in inputs}

    def row(name: str, value: ir.Value, reason: str | None, group: str | None = None) -> ParameterRow:
        types = type_name(value.dtype), _precision(value)
        return ParameterRow(name, dims_of(value), size_of(value), reason is None, reason, *types, group)

    for name in signature.parameters:
        written = [outputs[name + NEXT]] if name + NEXT in outputs else []
        read = {x for node in ancestors(written, lambda n: stage_of(n) != "optimizer") for x in node.inputs} & scalars
        folders = {(x.name or "").removeprefix(PREFIX).rpartition("/")[0] for x in read if x is not None}
        yield row(name, inputs[name], None, ", ".join(sorted(folders - {""})) or None)
    for name in signature.statistics:
        yield row(name, inputs[name], "a running statistic")
    # Small weights that the loss does not need are only in the step's copy of the original model.
    places = {name: graph.initializers.get(signature.initializers.get(name, name)) for name in signature.frozen}
    spare = {} if all(value is not None for value in places.values()) else step.original().graph.initializers
    for name, reason in signature.frozen.items():
        if (value := places[name] or spare.get(name)) is not None:
            yield row(name, value, reason)


def views_of(weight: ir.Value) -> list[ir.Value]:
    """The weight, and what the forward pass and the loss make of it by casting and rearranging alone."""
    views = [weight]
    for value in views:
        for node in (node for node, index in value.uses() if not index and stage_of(node) in _READING):
            views += node.outputs if node.op_type in ("Cast", "Transpose", "Identity", "Reshape") else ()
    return views


def _precision(weight: ir.Value) -> str:
    """A 16-bit value that is widened for the CPU was still rounded."""
    views = views_of(weight)
    return type_name(next((x.dtype for x in views[1:] if x.dtype in HALF_TYPES), views[-1].dtype))

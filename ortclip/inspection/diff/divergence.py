"""Runs two models on the same data, and finds the first paired tensor that differs."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.graph.editor import Editor
from ortclip.graph.replay import label
from ortclip.graph.tensor import FLOAT, HALF_TYPES
from ortclip.graph.traits import RANDOM
from ortclip.inspection.probe import Batch, Probe, batch_inputs, batches
from ortclip.inspection.subject import Subject
from ortclip.inspection.tensors import Data, distance
from ortclip.inspection.wording import operator_of

TOLERANCE = 1e-5


@dataclass(frozen=True)
class Divergence:
    # The tensor's name on each side, and the node that computes it: the second's, unless only that is a step.
    a: str
    b: str
    node: str
    operator: str
    # The first row of the batch in which it differs.
    row: int
    shapes: list[list[int]]
    largest: float | None
    relative: float | None


@dataclass(frozen=True)
class RunComparison:
    tensors: int
    tolerance: float
    first: Divergence | None


def compare_runs(
    a: Subject,
    b: Subject,
    pairs: Sequence[tuple[str, str]],
    inputs: Mapping[str, str],
    data: Batch,
    size: int,
    tolerance: float,
) -> RunComparison:
    """`pairs` names the tensors to compare, in order. `inputs` gives the name in `a` of each renamed input of `b`."""
    models = [_typed(subject.model) for subject in (a, b)]
    left, right = (ir.convenience.create_value_mapping(model.graph, include_subgraphs=False) for model in models)
    watched = [(left[x], right[y]) for x, y in pairs if _is_tensor(left.get(x)) and _is_tensor(right.get(y))]
    for seed, pair in enumerate(watched):
        for node in (value.producer() for value in pair):
            if node is not None and node.op_type in RANDOM and "seed" not in node.attributes:
                node.attributes.add((ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32)("seed", seed))
    probes = [
        Probe(subject, model, _readable(Editor(model), [pair[side] for pair in watched]))
        for side, (subject, model) in enumerate(zip((a, b), models, strict=True))
    ]
    needed = [*batch_inputs(a), *(value for value in batch_inputs(b) if value.name not in inputs)]
    for row, batch in batches(data, needed, size):
        results = probes[0].run(batch), probes[1].run(batch | {new: batch[old] for new, old in inputs.items()})
        for (u, v), x, y in zip(watched, *results, strict=True):
            if not isinstance(x, np.ndarray) or not isinstance(y, np.ndarray):
                continue
            moved = None if x.dtype == object else distance(Data(ir.Tensor(x)), Data(ir.Tensor(y)))
            if moved.relative > (tolerance if x.dtype.kind == "f" else 0) if moved else not np.array_equal(x, y):
                node, shapes = (u if b.signature and not a.signature else v).producer(), [list(x.shape), list(y.shape)]
                names = (u.name or "", v.name or "", label(node) if node else "", operator_of(node) if node else "")
                first = Divergence(*names, row, shapes, *((moved.largest, moved.relative) if moved else (None, None)))
                return RunComparison(len(watched), tolerance, first)
    return RunComparison(len(watched), tolerance, None)


def _typed(model: ir.Model) -> ir.Model:
    """A copy whose inner types are known, as far as they can be."""
    model = model.clone()
    for node in model.graph.all_nodes():
        node.name = label(node)  # rounding names its casts after their node
    if any(value.type is None for node in model.graph for value in node.outputs):
        logger = logging.getLogger(passes.ShapeInferencePass.__module__)
        logger.addHandler(quiet := logging.NullHandler())
        with contextlib.suppress(Exception):  # the runtime will say what is wrong with the model
            model = passes.ShapeInferencePass(strict_mode=False)(model).model
        logger.removeHandler(quiet)
    return model


def _is_tensor(value: ir.Value | None) -> bool:
    return value is not None and bool(value.name) and isinstance(value.type, ir.TensorType | None)


def _readable(op: Editor, values: Sequence[ir.Value]) -> list[ir.Value]:
    def is_narrow(value: ir.Value) -> bool:
        return value.dtype is not None and (value.dtype in HALF_TYPES or value.dtype.name.startswith("FLOAT8"))

    return [op.Cast(value, to=int(FLOAT)) if is_narrow(value) else value for value in values]

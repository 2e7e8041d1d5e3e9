"""Two kernels for cross-entropy and its gradient, which spare two tensors of the logits' size."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.fusion.canonical.trace import maker_of
from ortclip.fusion.patterns.matcher import Match, Pattern, match
from ortclip.fusion.patterns.nodes import is_float32, sizes_of_zeros
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Declined, Region
from ortclip.graph.axes import reduced_axes
from ortclip.graph.dataflow import ancestors
from ortclip.graph.tensor import FLOAT, INT64, Call, Tensor

_SCATTER = ("scatter = ScatterElements", "zeros", "labels", "dy")
_WEIGHTED = ("Mul", "log_p", "weights")
# The gradient of the log-probabilities, and under label smoothing the mean of them that the loss reads too.
_FORMS: list[tuple[Pattern, Pattern | None]] = [
    (_SCATTER, None),
    (("Add", _SCATTER, ("Mul", "d_each", "weights")), ("ReduceMean", _WEIGHTED, "axes")),
    (("Add", _SCATTER, "d_each"), ("ReduceMean", "log_p", "axes")),
]


class CrossEntropy(Region):
    pass


class CrossEntropyGrad(Region):
    """Its third input is the statistics of each row, which the forward kernel keeps."""


@dataclass(frozen=True)
class Likelihood:
    """A LogSoftmax of which a loss reads the labels' share, and perhaps each row's mean; and the logits' gradient."""

    logits: Tensor
    labels: Tensor
    gradient: Tensor
    # The labels' log-probabilities, and under label smoothing the means.
    results: list[Tensor]
    # The gradient of the first. Under smoothing: that of each term in the mean, and the weights of the classes.
    dy: Tensor
    smoothing: list[Tensor]


def likelihood_at(plan: Plan, softmax: Call) -> Likelihood:
    log_p, logits = softmax.outputs[0], softmax.inputs[0]
    assert logits is not None
    if not is_float32(logits.value) or softmax.attributes.get("axis", -1) not in (-1, logits.rank - 1):
        raise Declined("the classes are not float32 numbers along the last axis")
    near = [y for x in _read_from(plan, [log_p]) for y in (x, *_read_from(plan, [x]))]
    for gradient in _read_from(plan, near):
        for form, mean_form in _FORMS:
            pattern = ("Sub", "d", ("Mul", ("p = Exp", "log_p"), ("total = ReduceSum", "d", "sum_axes")))
            if (found := match(pattern, gradient)) and found["log_p"] is log_p and (d := match(form, found["d"])):
                return _checked(plan, logits, gradient, found | d, mean_form, near)
    raise Declined("its gradient is not that of a cross-entropy with class labels")


def _read_from(plan: Plan, tensors: list[Tensor]) -> list[Tensor]:
    return [call.outputs[0] for x in tensors for call in plan.readers[x]]


def _checked(
    plan: Plan, logits: Tensor, gradient: Tensor, found: Match, mean_form: Pattern | None, near: list[Tensor]
) -> Likelihood:
    log_p, labels, scatter = found["log_p"], found["labels"], maker_of(found["scatter"])
    results = [y for y in near if match(("GatherElements", "x", "labels"), y) == {"x": log_p, "labels": labels}]
    axes = {call.attributes.get("axis", 0) % logits.rank for call in (scatter, *map(maker_of, results))}
    is_sound = len(results) == 1 and axes == {logits.rank - 1} and _is_per_row(found["total"])
    is_sound &= sizes_of_zeros(scatter.node) is not None and found["zeros"].known_dims == logits.dims
    if not is_sound or labels.dtype != INT64 or labels.dims[-1] != 1:
        raise Declined("the loss does not read one label in each row")
    smoothing = []
    if mean_form is not None:
        each, weights = found["d_each"], found.get("weights")
        each, weights = (weights, each) if weights is not None and each.rank == 1 else (each, weights)
        means = ((y, match(mean_form, y)) for y in near if _is_per_row(y))
        results += [y for y, own in means if own and {own["log_p"], own.get("weights")} == {log_p, weights}]
        if weights is None and isinstance(classes := logits.dims[-1], int):
            weights = plan.op.constant(np.ones(classes, np.float32))
        rows = (*logits.dims[:-1], 1)
        if (
            len(results) != 2
            or weights is None
            or (each.dims, labels.dims, weights.dims) != (rows, rows, logits.dims[-1:])
        ):
            raise Declined("the loss reads the other classes in another way than label smoothing does")
        smoothing = [each, weights]
    return Likelihood(logits, labels, gradient, results, found["dy"], smoothing)


def _is_per_row(y: Tensor) -> bool:
    call = maker_of(y)
    is_reduction = call.operator in ("ReduceSum", "ReduceMean") and call.attributes.get("keepdims", 1)
    return bool(is_reduction) and reduced_axes(call) == [y.rank - 1]


def cross_entropy(plan: Plan, softmax: Call) -> list[Region]:
    found, statistics = likelihood_at(plan, softmax), ir.val("statistics", FLOAT)
    logits, labels, dy, gradient = (x.value for x in (found.logits, found.labels, found.dy, found.gradient))
    results, smoothing = [y.value for y in found.results], [x.value for x in found.smoothing]

    def body(outputs: list[ir.Value], inputs: list[ir.Value]) -> list[ir.Node]:
        given = {x.producer() for x in inputs}
        nodes = ancestors(outputs, lambda node: node in given or plan.order.get(node, -1) < plan.order[softmax.node])
        return sorted(nodes, key=plan.order.__getitem__)

    forward, backward = [logits, labels, *smoothing[1:]], [logits, labels, statistics, dy, *smoothing]
    return [
        CrossEntropy(nodes=body(results, forward), inputs=forward, outputs=results, extras=[statistics]),
        CrossEntropyGrad(nodes=body([gradient], backward), inputs=backward, outputs=[gradient]),
    ]

"""One kernel for the last linear layer, cross-entropy and the gradients of both, so that the logits never exist whole.

It makes the gradients along with the loss. For that, the gradient of each row's term must not depend on the term, as
it does not in a weighted sum.
"""

from typing import NamedTuple

import onnx_ir as ir

from ortclip.backends.cpu.cross_entropy import Likelihood, likelihood_at
from ortclip.backends.cpu.lowering import rounding_of
from ortclip.backends.cpu.matmul import View, is_bias, is_unscaled
from ortclip.fusion.canonical.trace import maker_of, operand, operator_of
from ortclip.fusion.patterns.linear_loss import LinearLoss
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Declined, Region
from ortclip.graph.dataflow import ancestors
from ortclip.graph.replay import describe
from ortclip.graph.tensor import FLOAT, Tensor
from ortclip.graph.traits import ELEMENTWISE


class LinearCrossEntropy(Region):
    pass


class _Layer(NamedTuple):
    x: Tensor
    weight: View
    bias: list[Tensor]
    # The 16-bit type of the matmul's result and of its gradient, and whether the bias is added to that result.
    rounding: ir.DataType | None
    adds_bias_after: bool


def linear_cross_entropy(plan: Plan, loss: LinearLoss, threads: int) -> LinearCrossEntropy:
    loss.close()
    softmaxes = [call for call in loss.calls if call.operator == "LogSoftmax"]
    if len(softmaxes) != 1:
        raise Declined("the loss is no cross-entropy")
    found = likelihood_at(plan, softmaxes[0])
    layer = _layer_of(plan, loss, found.logits)
    dx, dw, db = _gradients(loss, found, layer)
    right = None if dx is None else _weight_of(plan, dx)
    is_turned = dw is not None and _behind(operand(dw))[0] is not found.gradient
    left = None if dw is None else View.of(operand(dw, int(not is_turned)))
    matrices = View.of(layer.x), layer.weight, right, left
    conditions = [_condition_for(plan, y) for y in found.results]
    counted = conditions[0] if conditions[0] is not None and len(set(conditions)) == 1 else plan.op.constant(True)
    given = found.labels, counted, found.dy, layer.x, layer.weight.stored, *layer.bias
    inputs = [x for x in (*given, *(x.stored for x in (right, left) if x), *found.smoothing) if x is not None]
    # Two such kernels could each wait for the other.
    merged = {y.producer() for y, region in plan.written.items() if isinstance(region, LinearCrossEntropy)}
    if any(x.producer in loss.later for x in inputs) or merged & ancestors(x.value for x in inputs if merged):
        raise Declined("a row's gradient depends on its loss")
    # In the order of Settings in linear_loss.c.
    settings = [threads, _is_flipped(layer.weight), len(layer.bias), bool(right), bool(right and _is_flipped(right))]
    settings += [dw is not None, is_turned, db is not None, bool(found.smoothing)]
    return LinearCrossEntropy(
        nodes=[call.node for call in loss.calls],
        inputs=[x.value for x in inputs],
        outputs=[y.value for y in (*found.results, dx, dw, db) if y is not None],
        extras=[ir.val("chunk", FLOAT)],
        settings=[*settings, layer.rounding or 0, layer.adds_bias_after, *(x.read_as if x else 0 for x in matrices)],
        narrowable=[x.stored.value for x in matrices if x],
    )


def _behind(x: Tensor) -> tuple[Tensor, ir.DataType | None]:
    """What `x` is a reshape of, and the type that it was rounded to on the way."""
    rounding = None
    while operator_of(x) == "Reshape" or (rounding_of(x) and not rounding):
        x, rounding = operand(x), rounding or rounding_of(x)
    return x, rounding


def _layer_of(plan: Plan, loss: LinearLoss, logits: Tensor) -> _Layer:
    (y, rounding), result, late = _behind(logits), loss.layer.outputs[0], list[Tensor]()
    if operator_of(y) == "Add" and not rounding:
        inner, *late = sorted((operand(y), operand(y, 1)), key=lambda x: is_bias(x, logits))
        y, rounding = _behind(inner)
    bias = [*late, *(x for x in loss.layer.inputs[2:] if x is not None)]
    if (
        y is not result
        or len(bias) > 1
        or not all(is_bias(x, logits) for x in bias)
        or not is_unscaled(loss.layer.node)
    ):
        raise Declined("more than a bias stands between the layer and the loss")
    return _Layer(operand(y), _weight_of(plan, y), bias, rounding, bool(late and rounding))


def _weight_of(plan: Plan, y: Tensor) -> View:
    return View.of_operand(plan, operand(y, 1), flipped=maker_of(y).attributes.get("transB"), scales=False)


def _is_flipped(view: View) -> bool:
    return view.places != (0, 1)


def _gradients(loss: LinearLoss, found: Likelihood, layer: _Layer) -> list[Tensor | None]:
    """With G for the logits' gradient: the results that are G times a matrix, Gᵀ times one, and G's column sums."""
    gradients: list[Tensor | None] = [None] * 3
    for y in (y for y in loss.results if y not in found.results):
        call = maker_of(y)
        read = [_behind(x) for x in call.inputs if x is not None and loss.is_wide(x)]
        is_matmul = call.operator == "Gemm" and is_unscaled(call.node) and len(call.inputs) == 2
        is_sum = call.operator == "ReduceSum" and loss.sums_rows(call) and y.dims == (loss.classes,)
        place = 2 if is_sum else int(loss.sums_rows(call))
        rounding = None if is_sum and layer.adds_bias_after else layer.rounding
        if not (is_matmul or is_sum) or read != [(found.gradient, rounding)] or gradients[place] is not None:
            raise Declined(f"{describe(call.node)} needs more than the layer's own gradients")
        gradients[place] = y
    return gradients


def _condition_for(plan: Plan, y: Tensor) -> Tensor | None:
    """The condition without which a row's result goes nowhere. The kernel skips the rows that lack it."""
    while (call := plan.only_reader(y)) is not None and call.operator in ELEMENTWISE:
        if call.operator == "Where" and call.inputs[1] is y and y not in (call.inputs[0], call.inputs[2]):
            return call.inputs[0]
        y = call.outputs[0]
    return None

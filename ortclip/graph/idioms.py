"""Functions that exporters spell out, put together again so that they neither overflow nor round to 0."""

from collections.abc import Callable

from ortclip.graph.builder import Builder
from ortclip.graph.semantics import MOVES, operand, share_of
from ortclip.graph.tensor import DOUBLE, Tensor


def restated(op: Builder, operator: str, inputs: list[Tensor]) -> Tensor | None:
    """The result of a node that completes such a function."""
    match operator, inputs:
        case "Log", [x] if x.dtype != DOUBLE:  # which has the range
            exponent = operand(_beside_one(x, "Add"), "Exp")
            return exact_log(op, x) if exponent is None else softplus(op, exponent)
        case "Reciprocal", [x]:
            return _sigmoid(op, x)
        case "Div", [a, b]:
            return _sigmoid(op, b) if _is_one(a) else _softmax(op, a, b)
        case "Mul", [a, b]:
            found = _softmax(op, a, operand(b, "Reciprocal"))
            return _softmax(op, b, operand(a, "Reciprocal")) if found is None else found
    return None


def softplus(op: Builder, x: Tensor) -> Tensor:
    """The runtime has none in float64."""
    if x.dtype != DOUBLE:
        return op.Softplus(x)
    positive = x > 0
    return op.Where(positive, x, 0) + op.Log(1 + op.Exp(op.Where(positive, -x, x)))


def exact_log(op: Builder, p: Tensor) -> Tensor | None:
    """The logarithm of probabilities, from the logits that they were made of."""
    if (call := p.producer) is not None and call.operator == "Softmax":
        return op.LogSoftmax(*call.inputs, **call.attributes)
    if (logit := exact_logit(op, p)) is not None:
        return -softplus(op, -logit)
    return moved(op, p, exact_log)


def exact_logit(op: Builder, p: Tensor) -> Tensor | None:
    """The z of Sigmoid(z) or of 1 - Sigmoid(-z)."""
    if (rest := _beside_one(p, "Sub")) is not None:
        return None if (logit := exact_logit(op, rest)) is None else -logit
    return moved(op, p, exact_logit) if (logit := operand(p, "Sigmoid")) is None else logit


def moved(op: Builder, y: Tensor, function: Callable[[Builder, Tensor], Tensor | None]) -> Tensor | None:
    """An elementwise function of `y`, applied before the call that only moved its elements."""
    call, x = y.producer, operand(y, *MOVES)
    if call is None or x is None or not x.is_float or (inner := function(op, x)) is None:
        return None
    results = op.emit(call.operator, [inner, *call.inputs[1:]], call.attributes, len(call.outputs))
    return op.assume(results[call.outputs.index(y)], y.known_dims)


def _softmax(op: Builder, powers: Tensor, total: Tensor | None) -> Tensor | None:
    if (logits := operand(powers, "Exp")) is None or (share := share_of(powers, total)) is None:
        return None
    return op.Softmax(logits, axis=share[1])


def _sigmoid(op: Builder, denominator: Tensor) -> Tensor | None:
    exponent = operand(_beside_one(denominator, "Add"), "Exp")
    return None if exponent is None else op.Sigmoid(-exponent)


def _beside_one(y: Tensor, operator: str) -> Tensor | None:
    """The x of 1 + x, x + 1 or 1 - x."""
    if y.producer is None or y.producer.operator != operator:
        return None
    a, b = y.producer.inputs
    return b if _is_one(a) else a if operator == "Add" and _is_one(b) else None


def _is_one(x: Tensor | None) -> bool:
    return x is not None and x.constant is not None and x.constant.shape == () and bool(x.constant == 1)

"""Logits for an output that holds something else. Where they can, they come from before probabilities round to 0."""

from ortclip.graph.builder import Builder
from ortclip.graph.idioms import exact_log, exact_logit, moved, softplus
from ortclip.graph.semantics import LOG_PROBABILITIES, PROBABILITIES, operand
from ortclip.graph.tensor import Tensor

# What float32 can still tell from 0, with room for the gradient, and from 1.
_LEAST, _LEAST_BELOW_ONE = 1e-30, 2.0**-24
_LOG_OF_ZERO = -1e30


def class_logits(op: Builder, output: Tensor, kind: str) -> Tensor:
    """Logits for a softmax over the classes. Log-probabilities are such logits already."""
    if kind != PROBABILITIES:
        return output
    return _log(op, output) if (logit := exact_logit(op, output)) is None else logit


def binary_logits(op: Builder, output: Tensor, kind: str) -> Tensor:
    """Logits for a sigmoid of each element: log p - log(1 - p)."""
    if kind == LOG_PROBABILITIES:
        if (negated := operand(operand(output, "Neg"), "Softplus")) is not None:
            return -negated
        return output - _log_of_rest(op, op.Exp(output))
    return _logit(op, output) if kind == PROBABILITIES else output


def _logit(op: Builder, p: Tensor) -> Tensor:
    if (exact := exact_logit(op, p)) is not None or (exact := moved(op, p, _logit)) is not None:
        return exact
    if (call := p.producer) is not None and call.operator == "Softmax":
        # Only the likeliest class can round to 1, and its rest is the sum of the others.
        log_p = _log(op, p)
        is_top = p > 0.75
        others = op.ReduceLogSumExp(op.Where(is_top, _LOG_OF_ZERO, log_p), [call.attributes.get("axis", -1)])
        return log_p - op.Where(is_top, others, _log_of_rest(op, p))
    if (x := operand(p, "ReduceMean")) is not None:
        logit = _logit(op, x)
        return _log_of_sum(op, p, -softplus(op, -logit)) - _log_of_sum(op, p, -softplus(op, logit))
    return _log(op, p) - _log_of_rest(op, p)


def _log(op: Builder, p: Tensor) -> Tensor:
    exact = operand(p, "Exp")
    exact = exact_log(op, p) if exact is None else exact
    return op.Log(op.Max(p, _LEAST)) if exact is None else exact


def _log_of_rest(op: Builder, p: Tensor) -> Tensor:
    return op.Log(op.Max(1 - p, _LEAST_BELOW_ONE))


def _log_of_sum(op: Builder, mean: Tensor, logarithms: Tensor) -> Tensor:
    """The log-sum-exp over the axes that made `mean`."""
    assert mean.producer is not None
    total = op.ReduceLogSumExp(logarithms, *mean.producer.inputs[1:], **mean.producer.attributes)
    return op.assume(total, mean.known_dims)

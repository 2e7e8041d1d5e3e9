"""Online softmax: its maximum, its sum and its matmul with the values in one pass (Milakov and Gimelshein, 2018).

The sums use the maximum so far, and are rescaled whenever it grows.
"""

import math

from ortclip.backends.gpu.schedule.loops import Algebra, Expr, within
from ortclip.graph.tensor import BOOL


def online_sum(algebra: Algebra, total: Expr) -> Expr:
    """The same sum. If it is that of exp(x - max x), it no longer waits for the maximum."""
    if (peak := _peak_of(total.args[0])) is None:
        return total
    running = algebra.make("sum", total.dtype, _so_far(algebra, total.args[0]), peak, variables=total.variables)
    sees_any = algebra.make("Greater", BOOL, peak, algebra.constant(-math.inf, peak.dtype))
    return algebra.where(sees_any, running, math.nan)


def online_matmul(algebra: Algebra, matmul: Expr) -> Expr:
    """The same matmul. If its tile is a multiple of a softmax, it is divided by the sum afterwards."""
    tile, values = matmul.args
    found = [x for x in within([tile], lambda x: not _is_softmax(x)) if _is_softmax(x)]
    if len(found) != 1 or (peak := _peak_of(found[0].args[0])) is None:
        return matmul
    p, is_nan = found[0], algebra.make("IsNaN", BOOL, found[0])
    zeroes_nan = is_nan in within([tile])

    def undivided(x: Expr) -> Expr | None:
        if x is p:
            return None if zeroes_nan else _so_far(algebra, p.args[0])
        if x.op == "Where" and x.args == (is_nan, algebra.constant(0, p.dtype), p):
            return _so_far(algebra, p.args[0])
        factor_is_free = x.op == "Mul" and peak not in within([x.args[1]])
        inner = undivided(x.args[0]) if factor_is_free or (x.op == "Cast" and x.dtype.is_floating_point()) else None
        return None if inner is None else algebra.make(x.op, x.dtype, inner, *x.args[1:])

    if (weights := undivided(tile)) is None:
        return matmul
    running = algebra.make(
        "contract", matmul.dtype, weights, values, peak, detail=matmul.detail, variables=matmul.variables
    )
    total = algebra.cast(p.args[1], matmul.dtype)
    result = algebra.arithmetic("Div", running, total)
    if not zeroes_nan:
        return result
    # One NaN in a row makes its sum NaN, and with that all of its weights.
    return algebra.where(algebra.make("IsNaN", BOOL, total), algebra.constant(0, result.dtype), result)


def _peak_of(x: Expr) -> Expr | None:
    """The maximum, if this is exp(x - max x)."""
    if x.op != "Exp" or x.args[0].op != "Sub":
        return None
    scores, peak = x.args[0].args
    return peak if peak.op == "max" and peak.args == (scores,) and scores.variables - peak.variables else None


def _so_far(algebra: Algebra, exponential: Expr) -> Expr:
    scores, peak = exponential.args[0].args
    running = algebra.make("running", peak.dtype, detail=peak, variables=peak.variables | exponential.variables)
    return algebra.make("Exp", exponential.dtype, algebra.arithmetic("Sub", scores, running))


def _is_softmax(x: Expr) -> bool:
    if x.op != "Div" or _peak_of(x.args[0]) is None or x.args[1].op != "Where":
        return False
    total = x.args[1].args[1]
    return total.op == "sum" and total.args[1:] == (_peak_of(x.args[0]),)

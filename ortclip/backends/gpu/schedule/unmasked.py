"""The cheaper form that attention's expressions take on a tile which no mask touches."""

import math
from collections.abc import Iterable, Mapping

from ortclip.backends.gpu.schedule.loops import Algebra, Expr

_LOG2_E = math.log2(math.e)


def simplified(algebra: Algebra, roots: Iterable[Expr], known: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """Each root, with what is `known` put in and the constants folded."""
    done: dict[Expr, Expr] = {}

    def form_of(x: Expr) -> Expr:
        if x not in done:
            if x in known and x.op != "constant":  # a mask of zeros would stand for itself
                done[x] = form_of(known[x])
            elif x.op in ("load", "matmul") or not x.args or not x.walks:
                done[x] = x
            else:
                done[x] = _folded(algebra, x, [form_of(arg) for arg in x.args])
        return done[x]

    return {root: form_of(root) for root in roots}


def _folded(algebra: Algebra, x: Expr, args: list[Expr]) -> Expr:
    values = [arg.detail if arg.op == "constant" else None for arg in args]
    match x.op, values:
        case "Where", [bool(condition), _, _]:
            return args[1 if condition else 2]
        case "Add", [_, _] if 0 in values:
            return args[1 - values.index(0)]
        case "Cast", [0]:
            return algebra.constant(0, x.dtype)
        case "Not", [bool(value)]:
            return algebra.constant(not value, x.dtype)
        case "Equal", [a, b] if None not in values:
            return algebra.constant(a == b, x.dtype)
        case "Exp", _ if args[0].op == "Sub":
            # Two instructions for five. A masked score would overflow in this form.
            (scores, shift), scale = args[0].args, algebra.constant(_LOG2_E, x.dtype)
            offset = algebra.arithmetic("Mul", shift, algebra.constant(-_LOG2_E, x.dtype))
            return algebra.make("exp2", x.dtype, algebra.make("fma", x.dtype, scores, scale, offset))
    return algebra.make(x.op, x.dtype, *args, detail=x.detail)

"""What a graph proves of its tensors: which hold probabilities, and along which axis their channels lie."""

import math
from collections.abc import Iterable

from ortclip.graph.axes import KEEPING_AXES, axes_after, reduced_axes
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Call, Tensor
from ortclip.graph.traits import ELEMENTWISE, MATMULS, QUANTIZED_MATMULS, REDUCTIONS, RESHAPES, SELECTIONS, VIEWS

LOGITS, PROBABILITIES, LOG_PROBABILITIES = KINDS = ("logits", "probabilities", "log_probabilities")
MOVES = VIEWS | SELECTIONS

_Bounds = tuple[float, float]
_ANY = (-math.inf, math.inf)
# Models add an epsilon to their probabilities.
SLACK = 1e-3
_FIXED_BOUNDS: dict[str, _Bounds] = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0, 1)),
    "LogSoftmax": (-math.inf, 0),
    "Tanh": (-1, 1),
    "Softplus": (0, math.inf),
}
_POOLS = {"AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"}
# The result lies between the least and the greatest element of the first input.
_WITHIN_FIRST = MOVES | _POOLS | {"ReduceMean", "ReduceMax", "ReduceMin", "Resize", "Dropout"}
# With these, a model can make probabilities in a way that the bounds miss.
_SQUASHES = {"Exp", "Erf", "Atan", "Reciprocal", "LpNormalization", "Hardmax", "If", "Loop", "Scan"}
_LAYERS = MATMULS | QUANTIZED_MATMULS | {"MatMulInteger", "ConvInteger"}

_CARRYING_CHANNELS = (
    ELEMENTWISE | RESHAPES | REDUCTIONS | KEEPING_AXES - {"LpPool", "GlobalLpPool"} | {"Transpose", "Gather"}
)


class Semantics:
    """One pass over the calls that a builder has made so far."""

    def __init__(self, op: Builder) -> None:
        self._bounds: dict[Tensor | None, _Bounds] = {}
        # Counted from the end, as broadcasting does.
        self._axes: dict[Tensor | None, int] = {}
        # Those that come of a normalisation over an axis, with no layer in between.
        self._normalized: set[Tensor | None] = set()
        self._after_layers: set[Tensor | None] = set()
        self._squashed: set[Tensor | None] = set()
        self._visit(op.calls)

    def kind(self, x: Tensor) -> str:
        low, high = self._of(x)
        if x.constant is None and low >= -SLACK and high <= 1 + SLACK:
            return PROBABILITIES
        x = source_of(x)
        if (inner := operand(x, "Log")) is not None and self.kind(inner) == PROBABILITIES:
            return LOG_PROBABILITIES
        logits = operand(x, "LogSoftmax"), operand(operand(x, "Neg"), "Softplus")
        return LOGITS if logits == (None, None) else LOG_PROBABILITIES

    def is_unbounded(self, x: Tensor) -> bool:
        """Whether nothing since the last layer could have made probabilities of it."""
        return self.kind(x) == LOGITS and x not in self._squashed

    def are_exclusive(self, x: Tensor) -> bool:
        """Whether probabilities are those of classes that exclude one another, as a softmax's and no sigmoid's are."""
        return x in self._normalized and x in self._axes

    def channel_axis(self, x: Tensor) -> int | None:
        """A softmax's axis, a convolution's channels or a matmul's columns, followed to where they are now."""
        return self._axes[x] % x.rank if x in self._axes else None

    def _of(self, x: Tensor | None) -> _Bounds:
        if x is not None and x.constant is not None and x.constant.size and x.constant.dtype.kind in "biuf":
            return float(x.constant.min()), float(x.constant.max())
        return self._bounds.get(x, _ANY)

    def _visit(self, calls: Iterable[Call]) -> None:
        for call in calls:
            floats = [y for y in call.outputs if y.is_float]
            self._squashed.update(floats if self._may_squash(call) else ())
            if call.operator in _LAYERS or not self._after_layers.isdisjoint(call.operands):
                self._after_layers.update(floats)
            if call.operator == "If":
                self._visit_branches(call)
            elif call.inputs and call.inputs[0] is not None:
                for y in call.outputs if call.operator == "Split" else call.outputs[:1]:
                    if y.is_float and not y.is_sequence:
                        self._visit_result(call, y)

    def _may_squash(self, call: Call) -> bool:
        if call.operator in _LAYERS:  # a mixture of probabilities, or else a layer
            bounds = map(self._of, call.inputs) if self._normalized.intersection(call.inputs) else [_ANY]
            return all(low >= 0 and high <= 1 for low, high in bounds)
        if call.operator == "Div" and call.inputs[1] in self._after_layers:  # not a mean's count
            return True
        is_known = not call.node.domain and call.operator not in _SQUASHES
        return not is_known or not self._squashed.isdisjoint(call.inputs)

    def _visit_branches(self, call: Call) -> None:
        first, second = call.attributes["then_branch"], call.attributes["else_branch"]
        self._visit([*first.calls, *second.calls])
        for y, a, b in zip(call.outputs, first.outputs, second.outputs, strict=False):
            self._bounds[y] = _hull(*self._of(a), *self._of(b))
            if a in self._axes and self._axes[a] == self._axes.get(b) and y.known_dims is not None:
                self._axes[y] = self._axes[a]
            if {a, b} <= self._normalized:
                self._normalized.add(y)

    def _visit_result(self, call: Call, y: Tensor) -> None:
        share = as_share(call)
        if share is not None and self._of(share[0])[0] < 0:
            share = None
        if (bounds := (0, 1) if share else self._bounds_of(call)) != _ANY:
            self._bounds[y] = bounds
        if not y.known_dims:
            return
        if share or call.operator in ("Softmax", "LogSoftmax"):
            self._normalized.add(y)
            axis: int | None = share[1] if share else call.attributes.get("axis", -1)
        else:
            axis = self._axis_of(call)
            if call.operator not in ("MatMul", "Gemm", "Conv", "ConvTranspose") and self._normalized & set(call.inputs):
                self._normalized.add(y)
        if axis is not None and -y.rank <= axis < y.rank and y.dims[axis] != 1:
            self._axes[y] = axis % y.rank - y.rank

    def _bounds_of(self, call: Call) -> _Bounds:
        (low, high), *others = map(self._of, call.inputs)
        match call.operator, others:
            case operator, _ if operator in _FIXED_BOUNDS:
                return _FIXED_BOUNDS[operator]
            case operator, _ if operator in _WITHIN_FIRST:
                return low, high
            case "Concat", _:
                return _hull(low, high, *(end for bounds in others for end in bounds))
            case "Where", [a, b]:
                return _hull(*a, *b)
            case "ReduceSum", _ if (averaged := _averaged_by_softmax(call)) is not None:
                return self._of(averaged)
            case "Exp", _:
                return math.exp(min(low, 700)), math.exp(high) if high < 700 else math.inf
            case "Neg", _:
                return -high, -low
            case "Relu", _:
                return max(low, 0), max(high, 0)
            case "Clip", [(least, _), *rest]:
                most = rest[0][1] if rest else math.inf
                return min(max(low, least), most), min(max(high, least), most)
            case "Max" | "Min" as operator, _:
                pick = max if operator == "Max" else min
                return pick([low, *(a for a, _ in others)]), pick([high, *(b for _, b in others)])
            case "Add", [(a, b)]:
                return _hull(low + a, high + b)
            case "Sub", [(a, b)]:
                return _hull(low - b, high - a)
            case "Mul", [(a, b)]:
                return _hull(*(p * q if p and q else 0 for p in (low, high) for q in (a, b)))
            case "Div", [(a, b)] if a > 0:
                return _hull(low / a, low / b, high / a, high / b)
            case "Reciprocal", _ if low > 0:
                return 1 / high, 1 / low
        return _ANY

    def _axis_of(self, call: Call) -> int | None:
        operator = call.operator
        if operator in ("Conv", "ConvTranspose", "Gemm"):
            return 1
        if operator == "MatMul":  # the matrix is the layer's
            ranks = [len(side.known_dims or ()) for side in call.inputs if side is not None]
            return -1 if ranks[1] == 2 else -2 if ranks[0] == 2 else None
        # A step's evaluation asks again, so following more operators would change that of stored steps.
        if operator not in _CARRYING_CHANNELS and not operator.endswith("Normalization"):
            return None
        known = {
            i: axis for i, x in enumerate(call.inputs) if x is not None and (axis := self.channel_axis(x)) is not None
        }
        found = {after for i, axis in known.items() for after in axes_after(call, i, axis)}
        return found.pop() if len(found) == 1 else None


def operand(y: Tensor | None, *operators: str) -> Tensor | None:
    """The first input of the call that made `y`, if that is one of these operators."""
    call = None if y is None else y.producer
    return call.inputs[0] if call is not None and call.operator in operators else None


def source_of(x: Tensor, operators: Iterable[str] = MOVES) -> Tensor:
    """Where the elements of a tensor were computed."""
    while (earlier := operand(x, *operators)) is not None:
        x = earlier
    return x


def as_share(call: Call) -> tuple[Tensor, int] | None:
    """The x and the axis of x / sum(x), however the sum gets its axis back."""
    if call.operator == "Div":
        return share_of(call.inputs[0], call.inputs[1])
    if call.operator == "Mul":
        a, b = call.inputs
        return share_of(a, operand(b, "Reciprocal")) or share_of(b, operand(a, "Reciprocal"))
    return None


def share_of(x: Tensor | None, divisor: Tensor | None) -> tuple[Tensor, int] | None:
    if x is None or divisor is None or not x.known_dims:
        return None
    kept = source_of(divisor, ["Expand"])
    total = source_of(kept, RESHAPES)
    if operand(total, "ReduceSum") is not x or total.producer is None or kept.known_dims is None:
        return None
    if len(axes := reduced_axes(total.producer)) != 1 or kept.rank != x.rank or divisor.known_dims is None:
        return None
    in_place = [size == 1 for size in kept.dims] == [i in axes or size == 1 for i, size in enumerate(x.dims)]
    return (x, axes[0]) if in_place and divisor.rank == x.rank else None


def _averaged_by_softmax(total: Call) -> Tensor | None:
    """The x of sum(softmax * x) over the softmax's axis, as in attention pooling or a mixture of experts."""
    terms = total.inputs[0]
    if terms is None or terms.producer is None or terms.producer.operator != "Mul" or not terms.known_dims:
        return None
    for weights, x in (terms.producer.inputs, terms.producer.inputs[::-1]):
        if weights is not None and (call := weights.producer) is not None and call.operator == "Softmax":
            axis = call.attributes.get("axis", -1) % weights.rank - weights.rank
            if reduced_axes(total) == [terms.rank + axis] and weights.dims[axis] != 1:
                return x
    return None


def _hull(*ends: float) -> _Bounds:
    return _ANY if any(map(math.isnan, ends)) else (min(ends), max(ends))

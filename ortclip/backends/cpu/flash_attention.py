"""One kernel for attention's forward pass and one for its backward pass, neither of which stores the scores.

The scores, and the masks that they read, become a program for src/flash_attention.h.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ortclip.backends.cpu.elementwise import OPERATIONS, operation_of
from ortclip.backends.cpu.library import MOST_AXES
from ortclip.backends.cpu.lowering import rounding_of
from ortclip.backends.cpu.matmul import NARROWEST, View
from ortclip.fusion.canonical.intrinsics import UNIFORM
from ortclip.fusion.canonical.trace import maker_of, operand, operator_of
from ortclip.fusion.patterns.attention import ATTENTION, Scores, find_scores
from ortclip.fusion.plan import Plan
from ortclip.fusion.regions import Declined, Region, stage_of
from ortclip.graph.axes import reduced_axes
from ortclip.graph.dataflow import ancestors
from ortclip.graph.tensor import BOOL, FLOAT, INT64, Call, Tensor
from ortclip.graph.traits import COMPARISONS

# As in flash_attention.h.
_MOST_STEPS, _MOST_RESULTS = 64, 4
_OWN_STEPS = ("Scores", "Load", "Order", "Constant", "Diagonal", "Uniform", "Expand", "Softmax", "ReduceSum")
_CODES = {name: code for first, names in ((0, OPERATIONS), (64, _OWN_STEPS)) for code, name in enumerate(names, first)}


class FlashAttention(Region):
    pass


def add_attention(plan: Plan, threads: int) -> None:
    if not any(call.operator == "Softmax" for call in plan.calls):
        return
    found = find_scores(plan.trace, plan.calls, {call for call in plan.calls if _is_step(call) or _is_on_rows(call)})
    matmuls = {maker_of(y).node for scores in found for y in _matmuls_of(scores)}
    for scores in found:
        with plan.attempt(ATTENTION, maker_of(next(iter(scores.tiles)))):
            _require_support(plan, scores)
            for kernel in [_Program(plan, scores, part).kernel(threads) for part in _passes(plan, scores, matmuls)]:
                plan.add(kernel)


def _is_plain(x: Tensor | None) -> bool:
    is_known = x is not None and x.known_dims is not None and x.rank <= MOST_AXES
    return x is not None and is_known and x.value.type in (ir.TensorType(FLOAT), ir.TensorType(BOOL))


def _is_step(call: Call) -> bool:
    return operation_of(call.node) is not None and all(map(_is_plain, (*call.inputs, *call.outputs)))


def _is_on_rows(call: Call) -> bool:
    y = call.outputs[0]
    if call.operator == "ReduceSum":
        return _is_plain(y) and call.attributes.get("keepdims", 1) == 1 and reduced_axes(call) == [y.rank - 1]
    return (call.operator in ("Softmax", "Reshape") or "perm" in call.attributes) and _is_plain(y)


def _require_support(plan: Plan, scores: Scores) -> None:
    if any(isinstance(size, int) and size < NARROWEST for size in scores.dims[-2:]):
        raise Declined(f"it has fewer than {NARROWEST} queries or keys")
    if any(x.rank != len(scores.dims) or operator_of(x) == "Reshape" for x in scores.tiles):
        raise Declined("it reshapes its scores")
    if not all(map(_is_plain, (*scores.tiles, *scores.results))):
        raise Declined(f"its scores are not float32, or have more than {MOST_AXES} axes")
    # The program knows each tile as queries × keys, and a sum only while its band runs.
    if any(is_flipped and operator_of(x) != "Transpose" for x, is_flipped in scores.tiles.items()):
        raise Declined("it computes on transposed scores")
    for y in (y for y in scores.results if operator_of(y) != "MatMul"):
        if y.value in plan.read or any(reader.outputs[0] not in scores.tiles for reader in plan.readers[y]):
            raise Declined("a sum over the scores is read elsewhere")


def _matmuls_of(scores: Scores) -> list[Tensor]:
    return [y for y in scores.results if operator_of(y) == "MatMul"]


def _passes(plan: Plan, scores: Scores, matmuls: set[ir.Node]) -> Iterator[list[Tensor]]:
    """Results share a kernel if they are of one stage, and no later one waits for any attention since the first."""

    def can_join(first: ir.Node, y: Tensor) -> bool:
        read = [operand(y).value, operand(y, 1).value, *View.of_result(plan, y, scales_rounded=True).factors]
        since_first = ancestors(read, lambda node: plan.order.get(node, plan.order[first]) < plan.order[first])
        return stage_of(first) == stage_of(maker_of(y).node) and matmuls.isdisjoint(since_first)

    group: list[Tensor] = []
    for y in _matmuls_of(scores):
        if group and (len(group) == _MOST_RESULTS or not can_join(maker_of(group[0]).node, y)):
            yield group
            group = []
        group.append(y)
    yield from [group] if group else []


def _mask_step(x: Tensor) -> Call | None:
    """The call that makes it, if it has queries × keys too and the program can compute it."""
    if (call := x.producer) is None or not _is_plain(x) or x.rank < 2 or 1 in x.dims[-2:]:
        return None
    first, *others = [y for y in call.inputs if y is not None] or [x]
    match call.operator:
        case operator if operator in COMPARISONS and first.dtype == INT64:
            fits = all(y.known_dims is not None for y in (first, *others))
        case "Trilu":
            fits = _is_plain(first) and all(k.constant is not None for k in others)
        case "Reshape":
            fits = _is_plain(first) and x.dims == (1,) * (x.rank - first.rank) + first.dims
        case "Expand":
            fits = _is_plain(first)
        case _:
            fits = call.operator in ("ConstantOfShape", UNIFORM) or _is_step(call)
    return call if fits else None


class _Program:
    """What it takes to compute some results of the same scores."""

    def __init__(self, plan: Plan, scores: Scores, results: Sequence[Tensor]) -> None:
        self._plan, self._own = plan, {*scores.tiles, *scores.results} - set(_matmuls_of(scores))
        self._known: dict[Tensor, int] = {}
        self._inputs: list[ir.Value] = []
        self._outputs: list[ir.Value] = []
        self._loaded: set[ir.Value] = set()
        self._nodes: set[ir.Node] = set()
        self._views: list[list[int]] = []
        self._steps: list[list[int]] = []
        self._results: list[list[int]] = []
        for y in results:
            side = scores.side_of(y)
            other = View.of_operand(plan, operand(y, 1 - side))
            written = View.of_result(plan, y, scales_rounded=True)
            if side:  # the transpose of a b is that of b times that of a
                other, written = other.transposed, written.transposed
            step, rounding = self._weights(operand(y, side))
            views = self._view(other), self._view(written, y.rank)
            self._results.append([step, rounding, scores.runs_along_keys(y), *views])
            self._nodes.add(maker_of(y).node)
            self._outputs.append(written.stored.value)

    def kernel(self, threads: int) -> FlashAttention:
        if len(self._steps) > _MOST_STEPS:
            raise Declined(f"its scores and masks take more than {_MOST_STEPS} operations")
        parts = self._views, self._steps, self._results
        table = [threads, *map(len, parts), *(number for part in parts for entry in part for number in entry)]
        nodes = sorted(self._nodes, key=self._plan.order.__getitem__)
        narrowable = {*self._inputs, *self._outputs} - self._loaded
        return FlashAttention(
            nodes=nodes, inputs=self._inputs, outputs=self._outputs, settings=table, narrowable=narrowable
        )

    def _input(self, x: Tensor) -> int:
        """The table comes first."""
        self._inputs.append(x.value)
        return len(self._inputs)

    def _view(self, view: View, output_rank: int = 0) -> int:
        source = output_rank or self._input(view.stored)
        rounding = view.rounding or 0 if output_rank else view.read_as
        self._views.append([source, len(self._inputs) + 1, len(view.factors), rounding, *view.axes])
        self._inputs += view.factors
        self._nodes.update(view.nodes)
        return len(self._views) - 1

    def _emit(self, operation: str, a: int, *others: int) -> int:
        self._steps.append([_CODES[operation], *(a, *others, a, a)[:3]])
        return len(self._steps) - 1

    def _constant(self, number: float) -> int:
        return self._emit("Constant", int(np.float64(number).view(np.int64)))

    def _weights(self, x: Tensor) -> tuple[int, int]:
        """The step that a result's matmul reads, and the type that the matmul itself rounds it to."""
        rounding = 0
        while x in self._own and (operator_of(x) == "Transpose" or (rounding_of(x) and not rounding)):
            self._nodes.add(maker_of(x).node)
            x, rounding = operand(x), rounding or rounding_of(x) or 0
        return self._step_of(x), rounding

    def _step_of(self, x: Tensor) -> int:
        if x not in self._known:
            call = x.producer if x in self._own else _mask_step(x)
            if call is None:
                self._loaded.add(x.value)
                self._known[x] = self._emit("Load", self._view(View.of(x)))
            else:
                self._nodes.add(call.node)
                self._known[x] = self._computed(call)
        return self._known[x]

    def _computed(self, call: Call) -> int:
        operands = [x for x in call.inputs if x is not None]
        match call.node.op_type:
            case "MatMul":
                return self._emit("Scores", *(self._view(View.of_operand(self._plan, x)) for x in operands))
            case "Transpose" | "Cast" | "Identity" | "Reshape":
                return self._step_of(operands[0])
            case "Softmax" | "ReduceSum":
                return self._emit(call.operator, self._step_of(operands[0]))
            case "Uniform":
                return self._emit("Uniform", *map(self._input, operands), call.attributes["salt"])
            case "Expand":
                return self._emit("Expand", self._step_of(operands[0]), self._input(operands[1]))
            case "ConstantOfShape":
                fill = call.attributes["value"].numpy().item() if "value" in call.attributes else 0
                return self._emit("Expand", self._constant(fill), self._input(operands[0]))
            case "Trilu":
                return self._triangle(call, *operands)
            case comparison if operands[0].dtype == INT64:
                order = self._emit("Order", *(self._view(View.of(x)) for x in operands))
                return self._emit(comparison, order, self._constant(0))
        return self._emit(operation_of(call.node) or call.operator, *map(self._step_of, operands))

    def _triangle(self, call: Call, x: Tensor, k: Tensor | None = None) -> int:
        whole, zero = self._step_of(x), self._constant(0)
        distance = self._emit("Diagonal", whole, 0 if k is None else k.integers()[0])
        inside = self._emit("GreaterOrEqual" if call.attributes.get("upper", 1) else "LessOrEqual", distance, zero)
        return self._emit("Where", inside, whole, zero)

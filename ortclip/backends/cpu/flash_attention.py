"""One kernel for attention's forward pass and one for its backward pass, neither of which stores the scores.

The scores, and the masks that they read, become a program for src/flash_attention.h.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortclip.backends.cpu.elementwise import ALL_OPERATIONS, operation_of
from ortclip.backends.cpu.kernel import Kernel
from ortclip.backends.cpu.matmul import NARROWEST
from ortclip.backends.cpu.views import MOST_AXES, View, destination_view, plain_view, source_view
from ortclip.fusion.canonical.intrinsics import UNIFORM
from ortclip.fusion.canonical.trace import operand, operator_of
from ortclip.fusion.declared import Declared
from ortclip.fusion.patterns.attention import Scores, find_scores
from ortclip.fusion.patterns.nodes import dims_of, integers_of, is_a, is_float32, operands_of, rank_of
from ortclip.fusion.regions import stage_of
from ortclip.graph.dataflow import ancestors
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import BOOL, FLOAT, INT64, Tensor, qualified_name
from ortclip.graph.traits import COMPARISONS, constant_of

# As in flash_attention.h.
_MOST_STEPS, _MOST_RESULTS = 64, 4
_OWN_STEPS = ("Scores", "Load", "Order", "Constant", "Diagonal", "Uniform", "Expand", "Softmax", "ReduceSum")
_CODES = {
    name: code for first, names in ((0, ALL_OPERATIONS), (64, _OWN_STEPS)) for code, name in enumerate(names, first)
}


@dataclass(eq=False, kw_only=True)
class FlashAttention(Kernel):
    table: list[int]

    def operands(self, edit: Editor) -> Sequence[object]:
        return [self.table, *self.inputs]


def scores_in(graph: ir.Graph) -> list[Scores]:
    """Those that the kernel can take."""
    if not any(is_a(node, "Softmax") for node in graph):
        return []
    trace = Declared(graph)
    # A linear layer is no attention, however narrow.
    trace.left_to_runtime = {c for c in trace.calls if c.operator == "MatMul" and rank_of(c.node.inputs[1]) < 3}
    fusible = {call: () for call in trace.calls if _is_step(call.node) or _is_on_rows(call.node)}
    return [scores for scores in find_scores(trace, trace.calls, fusible) if _suits(scores)]


def unstored_in(attentions: Iterable[Scores]) -> dict[ir.Value, None]:
    """The scores, and the masks that the kernels will compute too."""
    found = {x.value: None for scores in attentions for x in scores.tiles}
    pending = [node for value in found if (node := value.producer()) and not is_a(node, "MatMul")]
    while pending:
        for value in operands_of(pending.pop()):
            if value not in found and (node := _mask_step(value)):
                found[value] = None
                pending.append(node)
    return found


def find_attention(
    graph: ir.Graph, found: Sequence[Kernel], *, attentions: Sequence[Scores], threads: int
) -> Iterator[FlashAttention]:
    places = {node: place for place, node in enumerate(graph)}
    products = {y.value.producer() for scores in attentions for y in _products_of(scores)}
    stored, needed = set[ir.Value](), set[ir.Value]()
    for scores in attentions:
        programs = [_Program(scores, results, stored, needed) for results in _passes(scores, products, places)]
        if all(len(program.steps) <= _MOST_STEPS for program in programs):
            for program in programs:
                yield (kernel := program.kernel(places, threads))
                stored.update(kernel.outputs)
                needed.update(kernel.inputs)


def _is_plain(value: ir.Value | None) -> bool:
    is_known = value is not None and value.shape is not None and len(value.shape) <= MOST_AXES
    return value is not None and is_known and value.type in (ir.TensorType(FLOAT), ir.TensorType(BOOL))


def _is_step(node: ir.Node) -> bool:
    return operation_of(node) is not None and all(map(_is_plain, (*node.inputs, *node.outputs)))


def _is_on_rows(node: ir.Node) -> bool:
    if is_a(node, "ReduceSum"):
        along_rows = len(node.inputs) == 2 and integers_of(node.inputs[1]) in ([-1], [rank_of(node.inputs[0]) - 1])
        return along_rows and node.attributes.get_int("keepdims", 1) == 1 and is_float32(node.outputs[0])
    is_transpose = is_a(node, "Transpose") and "perm" in node.attributes
    return (is_transpose or is_a(node, "Softmax")) and is_float32(node.outputs[0])


def _suits(scores: Scores) -> bool:
    if not all(x.rank == len(scores.dims) <= MOST_AXES and _is_plain(x.value) for x in scores.tiles):
        return False
    if any(isinstance(size, int) and size < NARROWEST for size in scores.dims[-2:]):
        return False
    # The program knows each tile as queries × keys, and a sum only while its band runs.
    nodes = {x.value.producer() for x in scores.tiles}
    turned = [x for x, is_flipped in scores.tiles.items() if is_flipped and operator_of(x) != "Transpose"]
    sums = [y.value for y in scores.results if operator_of(y) != "MatMul"]
    sums_stay = all(nodes.issuperset(y.consumers()) and not y.is_graph_output() for y in sums)
    return not turned and sums_stay and all(y.dtype == FLOAT for y in scores.results)


def _products_of(scores: Scores) -> list[Tensor]:
    return [y for y in scores.results if operator_of(y) == "MatMul"]


def _passes(scores: Scores, products: set[ir.Node | None], places: Mapping[ir.Node, int]) -> list[list[Tensor]]:
    """Results share a kernel if they are of one stage, and no later one waits for any attention since the first."""
    groups: list[list[Tensor]] = []
    for y in _products_of(scores):
        node, first = _node_of(y), _node_of(groups[-1][0]) if groups else None
        if first is not None and stage_of(first) == stage_of(node) and len(groups[-1]) < _MOST_RESULTS:
            read = [*operands_of(node), *destination_view(node, ()).factors]
            if products.isdisjoint(ancestors(read, lambda x, start=places[first]: places.get(x, start) < start)):  # type: ignore[misc]
                groups[-1].append(y)
                continue
        groups.append([y])
    return groups


def _node_of(y: Tensor) -> ir.Node:
    assert y.producer is not None
    return y.producer.node


def _mask_step(value: ir.Value) -> ir.Node | None:
    """The node that makes it, if it has queries × keys too and the program can compute it."""
    node, dims = value.producer(), dims_of(value) or ()
    if node is None or len(dims) < 2 or 1 in dims[-2:] or not _is_plain(value):
        return None
    x, *others = operands_of(node) or [value]
    if is_a(node, *COMPARISONS) and all(y.dtype == INT64 and y.shape is not None for y in (x, *others)):
        return node
    if is_a(node, "Trilu"):
        return node if _is_plain(x) and all(constant_of(k, 1) is not None for k in others) else None
    if is_a(node, "Unsqueeze"):
        is_leading = others and integers_of(others[0]) == list(range(len(dims) - rank_of(x)))
        return node if is_leading and _is_plain(x) else None
    spreads = is_a(node, "ConstantOfShape") or (is_a(node, "Expand") and _is_plain(x))
    return node if spreads or _is_step(node) or qualified_name(node) == UNIFORM else None


class _Program:
    """What it takes to compute some results of the same scores."""

    def __init__(
        self, scores: Scores, results: Sequence[Tensor], stored: Container[ir.Value], needed: Container[ir.Value]
    ) -> None:
        self._stored = stored
        self._own = {x.value for x in (*scores.tiles, *scores.results) if x not in _products_of(scores)}
        self._known: dict[ir.Value, int] = {}
        self._inputs: list[ir.Value] = []
        self._outputs: list[ir.Value] = []
        self._nodes: set[ir.Node] = set()
        self._views: list[list[int]] = []
        self._results: list[list[int]] = []
        self.steps: list[list[int]] = []
        for y in results:
            side, node = scores.side_of(y), _node_of(y)
            other, written = source_view(operand(y, 1 - side).value, stored), destination_view(node, needed)
            if side:  # the transpose of a b is that of b times that of a
                other, written = other.transposed, written.transposed
            step = self._step_of(operand(y, side).value)
            self._results.append([step, scores.runs_along_keys(y), self._view(other), self._view(written, y.rank)])
            self._nodes.add(node)
            self._outputs.append(written.stored)

    def kernel(self, places: Mapping[ir.Node, int], threads: int) -> FlashAttention:
        parts = self._views, self.steps, self._results
        table = [threads, *map(len, parts), *(number for part in parts for entry in part for number in entry)]
        nodes = sorted(self._nodes, key=places.__getitem__)
        return FlashAttention(nodes=nodes, inputs=self._inputs, outputs=self._outputs, table=table)

    def _input(self, value: ir.Value) -> int:
        """The table comes first."""
        self._inputs.append(value)
        return len(self._inputs)

    def _view(self, view: View, output_rank: int = 0) -> int:
        source = output_rank or self._input(view.stored)
        self._views.append([source, len(self._inputs) + 1, len(view.factors), *view.settings])
        self._inputs += view.factors
        self._nodes.update(view.nodes)
        return len(self._views) - 1

    def _emit(self, operation: str, a: int, *others: int) -> int:
        self.steps.append([_CODES[operation], *(a, *others, a, a)[:3]])
        return len(self.steps) - 1

    def _constant(self, number: float) -> int:
        return self._emit("Constant", int(np.float64(number).view(np.int64)))

    def _step_of(self, value: ir.Value) -> int:
        if value not in self._known:
            node = value.producer() if value in self._own else _mask_step(value)
            if node is None:
                self._known[value] = self._emit("Load", self._view(plain_view(value)))
            else:
                self._nodes.add(node)
                self._known[value] = self._computed(node)
        return self._known[value]

    def _computed(self, node: ir.Node) -> int:
        operands = operands_of(node)
        match node.op_type:
            case "MatMul":
                return self._emit("Scores", *(self._view(source_view(x, self._stored)) for x in operands))
            case "Transpose" | "Cast" | "Identity" | "Unsqueeze":
                return self._step_of(operands[0])
            case "Softmax" | "ReduceSum":
                return self._emit(node.op_type, self._step_of(operands[0]))
            case "Uniform":
                return self._emit("Uniform", *map(self._input, operands), node.attributes.get_int("salt", 0))
            case "Expand":
                return self._emit("Expand", self._step_of(operands[0]), self._input(operands[1]))
            case "ConstantOfShape":
                fill = node.attributes.get_tensor("value")
                return self._emit(
                    "Expand", self._constant(fill.numpy().item() if fill else 0), self._input(operands[0])
                )
            case "Trilu":
                return self._triangle(node, *operands)
            case comparison if operands[0].dtype == INT64:
                order = self._emit("Order", *(self._view(plain_view(x)) for x in operands))
                return self._emit(comparison, order, self._constant(0))
        return self._emit(operation_of(node) or node.op_type, *map(self._step_of, operands))

    def _triangle(self, node: ir.Node, x: ir.Value, k: ir.Value | None = None) -> int:
        whole, zero, shift = self._step_of(x), self._constant(0), constant_of(k)
        distance = self._emit("Diagonal", whole, 0 if shift is None else int(shift.item()))
        inside = self._emit("GreaterOrEqual" if node.attributes.get_int("upper", 1) else "LessOrEqual", distance, zero)
        return self._emit("Where", inside, whole, zero)

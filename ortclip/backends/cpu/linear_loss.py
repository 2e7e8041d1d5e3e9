"""One kernel for the last linear layer, cross-entropy and the gradients of both, so that the logits never exist whole.

It makes the gradients along with the loss, so nothing is computed twice. For that, the gradient of each row's term must
not depend on the term, as it does not in a weighted sum.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ortclip.backends.cpu.cross_entropy import CrossEntropy, CrossEntropyGrad, find_likelihoods
from ortclip.backends.cpu.kernel import Kernel
from ortclip.backends.cpu.matmul import is_bias, is_unscaled
from ortclip.backends.cpu.views import View, destination_view, plain_view, source_view
from ortclip.backends.gpu.lowering.chunked_loss import FEWEST_CLASSES
from ortclip.fusion.patterns.nodes import dims_of, integers_of, is_a, is_float32, made_by, operands_of, rank_of
from ortclip.graph.dataflow import ancestors
from ortclip.graph.editor import Editor
from ortclip.graph.tensor import FLOAT
from ortclip.graph.traits import ELEMENTWISE, SHAPE_READERS


@dataclass(eq=False, kw_only=True)
class LinearCrossEntropy(Kernel):
    settings: list[int]
    # The labels whose log-probabilities are used. None for all.
    counted: ir.Value | None

    def operands(self, edit: Editor) -> Sequence[object]:
        labels, *others = (x for x in self.inputs if x is not self.counted)
        return [self.settings, labels, np.array(True) if self.counted is None else self.counted, *others]


@dataclass
class _Layer:
    x: ir.Value
    weight: View
    bias: list[ir.Value]
    nodes: list[ir.Node]


@dataclass
class _Readers:
    """Of the logits' gradient G."""

    nodes: list[ir.Node] = field(default_factory=list)
    # G · right, and Gᵀ · left, each with where it goes.
    right: tuple[View, ir.Value] | None = None
    left: tuple[ir.Value, View] | None = None
    sums: ir.Value | None = None


@dataclass
class Head:
    """A candidate. Whether it can be fused shows only when nothing asks for the shapes of its `unstored` values."""

    layer: _Layer
    forward: CrossEntropy
    backward: CrossEntropyGrad

    @property
    def unstored(self) -> list[ir.Value]:
        """With the terms of the loss, which come too late for their own gradient."""
        return [
            node.outputs[0] for node in (*self.layer.nodes, *self.forward.nodes, *_followers(self.forward.nodes[-1]))
        ]


def heads_in(graph: ir.Graph) -> list[Head]:
    found = list(find_likelihoods(graph, ()))
    return [
        Head(layer, forward, backward)
        for forward, backward in zip(found[::2], found[1::2], strict=True)
        if isinstance(backward, CrossEntropyGrad) and (layer := _layer_of(forward.inputs[0]))
    ]


def find_classifiers(
    graph: ir.Graph, found: Sequence[Kernel], *, heads: Iterable[Head], threads: int
) -> Iterator[Kernel]:
    places = {node: place for place, node in enumerate(graph)}
    merged: set[ir.Node | None] = set()
    for head in heads:
        kernel = _around(head, threads)
        merged.update(value.producer() for value in (kernel.outputs if kernel else ()))
        if kernel and all(node in places for node in kernel.nodes) and merged.isdisjoint(ancestors(kernel.inputs)):
            kernel.nodes = sorted(kernel.nodes, key=places.__getitem__)
            yield kernel
        else:
            yield from (head.forward, head.backward)


def _readers_of(value: ir.Value) -> list[ir.Node | None]:
    """None stands for the host."""
    readers = [node for node in value.consumers() if not is_a(node, *SHAPE_READERS)]
    return [*readers, *([None] if value.is_graph_output() else [])]


def _layer_of(logits: ir.Value) -> _Layer | None:
    y, bias, nodes = logits, list[ir.Value](), list[ir.Node]()
    if add := made_by(logits, "Add"):
        y, *bias = sorted(operands_of(add), key=lambda x: is_bias(x, logits))
        nodes = [add]
    node = made_by(y, "MatMul", "Gemm")
    if node is None or not is_unscaled(node) or node.attributes.get_int("transA"):
        return None
    x, weight, *own = operands_of(node)
    bias, classes = bias + own, (dims_of(logits) or [0])[-1] or 0
    fits = rank_of(x) >= 2 and rank_of(weight) == 2 and len(bias) <= 1 and all(is_bias(b, logits) for b in bias)
    if not fits or classes < FEWEST_CLASSES or dims_of(y) != dims_of(logits) or not is_float32(x):
        return None
    if any(len(_readers_of(value)) > 1 for value in (y, logits)):
        return None
    return _Layer(x, _matrix(weight, node), bias, [node, *nodes])


def _matrix(value: ir.Value, product: ir.Node) -> View:
    """A product's second operand."""
    flipped = bool(product.attributes.get_int("transB"))
    view = source_view(value, (), flipped=flipped)
    return source_view(value, [value], flipped=flipped) if view.factors else view


def _is_turned(view: View) -> bool:
    return view.places != (0, 1)


def _followers(node: ir.Node) -> Iterator[ir.Node]:
    """The elementwise nodes of which each alone reads the last."""
    while len(readers := _readers_of(node.outputs[0])) == 1 and readers[0] and is_a(readers[0], *ELEMENTWISE):
        yield (node := readers[0])


def _counted(gather: ir.Node) -> ir.Value | None:
    """The condition without which a log-probability goes nowhere."""
    value = gather.outputs[0]
    for node in _followers(gather):
        if node.op_type == "Where" and node.inputs[1] is value and value not in (node.inputs[0], node.inputs[2]):
            return node.inputs[0]
        value = node.outputs[0]
    return None


def _readers_of_gradient(gradient: ir.Value) -> _Readers | None:
    found, rank = _Readers(), rank_of(gradient)
    pending = [(gradient, node) for node in _readers_of(gradient)]
    for value, node in pending:
        if node is None or len(value.consumers()) > len(_readers_of(value)):
            return None
        found.nodes.append(node)
        first, *others = operands_of(node)
        is_product = is_a(node, "Gemm") and is_unscaled(node) and len(others) == 1 and first is not others[0]
        flips = node.attributes.get_int("transA", 0), node.attributes.get_int("transB", 0)
        if is_a(node, "Flatten") and node.attributes.get_int("axis", 1) in (-1, rank - 1) and value is gradient:
            pending += [(node.outputs[0], reader) for reader in _readers_of(node.outputs[0])]
        elif is_product and first is value and not flips[0] and not found.right:
            found.right = _matrix(others[0], node), node.outputs[0]
        elif is_product and flips == (1, 0) and not found.left:
            written = destination_view(node, ())
            written = plain_view(node.outputs[0]) if written.factors else written
            found.left = (others[0], written) if first is value else (first, written.transposed)
            found.nodes += written.nodes
        elif _sums_columns(node, rank_of(value)) and not found.sums:
            found.sums = node.outputs[0]
        else:
            return None
    return found


def _sums_columns(node: ir.Node, rank: int) -> bool:
    over_rows = (
        is_a(node, "ReduceSum") and len(node.inputs) > 1 and integers_of(node.inputs[1]) == list(range(rank - 1))
    )
    return over_rows and node.attributes.get_int("keepdims") == 0


def _around(head: Head, threads: int) -> LinearCrossEntropy | None:
    if (readers := _readers_of_gradient(head.backward.outputs[0])) is None:
        return None
    layer, (right, by_right), (left, by_left) = head.layer, readers.right or (None, None), readers.left or (None, None)
    counted, (_, labels, _, dy) = _counted(head.forward.nodes[-1]), head.backward.inputs
    settings = [threads, _is_turned(layer.weight), len(layer.bias), bool(right), bool(right and _is_turned(right))]
    settings += [bool(left), bool(by_left and _is_turned(by_left)), bool(readers.sums)]
    inputs = [labels, counted, dy, layer.x, layer.weight.stored, *layer.bias]
    inputs += [right.stored if right else None, left]
    outputs = [*head.forward.outputs, by_right, by_left.stored if by_left else None, readers.sums]
    nodes = *layer.weight.nodes, *layer.nodes, *head.forward.nodes, *head.backward.nodes, *readers.nodes
    return LinearCrossEntropy(
        nodes=list(dict.fromkeys((*nodes, *(right.nodes if right else ())))),
        inputs=[x for x in inputs if x is not None],
        outputs=[y for y in outputs if y is not None],
        extras=[ir.val("chunk", FLOAT)],
        settings=settings,
        counted=counted,
    )

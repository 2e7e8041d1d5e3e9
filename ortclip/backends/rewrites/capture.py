"""Which of CUDA's kernels a captured graph can replay.

One that waits for the device fails the capture. One that sends a table from the host is worse: each replay would read
that table from memory which has been freed. Slow tests watch the real provider for both.
"""

import itertools

import onnx_ir as ir

from ortclip.fusion.canonical.trace import maker_of
from ortclip.graph import shapes, traits
from ortclip.graph.builder import Builder
from ortclip.graph.functions import DOMAIN
from ortclip.graph.splice import rewrite
from ortclip.graph.tensor import Tensor

# The most tensors whose addresses fit into a kernel's arguments.
_MOST_TENSORS = 32
_EVEN = "ortclip.even_batches"
_REPLAYED = {
    *(traits.ELEMENTWISE | traits.REDUCTIONS | traits.VIEWS | traits.SHAPE_READERS),
    *("Constant", "ConstantOfShape", "Range", "Expand", "Tile", "Slice", "Split", "Concat", "Pad", "Trilu", "CumSum"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ArgMax", "DepthToSpace", "SpaceToDepth", "PRelu"),
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalMaxPool", "DequantizeLinear"),
    *("Softmax", "LogSoftmax", "LayerNormalization"),
}


def can_be_replayed(node: ir.Node) -> bool:
    if node.domain or node.op_type not in _REPLAYED:
        return node.domain == DOMAIN
    if node.op_type == "Split":
        return _splits_evenly(node)
    return node.op_type != "MatMul" or _has_even_batches(node)


def _is_static(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and value.shape.is_static()


def _has_even_batches(node: ir.Node) -> bool:
    """Whether the matrices of each operand are certain to be one stride apart."""
    a, b = (None if x is None else x.shape for x in node.inputs)
    if _EVEN in node.metadata_props or (b is not None and len(b) <= 2):
        return True
    return a is not None and b is not None and a[:-2] == b[:-2] and all(isinstance(dim, int) for dim in a[:-2])


def _has_ranks(node: ir.Node) -> bool:
    return all(x is not None and x.shape is not None for x in node.inputs)


@rewrite("MatMul", when=lambda node: _has_ranks(node) and not _has_even_batches(node))
def matmul_of_even_batches(op: Builder, node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    left = a if a.rank > 1 else op.Unsqueeze(a, [0])
    pairs = (left, b), (b, left)
    y = op.MatMul(*(op.Expand(x, shapes.vector(op, shapes.shape(op, other, 0, -2), 1, 1)) for x, other in pairs))
    maker_of(y).node.metadata_props[_EVEN] = "1"
    return y if a.rank > 1 else op.Squeeze(y, [-2])


def _splits_evenly(node: ir.Node) -> bool:
    alike = all(_is_static(part) and part.shape == node.outputs[0].shape for part in node.outputs)
    return alike and len(node.outputs) <= _MOST_TENSORS


@rewrite("Split", when=lambda node: all(map(_is_static, node.outputs)) and not _splits_evenly(node))
def split_by_slices(op: Builder, node: ir.Node, x: Tensor, *_: Tensor) -> list[Tensor]:
    axis = node.attributes.get_int("axis", 0)
    sizes = (part.shape.numpy()[axis] for part in node.outputs if part.shape is not None)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [op.Slice(x, [start], [end], [axis]) for start, end in bounds]


@rewrite("Concat", when=lambda node: len(node.inputs) > _MOST_TENSORS)
def concat_in_groups(op: Builder, node: ir.Node, *inputs: Tensor) -> Tensor:
    groups = (inputs[start : start + _MOST_TENSORS] for start in range(0, len(inputs), _MOST_TENSORS))
    return op.Concat(*(op.Concat(*group, **node.attributes) for group in groups), **node.attributes)

"""Puts a kernel in place of a scatter into zeros. The runtime's copies the zeros, and indexes every element."""

import onnx_ir as ir

from ortclip.backends.cpu.rewriting import constant_of, dims_of, is_float32, made_by, replace
from ortclip.graph.tensor import INT64


def fuse_scatters(graph: ir.Graph) -> None:
    for node in list(graph):
        if (output_sizes := sizes_of_zeros(node)) is not None:
            _fuse(node, output_sizes)


def sizes_of_zeros(node: ir.Node) -> ir.Value | None:
    """The output's sizes, if the node is a scatter that adds into zeros."""
    adds = made_by(node.outputs[0], "ScatterElements") and node.attributes.get_string("reduction") == "add"
    zeros = made_by(node.inputs[0], "Expand") if adds else None
    fill = None if zeros is None else constant_of(zeros.inputs[0])
    return None if zeros is None or fill is None or fill.ndim or fill.any() else zeros.inputs[1]


def _fuse(node: ir.Node, output_sizes: ir.Value) -> None:
    _, indices, updates = node.inputs
    dims = dims_of(updates)
    if not dims or not is_float32(updates) or indices is None or indices.dtype != INT64:
        return
    axis = node.attributes.get_int("axis", 0) % len(dims)
    spread = made_by(indices, "Expand")
    reshape = made_by(spread.inputs[0], "Reshape") if spread else None
    sizes = constant_of(reshape.inputs[1]) if reshape else None
    one_per_slice = [-1 if other == axis else 1 for other in range(len(dims))]
    if spread and sizes is not None and sizes.tolist() == one_per_slice:
        indices = spread.inputs[0]
    replace(node, "ScatterAdd", [axis], [output_sizes, indices, updates])

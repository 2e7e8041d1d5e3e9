"""How much memory a run of a graph needs."""

import itertools
import math

import onnx_ir as ir

from ortclip.graph.dataflow import reads
from ortclip.graph.traits import RESHAPES


def peak_bytes(graph: ir.Graph) -> int:
    """The most that is alive at once between the inputs and the outputs, if the nodes run as they are written.

    Only tensors of fixed sizes count.
    """
    owners: dict[ir.Value, ir.Value] = {}
    first, last = dict[ir.Value, int](), dict[ir.Value, int]()
    for index, node in enumerate(graph):
        last |= {owners[x]: index for x in reads(node) if x in owners}
        for y in (y for y in node.outputs if not y.is_graph_output() and node.op_type != "Constant"):
            if node.op_type not in RESHAPES:
                owners[y], first[y], last[y] = y, index, index
            elif (x := node.inputs[0]) in owners:
                owners[y] = owners[x]
    changes = [0] * (len(graph) + 1)
    for y, index in first.items():
        if y.shape is not None and y.shape.is_static() and y.dtype is not None:
            size = math.prod(y.shape.numpy()) * y.dtype.bitwidth // 8
            changes[index] += size
            changes[last[y] + 1] -= size
    return max(itertools.accumulate(changes))

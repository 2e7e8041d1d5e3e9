"""An operator that passes its input on, and no gradient back. It exists only until its graph is differentiated."""

import onnx_ir as ir

from ortclip.graph.tensor import qualified_name

STOP = "ortclip.torch::StopGradient"


def remove_stops(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        if qualified_name(node) == STOP:
            node.domain, node.op_type = "", "Identity"
    graph.opset_imports.pop(STOP.partition("::")[0], None)

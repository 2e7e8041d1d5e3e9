"""An operator that passes its input on, and no gradient back. It exists only until its graph is differentiated."""

import onnx_ir as ir

from ortclip.autodiff.registry import gradient
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor, qualified_name
from ortclip.graph.traits import STOP

# On the Identity that is left of one.
STOPPED = "ortclip.stopped"


@gradient(STOP, settings=[0])
def stop_gradient(op: Builder, dy: Tensor, y: Tensor, x: Tensor) -> None:
    """Its one input counts as a setting, and no gradient flows to those."""


def remove_stops(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        if qualified_name(node) == STOP:
            node.domain, node.op_type = "", "Identity"
            node.metadata_props[STOPPED] = ""
    graph.opset_imports.pop(STOP.partition("::")[0], None)

"""Turns a traced and expanded graph into an ONNX model, with the machinery of PyTorch's exporter."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import version_converter
from torch import fx

from ortclip.errors import Error, first_line
from ortclip.graph.builder import OPSET
from ortclip.graph.dataflow import remove_dead_nodes
from ortclip.torch import internals
from ortclip.torch.operators.expansion import EXPANSION, FAULT_COUNTS, HELD
from ortclip.torch.operators.float64 import keep_float64_numbers
from ortclip.torch.operators.translations import registry
from ortclip.transforms.assembly import IR_VERSION

# The metadata by which an ONNX node names the operator that it came from.
FX_NODE = "pkg.torch.onnx.fx_node"


def to_onnx(graph: fx.Graph) -> ir.Model:
    """A graph that could meet values which PyTorch refuses has their count as a last output."""
    empty = ir.Graph([], [], nodes=[], name="main_graph")
    model = ir.Model(empty, ir_version=IR_VERSION, producer_name="pytorch")
    try:
        _translate(_expanded(graph, counts_faults=True), model, model.graph)
        internals.add_opset_imports(model)
        version_converter.convert_version(model, OPSET, fallback=True)
    except Exception as error:  # the translations raise anything
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise Error(f"its translation to ONNX fails ({first_line(cause)})") from error
    remove_dead_nodes(model.graph)
    for value in model.graph.inputs:  # to the exporter, a size that the trace has fixed is a symbol named "4"
        value.shape = ir.Shape([int(str(dim)) if str(dim).isdigit() else dim for dim in value.shape or ()])
    return model


def _translate(graph: fx.Graph, model: ir.Model, into: ir.Graph | ir.Function) -> None:
    functions = {}
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(held := node.meta[HELD], fx.GraphModule):
            name, body = f"subgraph{len(model.functions)}", ir.Graph([], [], nodes=[])
            functions[node.target] = function = ir.Function(internals.FUNCTION_DOMAIN, name, graph=body, attributes=())
            model.functions[function.identifier()] = function
            _translate(_expanded(held.graph, counts_faults=False), model, function)
        else:
            node.meta["val"] = held
    internals.translate_graph(
        graph, model, graph_like=into, owned_graphs=functions, lower="at_conversion", registry=registry()
    )


def _expanded(graph: fx.Graph, counts_faults: bool) -> fx.Graph:
    """A copy in which every node has a translation, and operands of one type."""
    flat, copies, faults = fx.Graph(), dict[fx.Node, Any](), None

    def inlined(inner: fx.Graph, node: fx.Node) -> Any:
        given = (copies[x] for x in node.all_input_nodes)
        return flat.graph_copy(inner, dict(zip(inner.find_nodes(op="placeholder"), given, strict=True)))

    def add(target: Any, *args: fx.Node) -> fx.Node:
        node = flat.call_function(target, args)
        node.meta["val"] = args[0].meta["val"]
        return node

    for node in graph.nodes:
        for counter in node.meta.get(FAULT_COUNTS, {}).values() if counts_faults else ():
            count = inlined(counter, node)
            faults = count if faults is None else add(torch.ops.aten.add.Tensor, faults, count)
        if node.op == "output":
            results = internals.pytree.tree_leaves(fx.map_arg(node.args[0], copies.__getitem__))
            # A translation may hand its input on, and one value cannot be two outputs.
            flat.output([add(torch.ops.aten.clone.default, y) for y in (*results, faults) if y is not None])
        elif EXPANSION in node.meta:
            copies[node] = inlined(node.meta[EXPANSION], node)
        elif node.args and isinstance(node.args[0], fx.Node) and isinstance(copies[node.args[0]], Sequence):
            copies[node] = copies[node.args[0]][node.args[1]]  # one result of an expansion
        elif node.op != "call_function" or node.meta.get("val") is not None:
            copies[node] = flat.node_copy(node, copies.__getitem__)
    flat.eliminate_dead_code(lambda x: x.op in ("placeholder", "output"))
    with internals.detect_fake_mode([node.meta.get("val") for node in flat.nodes]) or torch.no_grad():
        internals.TypePromotion(flat).run()
        keep_float64_numbers(flat)
    return flat

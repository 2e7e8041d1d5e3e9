"""Moves weights to where they can train: among the initializers of the main graph."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortclip.errors import Error, first_line
from ortclip.frontends.parameters import PARAMETER_NAME, VERDICT, setting
from ortclip.frontends.repair import evidence, report
from ortclip.frontends.repair.report import Notes
from ortclip.graph.editor import Editor, redirect
from ortclip.graph.tensor import FLOAT_TYPES


def inline_functions_with_weights(model: ir.Model) -> None:
    """A function has no initializers, so one that holds a weight must go."""
    nodes = (node for function in model.functions.values() for node in function.all_nodes())
    if any(_tensor_of(node) is not None and _is_weight(node.outputs[0]) for node in nodes):
        try:
            InlinePass()(model)
        except Exception as error:  # the pass has no one kind
            raise Error(f"The model's functions cannot be inlined ({first_line(error)}). Switch repair off.") from error


def lift_subgraph_initializers(editor: Editor, notes: Notes) -> None:
    lifted: dict[str, ir.Value] = {}
    for graph in list(editor.graph.subgraphs()):
        for name, value in list(graph.initializers.items()):
            if value.dtype not in FLOAT_TYPES or value.const_value is None or not evidence.dims(value):
                continue
            if value.is_graph_input() or value.is_graph_output():
                continue
            # Both branches of an If may hold the same weight.
            if name not in lifted or not np.array_equal(evidence.elements(lifted[name]), evidence.elements(value)):
                if name not in editor.graph.initializers:
                    editor.release(name)
                lifted[name] = editor.initializer(name, value.const_value)
                lifted[name].metadata_props.update(value.metadata_props)
                notes.add(report.LIFTED, lifted[name].name)
            redirect(value.uses(), lifted[name])
            del graph.initializers[name]


def lift_constants(editor: Editor, notes: Notes) -> None:
    """Constant nodes train in a model that keeps its weights there. Beside real weights they train only by name."""
    constants = {node: data for node in editor.graph.all_nodes() if (data := _tensor_of(node)) is not None}
    weights = {node for node in constants if _is_weight(node.outputs[0])}
    are_all = bool(weights) and not any(map(evidence.dims, evidence.float_initializers(editor.model).values()))
    for node, data in constants.items():
        if (output := node.outputs[0]).is_graph_output():
            continue
        if are_all and not all(_is_setting(*use, editor.model) for use in evidence.readers(output)):
            notes.add(report.LIFTED, editor.replace_by_initializer(node, data).name)
        elif not are_all and node in weights and editor.model.producer_name != "pytorch":
            editor.replace_by_initializer(node, data).meta[VERDICT] = "a Constant node"


def _is_setting(node: ir.Node, index: int, model: ir.Model) -> bool:
    """Running statistics do not train either, but may have to be updated."""
    return node.op_type != "BatchNormalization" and setting(node, index, model) is not None


def _tensor_of(node: ir.Node) -> ir.TensorProtocol | None:
    """A Constant node's floats, unless they are a literal."""
    if node.op_type != "Constant" or node.domain or any(a.is_ref() for a in node.attributes.values()):
        return None
    data = node.attributes.get_tensor("value")
    if data is None or data.dtype not in FLOAT_TYPES:
        return None
    value = node.outputs[0]
    is_learnt = PARAMETER_NAME.search(value.name or "") or (len(data.shape) and _follows_weight(value))
    return data if data.size > 1 or is_learnt else None


def _follows_weight(value: ir.Value) -> bool:
    """Whether one number is the bias of a layer with one output."""
    nodes = [node for node, _ in evidence.readers(value)]
    nodes += [before for node in nodes if node.op_type == "Add" for before in node.predecessors()]
    return any(node.op_type in evidence.MULTIPLYING for node in nodes)


def _is_weight(value: ir.Value) -> bool:
    return evidence.is_multiplied(value) or evidence.is_looked_up(value)

"""PyTorch's exporters write the dropout inside attention without `training_mode`, so that it never drops."""

import re

import numpy as np
import onnx_ir as ir

from ortclip.frontends.repair import report
from ortclip.frontends.repair.history import for_training
from ortclip.frontends.repair.metadata import read_call
from ortclip.frontends.repair.report import Notes
from ortclip.graph.editor import Editor
from ortclip.graph.replay import label
from ortclip.graph.traits import COPIES, behind, scalar_of


def restore_attention_dropout(editor: Editor, notes: Notes) -> None:
    """A module in `eval()` mode asks for a ratio of 0, so any other ratio was meant to drop."""
    if editor.model.producer_name != "pytorch" or editor.opset < 12:
        return
    for node in list(editor.graph.all_nodes()):
        if is_idle_attention_dropout(node):
            node.resize_inputs(3)
            with editor.before(node), for_training(editor):
                node.replace_input_with(2, editor.constant(np.True_))
            notes.add(report.ATTENTION_DROPS, label(node))
        elif node.op_type == "MatMul" and _is_softmax(node.inputs[0]) and (ratio := _recorded_ratio(node)):
            with editor.before(node), for_training(editor):  # the exporter's optimizer has deleted it
                node.replace_input_with(0, editor.Dropout(node.inputs[0], np.float32(ratio), np.True_))
            notes.add(report.ATTENTION_DROPS, label(node))
        elif node.op_type == "Attention" and _recorded_ratio(node):
            notes.add(report.ATTENTION_CANNOT_DROP, label(node))


def is_idle_attention_dropout(node: ir.Node) -> bool:
    """Whether the node is a Dropout after a softmax that has a ratio, and no `training_mode`."""
    if node.op_type != "Dropout" or len(node.inputs) != 2 or node.inputs[1] is None:
        return False
    return _is_softmax(node.inputs[0]) and scalar_of(node.inputs[1]) != 0


def _is_softmax(value: ir.Value | None) -> bool:
    """Whether the value is a softmax, perhaps with its NaN replaced."""
    node = None if value is None else behind(value, COPIES).producer()
    if node is not None and node.op_type == "Where":
        return _is_softmax(node.inputs[2])
    return node is not None and node.op_type == "Softmax"


def _recorded_ratio(node: ir.Node) -> float:
    call = read_call(node)
    if call is None or call.operator != "scaled_dot_product_attention":
        return 0
    return float(call.argument(4)) if re.fullmatch(r"0\.\d+|\d(\.\d+)?e-\d+", call.argument(4)) else 0

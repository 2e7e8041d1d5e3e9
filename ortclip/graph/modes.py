"""Training and inference behaviour of the operators that have both."""

from collections.abc import Callable

import onnx_ir as ir

from ortclip.errors import Error
from ortclip.graph.dataflow import every_node, is_read
from ortclip.graph.editor import Editor
from ortclip.graph.masks import keep_everything
from ortclip.graph.opset import modernized
from ortclip.graph.replay import label
from ortclip.graph.traits import GENERATORS, scalar_of

BATCH_NORM_MODES = ("train", "eval")


def normalizes_by_batch(node: ir.Node) -> bool:
    if not _is_batch_norm(node):
        return False
    # Before opset 14 there was no attribute: asking for the statistics was what chose training.
    return bool(node.attributes.get_int("training_mode")) or any(value.name for value in node.outputs[1:])


def for_training(model: ir.Model, batch_norm: str | None) -> ir.Model:
    """A `modernized` copy. Its batch normalisations are in the given mode, or for None in their own."""
    old_style = set()
    if model.opset_imports.get("", 14) < 14 and any(map(normalizes_by_batch, model.graph.all_nodes())):
        edit = Editor(model := model.clone())
        for node in filter(normalizes_by_batch, list(model.graph.all_nodes())):  # the converter refuses these
            old_style.add(node.outputs[0].name)
            _switch_to_running_statistics(edit, node)
    edit = Editor(model := modernized(model))
    layers = list(filter(_is_batch_norm, model.graph.all_nodes()))
    if batch_norm == "train" and not layers:
        raise Error(
            "batch_norm: the model has no BatchNormalization. If the exporter folded it away, "
            "export with optimize=False, or with do_constant_folding=False if dynamo=False."
        )
    for node in layers:
        by_batch = batch_norm == "train" or (batch_norm is None and node.outputs[0].name in old_style)
        if batch_norm == "eval" and normalizes_by_batch(node):
            _switch_to_running_statistics(edit, node)
        elif by_batch and not switch_to_batch_statistics(node, str):
            raise Error(
                f"BatchNormalization {label(node)!r} cannot update its running statistics: they must be "
                "initializers of their own, and the node in the main graph. Leave repair on, or set batch_norm "
                "to eval."
            )
    return model


def batch_norm_notes(model: ir.Model, batch_norm: str | None) -> list[str]:
    """Most exports are made in inference mode without a thought for training, so that is worth saying."""
    fixed = sum(_is_batch_norm(node) and not normalizes_by_batch(node) for node in model.graph.all_nodes())
    note = f"BatchNormalization keeps its running statistics fixed in {fixed} of the layers, as exported. "
    return [note + "To use the batch's, set batch_norm to train."] if fixed and batch_norm is None else []


def switch_to_batch_statistics(node: ir.Node, unused_name: Callable[[str], str]) -> bool:
    """Puts a batch normalisation of opset 14 or later into training mode, if its statistics can be state."""
    if normalizes_by_batch(node):
        return True
    for index, running in enumerate(node.inputs[3:], 3):
        if running is None or not running.is_initializer() or running.graph is not node.graph:
            return False
        if not all(_is_batch_norm(reader) and position == index for reader, position in running.uses()):
            return False
    node.attributes["training_mode"] = ir.AttrInt64("training_mode", 1)
    node.resize_outputs(3)
    for output, name in zip(node.outputs[1:], ("running_mean", "running_var"), strict=True):
        output.name = unused_name(f"{node.outputs[0].name}/new_{name}")
    return True


def switch_to_inference(model: ir.Model) -> None:
    """Turns dropout off, also where it is spelt out, and makes batch normalisation use its running statistics."""
    edit = Editor(model)
    for node in every_node(model):
        if node.op_type == "Dropout" and not node.domain and len(node.inputs) > 2:
            if scalar_of(node.inputs[1]) != 0:  # or else it is off, and may stay as the user has it
                node.resize_inputs(2)
        elif node.op_type in GENERATORS:
            keep_everything(edit, node)
        elif normalizes_by_batch(node):
            _switch_to_running_statistics(edit, node)


def _is_batch_norm(node: ir.Node) -> bool:
    return node.op_type == "BatchNormalization" and not node.domain


def _switch_to_running_statistics(edit: Editor, node: ir.Node) -> None:
    node.attributes.pop("training_mode", None)
    # Outputs 3 and 4, before opset 14, are the batch's own mean and variance.
    for updated, running in zip(node.outputs[1:], [*node.inputs[3:]] * 2, strict=False):
        if running is not None and is_read(updated):
            with edit.after(node):
                edit.substitute(updated, edit.Identity(running))
    node.resize_outputs(1)

"""The order of the repairs."""

from collections.abc import Collection

import onnx_ir as ir

from ortclip.frontends.given_gradients import SUFFIXES
from ortclip.frontends.parameters import find_constants
from ortclip.frontends.repair import evidence, folds, lifting, report, scopes, unrecorded
from ortclip.frontends.repair.attention import restore_attention_dropout
from ortclip.frontends.repair.history import ADDED, Before
from ortclip.frontends.repair.recorded import RecordedRepairs
from ortclip.frontends.repair.repeats import join_repeats
from ortclip.frontends.repair.report import Notes
from ortclip.frontends.repair.stops import restore_stops
from ortclip.frontends.source import Source
from ortclip.graph.editor import Editor

_READ_QUANTIZED = ("DequantizeLinear", "MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv", "MatMulNBits")


def repair(model: ir.Model) -> Source:
    """Edits the model so that its initializers are its parameters again."""
    lifting.inline_functions_with_weights(model)
    editor, notes, before = Editor(model), Notes(), Before(model)
    lifting.lift_subgraph_initializers(editor, notes)
    records = RecordedRepairs(editor, notes)
    if is_recorded := bool(records.calls) and records.inventory.is_complete:
        records.repair()
    else:
        lifting.lift_constants(editor, notes)
        had_aliases = scopes.separate_aliases(editor, notes)
        unrecorded.tie_transposes(editor, notes)
        folds.warn_of_unrecorded_folds(editor, notes)
        scopes.recover_names(editor, notes)
        if not had_aliases:
            unrecorded.separate_uniform(editor, notes)
        unrecorded.restore_biases(editor, notes)
        folds.hold_padded_biases(editor, notes)
    join_repeats(editor, notes)
    restore_attention_dropout(editor, notes)
    constants = find_constants(model)
    restore_stops(editor, notes, constants)
    before.mark_changes()
    if model.producer_name == "pytorch":
        notes.add(_blind_spots(model, is_recorded), None)
    _warn_of_fixed_batch(editor, notes)
    _warn_of_quantized_weights(editor, notes)
    return Source(model, constants, notes=notes.lines(), folded=notes.folded())


def needs_repaired_names(model: ir.Model, weights: Collection[str]) -> bool:
    """Whether weights are named as in the PyTorch module. Bound any earlier, one would fill all that it stands for."""
    valueless = {value.name for value in model.graph.inputs if not value.is_initializer()}
    in_file_terms = any(name in valueless or evidence.is_generated(name) for name in weights)
    has_gradients = any((value.name or "").endswith(SUFFIXES) for value in model.graph.outputs)
    return model.producer_name == "pytorch" and not in_file_terms and not has_gradients


def _blind_spots(model: ir.Model, is_recorded: bool) -> str:
    if not is_recorded:
        return report.BLIND_UNRECORDED
    # The optimizer makes initializers of all constants.
    has_constants = any(node.op_type == "Constant" and ADDED not in node.metadata_props for node in model.graph)
    return report.BLIND_UNOPTIMIZED if has_constants else report.BLIND_OPTIMIZED


def _warn_of_fixed_batch(editor: Editor, notes: Notes) -> None:
    inputs = [value for value in editor.graph.inputs if not value.is_initializer() and value.shape]
    shapes = [value.shape for value in inputs if value.shape]
    is_fixed = all(shape.is_static() for shape in shapes) and any(shape[0] != 1 for shape in shapes[:1])
    if editor.model.producer_name == "pytorch" and is_fixed:  # a step frees a batch of one
        for value in inputs:
            notes.add(report.FIXED_BATCH, value.name)


def _warn_of_quantized_weights(editor: Editor, notes: Notes) -> None:
    for name, value in editor.graph.initializers.items():
        is_integer = value.dtype is not None and value.dtype.is_integer() and len(evidence.dims(value)) > 1
        if is_integer and any(node.op_type in _READ_QUANTIZED for node, _ in evidence.readers(value)):
            notes.add(report.QUANTIZED, name)

"""Stops the gradient where the module did: at `detach`, and at an embedding's padding row. ONNX has neither."""

import re
from collections.abc import Container, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ortclip.frontends.repair import evidence, report
from ortclip.frontends.repair.folds import arithmetic_in
from ortclip.frontends.repair.history import for_training
from ortclip.frontends.repair.metadata import FxCall, Inventory, argument_of, is_replayed, read_call, stem
from ortclip.frontends.repair.report import Notes
from ortclip.graph.editor import Editor, Use, redirect
from ortclip.graph.replay import label
from ortclip.graph.tensor import INT64
from ortclip.graph.traits import SHAPE_READERS, STOP
from ortclip.iterables import grouped

_DETACHED = re.compile(r"%detach_?(_\d+)?")
# These read their inputs' types and shapes alone.
_WITHOUT_GRADIENT = SHAPE_READERS | {"RandomUniformLike", "RandomNormalLike", "EyeLike"}


def restore_stops(editor: Editor, notes: Notes, constants: Container[str]) -> None:
    if editor.model.producer_name != "pytorch" or editor.opset < 11:
        return
    calls = {node: call for node in editor.graph.all_nodes() if (call := read_call(node)) is not None}
    lookups = [node for node in editor.graph.all_nodes() if node.op_type == "Gather"]
    if not calls and all(_only_zero_row(node, x) is None for node in lookups if (x := node.inputs[0]) is not None):
        return
    varying = _from_parameters(editor.model, constants)
    _warn_of_replayed_blocks(notes, calls, varying)
    _warn_of_twins(notes, calls, varying)
    _restore_detaches(editor, notes, calls, varying)
    for node in lookups:
        if (table := node.inputs[0]) in varying and table is not None:
            _restore_padding(editor, notes, node, table, calls.get(node))


def _from_parameters(model: ir.Model, constants: Container[str]) -> set[ir.Value]:
    """The floats that a gradient could flow back from."""
    found = {value for name, value in evidence.float_initializers(model).items() if name not in constants}
    for node in model.graph.all_nodes():
        if any(node.inputs[index] in found for _, index in _outer_uses([node])):
            found.update(x for x in node.outputs if x.dtype is None or x.dtype.is_floating_point())
    return found


def _restore_detaches(editor: Editor, notes: Notes, calls: dict[ir.Node, FxCall], varying: set[ir.Value]) -> None:
    groups = grouped(calls, lambda node: calls[node].name)
    inventory = Inventory(editor.graph)
    for nodes in groups.values():
        call = calls[nodes[0]]
        # Where detach still has its node, the stop goes there.
        lost = [x for x in call.tensors if _DETACHED.fullmatch(x) and x[1:] not in groups]
        if not lost and not _DETACHED.fullmatch(f"%{call.operator}"):
            continue
        uses = [use for use in _outer_uses(nodes) if use[0].inputs[use[1]] in varying]
        stopped = _detached(uses, nodes, lost, calls, inventory) if lost else uses
        if stopped is None:
            notes.add(report.UNCLEAR_DETACH, label(nodes[-1]))
        for node, index in stopped or ():
            with editor.before(node):
                node.replace_input_with(index, _stopped(editor, node.inputs[index]))
            notes.add(report.DETACHED, label(nodes[-1]))


def _outer_uses(nodes: Sequence[ir.Node]) -> Iterator[Use]:
    """What the nodes of one call compute with, of all that was made before it."""
    for node in nodes:
        inputs = () if node.op_type in _WITHOUT_GRADIENT else node.inputs[: 1 if node.op_type == "CastLike" else None]
        yield from ((node, index) for index, x in enumerate(inputs) if x is not None and x.producer() not in nodes)


def _detached(
    uses: list[Use], nodes: Sequence[ir.Node], lost: Sequence[str], calls: dict[ir.Node, FxCall], inventory: Inventory
) -> list[Use] | None:
    """Which of the uses stand for the arguments `lost`. None if that cannot be told."""
    call = calls[nodes[0]]
    if all(x in lost or x.startswith("%sym_") for x in call.tensors):
        return uses
    by_place = [argument_of(node, index, call) for node, index in uses]
    if len(nodes) == 1 and len(nodes[0].inputs) == len(call.tensors):
        by_place = [known or call.tensors[index] for known, (_, index) in zip(by_place, uses, strict=True)]
    if None not in by_place:
        return [use for use, argument in zip(uses, by_place, strict=True) if argument in lost]

    def is_named(value: ir.Value | None) -> bool:
        made_by = calls.get(producer) if value is not None and (producer := value.producer()) else None
        own = evidence.initializer_behind(value)
        if made_by is not None and f"%{made_by.name}" in call.tensors:
            return True
        return own is not None and own.name in map(inventory.by_argument.get, call.tensors)

    unnamed = [(node, index) for node, index in uses if not is_named(node.inputs[index])]
    # A value that has lost its name may as well have come through a `clone`, and one that has it may be both.
    outer = {node.inputs[index] for node, index in _outer_uses(nodes)}
    is_clear = len({x for x in outer if not is_named(x) and _is_computed_float(x)}) == len(set(lost))
    return unnamed if is_clear else None


def _is_computed_float(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    is_float = value is not None and value.dtype is not None and value.dtype.is_floating_point()
    return is_float and node is not None and node.op_type != "Constant"


def _warn_of_twins(notes: Notes, calls: dict[ir.Node, FxCall], varying: set[ir.Value]) -> None:
    """The exporter's optimizer takes f(x) and f(x.detach()) for the same, and keeps one node for both."""
    known = {call.name for call in calls.values()}
    lost = {x[1:] for call in calls.values() for x in call.tensors} - known
    if not any(_DETACHED.fullmatch(f"%{name}") for name in lost):
        return
    for node, call in calls.items():
        named = {x[1:] for reader in node.successors() if reader in calls for x in calls[reader].tensors}
        if node.outputs[0] in varying and stem(call.name) in arithmetic_in(named & lost):
            notes.add(report.UNCLEAR_DETACH, label(node))


def _warn_of_replayed_blocks(notes: Notes, calls: dict[ir.Node, FxCall], varying: set[ir.Value]) -> None:
    for node in calls:
        if is_replayed(node) and node.outputs[0] in varying:
            notes.add(report.MAYBE_NO_GRAD, label(node))


def _restore_padding(editor: Editor, notes: Notes, node: ir.Node, table: ir.Value, call: FxCall | None) -> None:
    if call is not None:
        if call.operator != "embedding":
            return
        if call.argument(3) == "True":
            notes.add(report.SCALED_BY_FREQUENCY, table.name)
        row, note = int(call.argument(2)) if call.argument(2).isdecimal() else None, report.PADDING
    else:
        row, note = _only_zero_row(node, table), report.PADDING_BY_GUESS
    if row is None or (indices := node.inputs[1]) is None:
        return
    rows, uses = node.outputs[0], list[Use](node.outputs[0].uses())
    if rows.is_graph_output() and table.is_initializer():  # its node must stay, so the whole table takes the detour
        rows, uses, indices = table, [(node, 0)], None
    with editor.after(node) if rows is not table else editor.before(node), for_training(editor):
        numbers = np.arange(evidence.dims(table)[0]) if indices is None else editor.Cast(indices, to=int(INT64))
        is_padding = editor.along("Unsqueeze", editor.Equal(numbers, np.int64(row)), [-1])
        kept = editor.Where(is_padding, _stopped(editor, rows), rows)
    kept.type, kept.shape = rows.type, rows.shape
    redirect(uses, kept)
    notes.add(note, table.name)


def _only_zero_row(node: ir.Node, table: ir.Value) -> int | None:
    """PyTorch starts the padding row at zero, where it stays."""
    if node.attributes.get_int("axis") or len(evidence.dims(table)) != 2 or not (table.name or "").endswith("weight"):
        return None
    data = evidence.elements(table)
    zeros = [row for row in np.flatnonzero(~data[:, :1].any(axis=1))[:8] if not data[row].any()]
    return int(zeros[0]) if len(zeros) == 1 and len(data) > 1 else None


def _stopped(editor: Editor, value: ir.Value | None) -> ir.Value:
    assert value is not None
    with for_training(editor):
        result = editor.emit(STOP, [value])[0]
    result.type, result.shape = value.type, value.shape
    return result

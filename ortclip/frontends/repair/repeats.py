"""Undoes a folded lookup or broadcast, such as a table of relative positions, whose repeats would train apart."""

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.frontends.parameters import why_constant
from ortclip.frontends.repair import evidence, report
from ortclip.frontends.repair.metadata import Inventory, folded_from
from ortclip.frontends.repair.report import Notes
from ortclip.graph.dataflow import is_interface
from ortclip.graph.editor import Editor, redirect

# The dynamo exporter folds nothing larger.
_MOST_ELEMENTS = 512 * 512


def join_repeats(editor: Editor, notes: Notes) -> None:
    inventory = Inventory(editor.graph)
    for name, value in evidence.float_initializers(editor.model).items():
        if is_interface(value) or not (folded_from(value) or evidence.is_generated(name)):
            continue
        if evidence.long_axes(value) < 2 or np.prod(evidence.dims(value)) > _MOST_ELEMENTS:
            continue
        if why_constant(value, editor.model, inventory):
            continue
        if evidence.is_multiplied(value) or evidence.is_looked_up(value):
            continue
        if not evidence.is_uniform(value):
            _split_off_mask(editor, value)
            _join(editor, notes, value)
        elif _is_token_per_row(editor.graph, value):
            _join(editor, notes, value, len(evidence.dims(value)) - 1)


def _is_token_per_row(graph: ir.Graph, value: ir.Value) -> bool:
    """Whether this is a class token, expanded to a fixed batch size. One of zeros does not show that by its values."""
    sizes = {x.shape[0] for x in graph.inputs if x.shape and not x.is_initializer()}
    is_joined = all(node.op_type == "Concat" for node, _ in value.uses())
    return is_joined and len(shape := evidence.dims(value)) == 3 and min(shape[:2]) == 1 and max(shape[:2]) in sizes


def _split_off_mask(editor: Editor, value: ir.Value) -> None:
    """A causal mask that was added to a parameter must not decay with it."""
    data, uses = evidence.elements(value), list(value.uses())
    if (masked := data <= evidence.MASKED).any():
        mask = editor.initializer(f"{value.name}/mask", np.where(masked, data, np.zeros_like(data)))
        value.const_value = ir.Tensor(np.where(masked, np.zeros_like(data), data), value.dtype, name=value.name)
        redirect(uses, editor.view("Add", value, mask))


def _join(editor: Editor, notes: Notes, value: ir.Value, axis: int | None = None) -> None:
    """Keeps each distinct vector along one axis once. By default that is the axis which leaves the least."""
    data, name, uses = evidence.elements(value), value.name or "", list(value.uses())
    lookups = [_as_lookup(np.moveaxis(data, along, -1)) for along in range(data.ndim)]
    if axis is None:  # a tie goes to the longer rows, which chance repeats less
        axis = min(range(data.ndim), key=lambda along: (lookups[along][0].size, -data.shape[along]))
    rows, indices = lookups[axis]
    if rows.size > 0.75 * data.size:
        return
    value.const_value, value.shape = ir.Tensor(rows, value.dtype, name=name), ir.Shape(rows.shape)
    result = editor.view("Gather", value, editor.initializer(f"{name}/rows", indices))
    if axis != data.ndim - 1:
        order = list(range(data.ndim - 1))
        order.insert(axis, data.ndim - 1)
        result = editor.view("Transpose", result, perm=order)
    redirect(uses, result)
    notes.add(report.REPEATS, name)


def _as_lookup(data: Array) -> tuple[Array, Array]:
    """The distinct vectors along the last axis, in the order of their first appearance, and where each one goes."""
    rows = np.ascontiguousarray(data).reshape(-1, data.shape[-1])
    keys = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[np.sort(first)], np.argsort(np.argsort(first))[inverse].reshape(data.shape[:-1]).astype(np.int64)

"""Undoes a folded lookup or broadcast, such as a table of relative positions, whose repeats would train apart."""

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.sources.parameters import find_constants
from ortclip.sources.repair import evidence, report
from ortclip.sources.repair.editor import Editor, is_pinned, redirect
from ortclip.sources.repair.metadata import folded_from

# The dynamo exporter folds nothing larger.
_MOST_ELEMENTS = 512 * 512


def join_repeats(editor: Editor) -> None:
    constants = find_constants(editor.model)
    for name, value in evidence.float_initializers(editor.model).items():
        if name in constants or is_pinned(value) or not (folded_from(value) or evidence.is_generated(name)):
            continue
        if evidence.long_axes(value) < 2 or np.prod(evidence.dims(value)) > _MOST_ELEMENTS:
            continue
        if not evidence.is_multiplied(value) and not evidence.is_looked_up(value) and not evidence.is_uniform(value):
            _join(editor, value)


def _join(editor: Editor, value: ir.Value) -> None:
    data, name, uses = evidence.elements(value), value.name or "", list(value.uses())
    lookups = {axis: _as_lookup(np.moveaxis(data, axis, -1)) for axis in range(data.ndim)}
    # A tie goes to the longer rows, which chance repeats less.
    axis = min(lookups, key=lambda axis: (lookups[axis][0].size, -data.shape[axis]))
    rows, indices = lookups[axis]
    if rows.size > 0.75 * data.size:
        return
    value.const_value, value.shape = ir.Tensor(rows, value.dtype, name=name), ir.Shape(rows.shape)
    result = editor.view("Gather", [value, editor.initializer(f"{name}/rows", indices)])
    if axis != data.ndim - 1:
        order = list(range(data.ndim - 1))
        order.insert(axis, data.ndim - 1)
        result = editor.view("Transpose", [result], perm=order)
    redirect(uses, result)
    editor.report.add(report.REPEATS, name)


def _as_lookup(data: Array) -> tuple[Array, Array]:
    """The distinct vectors along the last axis, in the order of their first appearance, and where each one goes."""
    rows = np.ascontiguousarray(data).reshape(-1, data.shape[-1])
    keys = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[np.sort(first)], np.argsort(np.argsort(first))[inverse].reshape(data.shape[:-1]).astype(np.int64)

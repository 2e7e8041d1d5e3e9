"""Tables of numbers: a column for each input, or all columns side by side in one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortclip.data.examples import Batch, Examples, ModelSpec
from ortclip.data.numbers import Numbers, holds_lists, lists
from ortclip.data.spool import EvenRows
from ortclip.data.tables import Column, Table
from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.runtime.batch import Input


def choose_columns(
    table: Table, model: ModelSpec, features: Sequence[str], label: str | None, arrays: Mapping[str, str]
) -> dict[str, list[str]]:
    """The columns of each input. One that has no column of its name takes the `features`, or else all the rest."""
    known = [column for columns in model.columns.values() for column in columns]
    if model.columns.keys() == model.inputs.keys() and all(map(table.find, known)) and not (features or arrays):
        again = {name: [table.named(column) for column in columns] for name, columns in model.columns.items()}
        if not any(label in columns for columns in again.values()):
            return again
    own = {name: table.named(arrays[name]) if name in arrays else table.find(name) for name in model.inputs}
    if features and len(own) == 1:
        own = dict.fromkeys(own)
    chosen = {name: [column] for name, column in own.items() if column not in (None, label) and column}
    open_inputs = [name for name in own if name not in chosen]
    if len(open_inputs) > 1:
        raise table.lacking(f"needs --array {open_inputs[0]}=COLUMN for each of the inputs {listing(open_inputs)}")
    if label in (named := [table.named(name) for name in features]):
        raise Error(f"cannot have {label!r} both as the label and as a feature.")
    rest = named or [column for column in table.columns if column != label and column not in own.values()]
    for name, (column,) in chosen.items() if len(own) == 1 and rest else ():
        if len(rest) + 1 == _width(model.inputs[name]) and not holds_lists(
            next(table.column(column))
        ):  # x, beside y and z
            return {name: [column for column in table.columns if column != label]}
    return chosen | dict.fromkeys(open_inputs, rest)


class Features(Examples):
    needs_float32 = True

    def __init__(self, table: Table, columns: Mapping[str, Sequence[str]], model: ModelSpec, numbers: Numbers):
        super().__init__()
        self._rows = {name: numbers_of(table, own, model.inputs[name], numbers) for name, own in columns.items()}
        self.checksum = sum(rows.checksum for rows in self._rows.values())
        self.notes = [
            f"The input {name!r} takes the columns {listing(own)} as they are, in this order."
            for name, own in columns.items()
            if len(own) > 1
        ]

    def __len__(self) -> int:
        return len(next(iter(self._rows.values())))

    def inputs(self, rows: Array) -> Batch:
        return {name: spool.take(rows) for name, spool in self._rows.items()}


def numbers_of(table: Table, names: Sequence[str], wanted: Input, numbers: Numbers) -> EvenRows:
    """The columns side by side, in the shape of one row of `wanted` where that is fixed."""
    if not names:
        raise Error(f"has no column left for the input {wanted.name!r}.")
    if wanted.dtype.kind not in "biuf":
        raise Error(f"gives numbers, but the input {wanted.name!r} is {wanted}.")
    of_lists = {column.name for column in next(table.read(names)) if holds_lists(column)}
    if not of_lists:
        _check_width(len(names), names, wanted)
    spool = EvenRows(wanted.dtype)
    shapes: dict[str, tuple[int, ...]] = {}
    for piece in table.read(names):
        parts = [_even(c, wanted.dtype, shapes) if c.name in of_lists else numbers.of(c, wanted.dtype) for c in piece]
        values = parts[0] if len(parts) == 1 else np.hstack([part.reshape(len(part), -1) for part in parts])
        _check_width(values[0].size, names, wanted)
        spool.extend(values if _width(wanted) is None else values.reshape(len(values), *wanted.row_dims))
    return spool


def _even(column: Column, dtype: np.dtype[Any], shapes: dict[str, tuple[int, ...]]) -> Array:
    arrays = lists(column, dtype)
    shape = shapes.setdefault(column.name, arrays[0].shape)
    column.require([array.shape == shape for array in arrays], f"The first row's list has the shape {list(shape)}.")
    return np.stack(arrays)


def _width(wanted: Input) -> int | None:
    return math.prod(wanted.row_dims) if wanted.dims and all(isinstance(x, int) for x in wanted.row_dims) else None


def _check_width(found: int, names: Sequence[str], wanted: Input) -> None:
    if _width(wanted) not in (None, found):
        raise Error(
            f"has {found:,} values a row in {listing(names, most=40)}, but the input {wanted.name!r} takes "
            f"{_width(wanted):,}. Choose its columns, in order, with --feature."
        )

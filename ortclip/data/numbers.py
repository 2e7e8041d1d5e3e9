"""Cells as numbers. In text, a comma or a point is read as the table itself shows it to be meant."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortclip.data.tables import Column, Table, is_text
from ortclip.files import Array

# Spaces and apostrophes only ever group digits.
_GROUPING = " '’\u00a0\u202f"
_TRUTHS = {"true": "1", "false": "0"}


def _pattern(decimal: str) -> str:
    groups = _GROUPING + ("," if decimal == "." else ".")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)"
    return rf"^[-+−]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"


PATTERNS = {decimal: _pattern(decimal) for decimal in ".,"}


class Numbers:
    """1,5 shows a decimal comma and 1.5 a point. 1,234 shows neither: its column decides, or else the other columns."""

    def __init__(self, table: Table, names: Sequence[str], decimal: str | None) -> None:
        self._given, self._doubtful = decimal, "," if table.points_are_decimal else ".,"
        self._shown: dict[str, str] = {}
        first = next(table.read(names)) if names else []
        texts = [column.name for column in first if is_text(column.cells) and not holds_lists(column)]
        for piece in table.read(texts) if texts and decimal is None else ():
            for column in (column for column in piece if column.name not in self._shown):
                point, comma = (np.asarray(_fits(column, mark)) for mark in ".,")
                if (point != comma).any():
                    self._shown[column.name] = "." if point[(point != comma).argmax()] else ","
            if len(self._shown) == len(texts):
                break

    def of(self, column: Column, dtype: np.dtype[Any]) -> Array:
        """One number for each row."""
        column.require_filled()
        if not (is_text(column.cells) or pa.types.is_decimal(column.cells.type)):
            return fitted(column, np.asarray(column.cells), dtype)
        cells = self._plain(column) if is_text(column.cells) else column.texts()
        if dtype.kind not in "iu":
            return fitted(column, np.asarray(cells.cast(pa.float64())), dtype)
        exact, limits = list(map(Decimal, cells.to_pylist())), np.iinfo(dtype)  # float64 has only 53 bits
        column.require([limits.min <= x <= limits.max and x == int(x) for x in exact], f"That is no {dtype}.")
        return np.array(list(map(int, exact)), dtype)

    def _plain(self, column: Column) -> pa.Array:
        marks = set(self._shown.values())
        mark = self._given or self._shown.get(column.name) or (marks.pop() if len(marks) == 1 else None)
        cells = pc.utf8_lower(pc.utf8_trim_whitespace(column.cells))
        truths = pc.is_in(cells, pa.array(list(_TRUTHS)))
        column.require(pc.or_(truths, pc.or_(_fits(column, "."), _fits(column, ","))), "That is no number.")
        if mark is None:
            column.require(
                pc.invert(pc.match_substring_regex(cells, f"[{self._doubtful}]")),
                "Its mark could be decimal, or group thousands. Give --decimal , or --decimal . to say which.",
            )
        mark = mark or "."
        column.require(pc.or_(truths, _fits(column, mark)), f"Other numbers have the decimal mark {mark!r}.")
        cells = pc.replace_substring_regex(cells, f"[{_GROUPING}{',' if mark == '.' else '.'}]|^[+]", "")
        for old, new in {mark: ".", "−": "-", **_TRUTHS}.items():
            cells = pc.replace_substring(cells, old, new)
        return cells


def holds_lists(column: Column) -> bool:
    first = column.cells.drop_null()[:1].to_pylist()
    return bool(first) and (isinstance(first[0], list) or str(first[0]).lstrip()[:1] == "[")


def lists(column: Column, dtype: np.dtype[Any]) -> list[Array]:
    """An array for each row."""
    column.require_filled()
    arrays = []
    for index, cell in enumerate(column.objects()):
        try:
            values = np.array(cell, ndmin=1)[None]
        except ValueError as error:
            raise column.refusal(index, "Its lists differ in length.") from error
        one = Column(column.name, column.cells[index : index + 1], column.rows[index : index + 1])
        arrays.append(fitted(one, values, dtype)[0])
    return arrays


def fitted(column: Column, values: Array, dtype: np.dtype[Any]) -> Array:
    """Floats may be rounded to fewer digits. Any other change of a value is refused."""
    if values.dtype.kind not in "biuf":
        raise column.refusal(0, "That is no number.")
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    kept = np.isfinite(result) if dtype.kind == "f" else result == values
    if not kept.all():
        raise column.refusal(kept.reshape(len(kept), -1).all(axis=1).argmin(), f"That is no finite {dtype}.")
    return result


def _fits(column: Column, mark: str) -> pa.Array:
    return pc.fill_null(pc.match_substring_regex(pc.utf8_trim_whitespace(column.cells), PATTERNS[mark]), False)

"""A table's columns, piece by piece, wherever it comes from. Rows count from 1, below the header."""

import json
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortclip.errors import Error, first_line, listing
from ortclip.files import Array

ROWS_IN_PIECE = 4096
MOST_ROW_BYTES = 2**21
# What pandas leaves of its index.
_INDEX_NAMES = ("__index_level_", "Unnamed: ")


def folded(text: str) -> str:
    """What is left when letter case, spacing, invisible characters and the way of writing accents do not count."""
    visible = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def is_text(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


@dataclass(frozen=True)
class Column:
    """Some rows of one column. An empty cell is null."""

    name: str
    cells: pa.Array
    rows: Array

    def refusal(self, index: int | np.integer[Any], problem: str) -> Error:
        cell = self.cells[int(index)].as_py()
        shown = "is empty" if cell is None else f"holds {_shortened(cell)}"
        return Error(f"row {self.rows[index]:,} of the column {self.name!r} {shown}. {problem}")

    def require(self, holds: Any, problem: str) -> None:
        """Refuses the first cell of which `holds` is false or null."""
        flags = np.asarray(pc.fill_null(pa.array(holds), False))
        if not flags.all():
            raise self.refusal(flags.argmin(), problem)

    def require_filled(self) -> None:
        if self.cells.null_count:
            self.require(self.cells.is_valid(), "Fill it in, or remove the row.")

    def texts(self) -> pa.Array:
        try:
            return self.cells.cast(pa.large_string())
        except pa.ArrowException as error:
            raise self.refusal(0, "That is no text.") from error

    def objects(self) -> list[Any]:
        """Lists and dicts, which a text file holds as JSON."""
        self.require_filled()
        cells: list[Any] = self.cells.to_pylist()
        for index, cell in enumerate(cells if is_text(self.cells) else ()):
            try:
                cells[index] = json.loads(cell)
            except (ValueError, RecursionError) as error:
                raise self.refusal(index, f"That is no list in JSON ({first_line(error)}).") from error
        return cells


class Table(ABC):
    # Whether 1.234 is sure to be less than 2.
    points_are_decimal = True

    def __init__(self, names: Sequence[str], files: Sequence[Path] = ()) -> None:
        self._names, self.files = [name.strip() for name in names], list(files)
        self.columns = [name for name in self._names if name and not name.startswith(_INDEX_NAMES)]
        self.notes: list[str] = []

    @abstractmethod
    def _pieces(self, places: Sequence[int]) -> Iterator[tuple[Array, Sequence[pa.Array]]]:
        """The numbers of some rows, and their cells in the columns at these places."""

    def find(self, name: str) -> str | None:
        """The column's own spelling."""
        found = [own for own in self.columns if own == name.strip()]
        found = found or [own for own in self.columns if folded(own) == folded(name)]
        if len(found) > 1:
            raise Error(f"has several columns that {name!r} could mean: {listing(found)}. Rename one.")
        return found[0] if found else None

    def named(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise Error(f"has no column {name!r}. It has {listing(self.columns, most=40)}.")
        return found

    def read(self, names: Sequence[str]) -> Iterator[list[Column]]:
        names, count = [self.named(name) for name in names], 0
        for rows, cells in self._pieces([self._names.index(name) for name in names]):
            if len(rows):
                count += len(rows)
                yield [_column(name, column, rows) for name, column in zip(names, cells, strict=True)]
        if not count:
            raise Error("has no rows.")

    def first(self, name: str) -> Column:
        """The first piece of a column."""
        return next(self.read([name]))[0]


class ArrowTable(Table):
    """A DataFrame of pandas or Polars, an Arrow table, a dict of columns, or a Hugging Face Dataset."""

    def __init__(self, data: Any) -> None:
        self._dataset = data.with_format("arrow") if hasattr(data, "with_format") else None
        if self._dataset is None:
            self._table = _converted(dict(data) if isinstance(data, Mapping) else data)
        super().__init__((self._table if self._dataset is None else data).column_names)

    def _pieces(self, places: Sequence[int]) -> Iterator[tuple[Array, Sequence[pa.Array]]]:
        source = self._table if self._dataset is None else self._dataset
        for start in range(0, len(source), ROWS_IN_PIECE):
            piece = source[start : start + ROWS_IN_PIECE]
            yield start + 1 + np.arange(len(piece)), [self._decoded(piece, place) for place in places]

    def _decoded(self, piece: pa.Table, place: int) -> pa.Array:
        """A ClassLabel is stored as its number."""
        cells = piece.column(place).combine_chunks()
        names = self._dataset is not None and getattr(self._dataset.features[piece.column_names[place]], "names", None)
        return pa.array(names).take(pc.if_else(pc.less(cells, 0), None, cells)) if names else cells


class Records(Table):
    """Dicts, from a list or a PyTorch Dataset."""

    def __init__(self, records: Any) -> None:
        if isinstance(records, Iterator):
            raise Error("is read several times, so it cannot be a generator. Pass a list or a data set.")
        self._records = records
        self._keys = list(next(self._each(), {}))
        super().__init__([str(key) for key in self._keys])

    def _each(self) -> Iterator[Mapping[Any, Any]]:
        records = self._records
        for row, record in enumerate(
            records if isinstance(records, Iterable) else map(records.__getitem__, range(len(records))), 1
        ):
            if not isinstance(record, Mapping):
                raise Error(f"row {row:,} is a {type(record).__name__}. To name columns, each row must be a dict.")
            yield record

    def _pieces(self, places: Sequence[int]) -> Iterator[tuple[Array, Sequence[pa.Array]]]:
        records, start = self._each(), 1
        while piece := list(islice(records, ROWS_IN_PIECE)):
            columns = {str(place): [_plain(record.get(self._keys[place])) for record in piece] for place in places}
            table = _converted(columns)
            yield start + np.arange(len(piece)), [table[str(place)].combine_chunks() for place in places]
            start += len(piece)


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _converted(data: Any) -> pa.Table:
    try:
        return pa.table(data)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise Error(f"is no table with one type in each column ({first_line(error)}).") from error


def _column(name: str, cells: pa.Array, rows: Array) -> Column:
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    cells = cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells
    column = Column(name, cells, rows)
    if is_text(cells):
        column.require(
            pc.fill_null(pc.less_equal(pc.binary_length(cells), MOST_ROW_BYTES), True),
            f"A row may have {MOST_ROW_BYTES >> 20} MiB at most.",
        )
        return Column(name, pc.if_else(pc.equal(pc.utf8_trim_whitespace(cells), ""), None, cells), rows)
    return column


def _shortened(cell: Any) -> str:
    text = repr(cell[:100] if isinstance(cell, str | list) else cell)
    return text if len(text) <= 60 else f"{text[:57]}..."

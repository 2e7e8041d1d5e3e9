"""A table's columns, piece by piece, wherever it comes from. Rows count from 1, below the header."""

import itertools
import json
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortclip.errors import Error, first_line, listing
from ortclip.files import Array

# The numbers of some rows, and their cells in each column that was asked for.
Pieces: TypeAlias = Iterator[tuple[Array, Sequence[pa.Array]]]

MOST_ROW_BYTES = 2**21
ROWS_IN_PIECE, _BYTES_IN_PIECE = 4096, 2**22
# A letter that no number has.
LETTER = re.compile(r"[^\W\d_eE]")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
# What pandas leaves of its index.
_INDEX_NAMES = ("__index_level_", "Unnamed: ")


def folded(text: str) -> str:
    """The text without letter case, spacing, invisible characters and the way of writing accents."""
    visible = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def is_text(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def rows_in_piece(size: int, rows: int) -> int:
    """Rows to read at once, if a sample of `rows` has `size` bytes."""
    return min(ROWS_IN_PIECE, 1 + _BYTES_IN_PIECE * rows // (size + 1))


@dataclass(frozen=True)
class Column:
    """Some rows of one column. An empty cell is null."""

    name: str
    cells: pa.Array
    rows: Array

    @property
    def is_nested(self) -> bool:
        return pa.types.is_nested(self.cells.type) or isinstance(self.cells.type, pa.JsonType)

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
        if self.is_nested:
            self.require([not isinstance(x, list | dict) for x in self.objects()], "That is a list or an object.")
        try:
            return self.cells.cast(pa.large_string())
        except pa.ArrowException as error:
            raise self.refusal(0, "That is no text.") from error

    def objects(self) -> list[Any]:
        """Lists and dicts, which a text file holds as JSON."""
        cells: list[Any] = self.cells.to_pylist()
        if pa.types.is_nested(self.cells.type):
            return list(map(_own_keys, cells))
        for index, cell in enumerate(cells):
            try:
                cells[index] = json.loads(cell) if isinstance(cell, str) else cell
            except (ValueError, RecursionError) as error:
                raise self.refusal(index, f"That is no list in JSON ({first_line(error)}).") from error
        return cells


class Table(ABC):
    # Whether 1.234 is sure to be less than 2.
    points_are_decimal = True
    # Said of a column that is missing.
    hint = ""
    # The options that have no bearing on this kind of table.
    idle_options: Sequence[str] = ("separator", "encoding")

    def __init__(self, names: Sequence[str], files: Sequence[Path] = ()) -> None:
        self._names, self.files = [name.strip() for name in names], list(files)
        self.columns = [name for name in self._names if name and not name.startswith(_INDEX_NAMES)]
        self.notes: list[str] = []
        # The names of the classes of each column whose schema has them.
        self.classes: dict[str, list[str]] = {}
        self.unread = dict.fromkeys(self._names)

    @abstractmethod
    def _pieces(self, places: Sequence[int]) -> Pieces: ...

    def find(self, name: str) -> str | None:
        """The column's own spelling."""
        found = [own for own in self.columns if own == name.strip()]
        found = found or [own for own in self.columns if folded(own) == folded(name)]
        if len(found) > 1:
            raise Error(f"has several columns that {name!r} could mean: {listing(found)}. Rename one.")
        return found[0] if found else None

    def named(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise self.lacking(f"has no column {name!r}")
        return found

    def lacking(self, what: str) -> Error:
        return Error(f"{what}. It has {listing(self.columns, most=40)}.{self.hint}" if self._names else "is empty.")

    def read(self, names: Sequence[str]) -> Iterator[list[Column]]:
        names, count = [self.named(name) for name in names], 0
        self.unread = {name: None for name in self.unread if name not in names}
        for rows, cells in self._pieces([self._names.index(name) for name in names]):
            if len(rows):
                count += len(rows)
                yield [self.checked(name, column, rows) for name, column in zip(names, cells, strict=True)]
        if not count:
            raise Error("has no rows.")

    def column(self, name: str) -> Iterator[Column]:
        return (piece for (piece,) in self.read([name]))

    def _find_classes(self, schema: pa.Schema) -> None:
        """Hugging Face's datasets stores a ClassLabel as its number, and the names in the schema."""
        stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        for name, feature in stored.get("info", {}).get("features", {}).items():
            names = isinstance(feature, dict) and feature.get("feature", feature).get("names")
            if isinstance(names, list) and self.classes.setdefault(name.strip(), names) != names:
                raise Error(f"has parts that number the classes of {name!r} differently. Save them as one data set.")

    def checked(self, name: str, cells: pa.Array, rows: Array) -> Column:
        """With the names of numbered classes, and null for blank texts."""
        cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
        cells = cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells
        column = Column(name, cells, rows)
        if (names := self.classes.get(name)) and pa.types.is_integer(cells.type):
            column.require(np.isin(cells, range(len(names))), f"That is none of its {len(names):,} classes.")
            return Column(name, pa.array(names).take(cells), rows)
        if is_text(cells):
            fits = pc.fill_null(pc.less_equal(pc.binary_length(cells), MOST_ROW_BYTES), True)
            column.require(fits, f"A row may have {MOST_ROW_BYTES >> 20} MiB at most.")
            return Column(name, pc.if_else(pc.equal(pc.utf8_trim_whitespace(cells), ""), None, cells), rows)
        return column


def table_in_memory(data: Any) -> Table:
    if isinstance(data, Mapping) and any(hasattr(part, "column_names") for part in data.values()):
        raise Error(f"has the splits {listing(data)}. Pass one of them.")
    if isinstance(data, Iterator):
        raise Error("is read several times, so it cannot be a generator. Pass a list or a data set.")
    is_mapped = hasattr(data, "column_names") and hasattr(data, "__len__")
    if is_mapped or hasattr(data, "columns") or isinstance(data, Mapping):
        return ArrowTable(data)
    return Records(lambda: data if isinstance(data, Iterable) else map(data.__getitem__, range(len(data))))


class ArrowTable(Table):
    """A DataFrame of pandas or Polars, an Arrow table, a dict of columns, or a Hugging Face Dataset."""

    def __init__(self, data: Any) -> None:
        is_dataset = hasattr(data, "with_format")
        self._source = data.with_format("arrow") if is_dataset else _converted(data)
        super().__init__(self._source.column_names)
        self._find_classes(data.features.arrow_schema if is_dataset else self._source.schema)

    def _pieces(self, places: Sequence[int]) -> Pieces:
        count = rows_in_piece((sample := self._source[:ROWS_IN_PIECE]).nbytes, len(sample))
        for start in range(0, len(self._source), count):
            piece = self._source[start : start + count]
            yield start + 1 + np.arange(len(piece)), [piece.column(place).combine_chunks() for place in places]


class Records(Table):
    """Dicts, from a list, a PyTorch Dataset or a file. A key that only some of them have is a column too."""

    def __init__(self, records: Callable[[], Iterable[Any]], files: Sequence[Path] = ()) -> None:
        self._records, self.idle_options = records, ["separator"] if files else Table.idle_options
        self._keys = list(dict.fromkeys(key for record in self._each() for key in record))
        super().__init__([str(key) for key in self._keys], files)

    def _each(self) -> Iterator[Mapping[Any, Any]]:
        for row, record in enumerate(self._records(), 1):
            if not isinstance(record, Mapping):
                raise Error(f"row {row:,} is a {type(record).__name__}. To name columns, each row must be a dict.")
            yield record

    def _pieces(self, places: Sequence[int]) -> Pieces:
        records, start, count = self._each(), 1, 64
        while piece := list(itertools.islice(records, count)):
            columns = [_cells(record.get(self._keys[place]) for record in piece) for place in places]
            yield start + np.arange(len(piece)), columns
            start, count = start + len(piece), rows_in_piece(len(str(piece[-1])), 1)


def _cells(given: Iterable[Any]) -> pa.Array:
    """Python's values as a column. Arrow alone would give all dicts the same keys, and their numbers one type."""
    values = [x.tolist() if hasattr(x, "tolist") else os.fspath(x) if isinstance(x, Path) else x for x in given]
    if any(isinstance(x, dict) and isinstance(x.get("bytes"), bytes) for x in values):  # JSON has no bytes
        return pa.array(values, pa.struct({"bytes": pa.large_binary(), "path": pa.large_string()}), from_pandas=True)
    kind = None
    if any(isinstance(x, list | tuple | dict) for x in values):
        texts = [None if x is None or x != x else json.dumps(x, ensure_ascii=False, default=_for_json) for x in values]
        values, kind = texts, pa.json_(pa.large_string())
    try:
        return pa.array(values, kind, from_pandas=True)
    except UnicodeError as error:
        raise Error(f"has half of a surrogate pair, as in a text that was cut inside an emoji ({error}).") from error
    except (pa.ArrowException, OverflowError):  # several types
        has_words = any(isinstance(x, str) and LETTER.search(x) for x in values)
        # Among numbers, the float 1.234 gets another digit, or it could be read as grouped ones.
        values = [
            f"{x}0" if isinstance(x, float) and _GROUPED.fullmatch(str(x)) and not has_words else x for x in values
        ]
        return pa.array([None if x is None or x != x else str(x) for x in values])


def _for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _converted(data: Any) -> pa.Table:
    try:
        if not hasattr(data, "items"):
            return pa.table(data)
        if not isinstance(data, Mapping) and any(data.index.names):
            data = data.reset_index()
        is_typed = [hasattr(x, "astype") and x.dtype != "O" and x.ndim == 1 for _, x in data.items()]
        columns = [pa.array(x) if typed else _cells(x) for (_, x), typed in zip(data.items(), is_typed, strict=True)]
        return pa.table(columns, [str(name) for name in data])
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise Error(f"is no table with one type in each column ({first_line(error)}).") from error


def _own_keys(value: Any) -> Any:
    """A value of Arrow's without the keys that it has only because other rows do."""
    if isinstance(value, dict):
        return {key: _own_keys(x) for key, x in value.items() if x is not None}
    return [_own_keys(x) for x in value] if isinstance(value, list) else value


def _shortened(cell: Any) -> str:
    text = repr(cell[:100] if isinstance(cell, str | list) else cell)
    return text if len(text) <= 60 else f"{text[:57]}..."

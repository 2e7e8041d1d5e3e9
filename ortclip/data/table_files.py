"""CSV, TSV, JSON Lines and Parquet, all through DuckDB. The cells of a text file stay text until their use is known."""

import bz2
import functools
import glob
import gzip
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortclip.data.options import DataOptions
from ortclip.data.tables import MOST_ROW_BYTES, ROWS_IN_PIECE, Table, folded
from ortclip.errors import Error, first_line
from ortclip.files import Array, existing_file

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_SETTINGS: dict[str, Any] = {
    "threads": 1,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,
}
# The sniffer's ways with uneven rows: to skip those at the top, to pad short ones, and to pass over all.
_SNIFFING = ("", ", null_padding=true, skip=0, parallel=false", ", ignore_errors=true")
# Room for the cells of a row that is too long, so that it can be named.
_SPARE_COLUMNS = 8
_ROWS_TO_HEADER = 50


def open_table(path: Path, reading: DataOptions) -> Table:
    if path.is_dir():
        return ParquetFiles(sorted(path.glob("[!.]*.parquet")))
    existing_file(path)
    suffix = (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise Error("is a spreadsheet. Save it as CSV.")
    if suffix in (".parquet", ".pq"):
        return ParquetFiles([path])
    return (JsonFile if suffix in (".jsonl", ".ndjson", ".json") else SeparatedFile)(path, reading)


class ParquetFiles(Table):
    def __init__(self, files: Sequence[Path]) -> None:
        self._source = "read_parquet($files, hive_partitioning=false)"
        self._arguments = {"files": [glob.escape(str(file.absolute())) for file in files]}
        super().__init__(_names(self._source, self._arguments), files)

    def _pieces(self, places: Sequence[int]) -> Iterator[tuple[Array, Sequence[pa.Array]]]:
        chosen = ", ".join(f"#{place + 1}" for place in places)
        return _numbered(_query(f"select {chosen} from {self._source}", self._arguments))


class JsonFile(Table):
    def __init__(self, path: Path, reading: DataOptions) -> None:
        self._path = _as_utf8(self, path, reading.encoding)
        self._source = f"read_json($path, records=true, maximum_object_size={MOST_ROW_BYTES}, {{}})"
        keys = "maximum_depth=1, sample_size=-1, map_inference_threshold=-1, field_appearance_threshold=0"
        self._keys = _names(self._source.format(keys), {"path": self._path})
        super().__init__(self._keys, [path])

    def _pieces(self, places: Sequence[int]) -> Iterator[tuple[Array, Sequence[pa.Array]]]:
        chosen = ", ".join(f"#{place + 1}" for place in places)
        arguments = {"path": self._path, "columns": dict.fromkeys(self._keys, "VARCHAR")}
        return _numbered(_query(f"select {chosen} from {self._source.format('columns=$columns')}", arguments))


class SeparatedFile(Table):
    """DuckDB's sniffer is asked for the separator alone. Left to itself, it would drop rows that do not fit."""

    def __init__(self, path: Path, reading: DataOptions) -> None:
        self._path = _as_utf8(self, path, reading.encoding)
        wanted, self._failure = {folded(name) for name in reading.columns}, Error("is empty.")
        readings = [(dialect, *_header(self._top(dialect), wanted)) for dialect in self._dialects(reading.separator)]
        self._dialect, self._above, self._header = max(
            readings, key=lambda found: (len(wanted & set(map(folded, found[2]))), sum(map(bool, found[2])) > 1)
        )
        if not any(self._header):
            raise self._failure
        super().__init__(self._header, [path])
        self.points_are_decimal = self._dialect["delim"] == ","
        if self._above:
            self.notes.append(f"The header of {path} is its row {self._above + 1}. What is above it is left out.")

    def _dialects(self, separator: str | None) -> list[dict[str, Any]]:
        given = {} if separator is None else {"delim": "\t" if separator in ("tab", r"\t") else separator}
        found: list[dict[str, Any]] = []
        for way in _SNIFFING:
            options = f"header=false, all_varchar=true, comment='', max_line_size={MOST_ROW_BYTES}{way}"
            options += ", delim=$delim" if given else ""
            sql = f"select Delimiter, Quote, Escape, len(Columns) from sniff_csv($path, {options})"
            try:
                (piece,) = _query(sql, {"path": self._path, **given})
            except Error as error:
                self._failure = error
                continue
            delimiter, quote, escape, width = (cells[0].as_py() for cells in piece)
            quote = "" if delimiter == "\t" and quote != '"' and self._has_bare_quotes() else '"'
            escape = escape if quote and escape == "\\" else quote
            found.append({"delim": delimiter, "quote": quote, "escape": escape, "width": width + _SPARE_COLUMNS})
        if not found:
            raise self._failure
        return found

    def _has_bare_quotes(self) -> bool:
        """In much TSV a quotation mark is a character like any other. The sniffer has seen these lines."""
        with open(self._path, encoding="utf-8") as lines:
            return any('"' in line for line in islice(lines, ROWS_IN_PIECE))

    def _rows(self, dialect: dict[str, Any], limit: str = "") -> Iterator[Sequence[pa.Array]]:
        arguments: dict[str, Any] = dict(dialect, path=self._path)
        arguments["columns"] = {f"c{place}": "VARCHAR" for place in range(arguments.pop("width"))}
        return _query(
            "from read_csv($path, auto_detect=false, header=false, columns=$columns, delim=$delim, quote=$quote, "
            f"escape=$escape, null_padding=true, parallel=false, max_line_size={MOST_ROW_BYTES}) {limit}",
            arguments,
        )

    def _top(self, dialect: dict[str, Any]) -> list[list[str]]:
        """As many of the first rows as can be read in this dialect."""
        rows: list[list[str]] = []
        try:
            for piece in self._rows(dialect, f"limit {_ROWS_TO_HEADER}"):
                rows += [[(cell or "").strip() for cell in row] for row in zip(*(c.to_pylist() for c in piece))]  # noqa: B905
        except Error as error:
            self._failure = error
        return rows

    def _pieces(self, places: Sequence[int]) -> Iterator[tuple[Array, Sequence[pa.Array]]]:
        width = max(place for place, name in enumerate(self._header) if name) + 1
        for numbers, piece in _numbered(self._rows(self._dialect), first=-self._above):
            cells = [pc.utf8_trim_whitespace(pc.fill_null(column, "")) for column in piece]
            filled = np.stack([np.asarray(pc.not_equal(column, "")) for column in cells])
            # Files that were joined repeat their header.
            header = functools.reduce(pc.and_, map(pc.equal, cells, self._header[:width]))
            kept = (numbers > 0) & filled.any(axis=0) & ~np.asarray(header)
            if (excess := kept & filled[width:].any(axis=0)).any():
                raise Error(
                    f"row {numbers[excess.argmax()]:,} has more cells than the header's {width}. "
                    f"Put a cell that holds {self._dialect['delim']!r} in double quotes, or give --separator."
                )
            for column in piece[:width] if self._dialect["delim"] == "\t" and width > 1 else ():
                _refuse_swallowed_rows(column, numbers, width)
            yield numbers[kept], [piece[place].filter(kept) for place in places]


def _refuse_swallowed_rows(cells: pa.Array, numbers: Array, width: int) -> None:
    """Two stray quotes in TSV make one cell of all that lies between them."""
    lines, tabs = (np.asarray(pc.count_substring(pc.fill_null(cells, ""), mark)) for mark in "\n\t")
    if (swallows := (lines > 0) & (tabs == lines * (width - 1))).any():
        raise Error(
            f"row {numbers[swallows.argmax()]:,} has a quote that is closed only in a later row. "
            "Remove it, or save the table as CSV."
        )


def _header(rows: Sequence[Sequence[str]], wanted: set[str]) -> tuple[int, Sequence[str]]:
    """The first row with the most `wanted` names, or else the first that is about as full as any: no title is."""
    counts = [sum(map(bool, row)) for row in rows]
    enough = max(max(counts, default=0) - 1, min(max(counts, default=0), 2))
    ranks = [(len(wanted & set(map(folded, row))), count >= enough) for row, count in zip(rows, counts, strict=True)]
    return (place := ranks.index(max(ranks)), rows[place]) if rows else (0, [])


def _as_utf8(owner: object, path: Path, encoding: str | None) -> str:
    """A copy in UTF-8 with plain line ends, which lasts as long as its owner."""
    folder = tempfile.mkdtemp(prefix="ortclip-")
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    opener, copy = _OPENERS.get(path.suffix.lower(), open), Path(folder, "table")
    try:
        with opener(path, "rt", encoding=encoding or "utf-8-sig") as text, copy.open("w", encoding="utf-8") as out:
            shutil.copyfileobj(text, out)
    except UnicodeError as error:
        raise Error(
            f"is not {encoding or 'UTF-8'} ({first_line(error)}). "
            "Name its encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from error
    except (OSError, EOFError, LookupError) as error:
        raise Error(f"cannot be read ({first_line(error)}).") from error
    if not copy.stat().st_size:
        raise Error("is empty.")
    return str(copy)


def _names(source: str, arguments: dict[str, Any]) -> list[str]:
    pieces = _query(f"select column_name from (describe from {source})", arguments)
    return [name for (names,) in pieces for name in names.to_pylist()]


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config=_SETTINGS)


def _query(sql: str, arguments: dict[str, Any]) -> Iterator[Sequence[pa.Array]]:
    with _explained(), _database().cursor() as connection:
        connection.execute("set enable_progress_bar=false")
        for piece in connection.sql(sql, params=arguments).to_arrow_reader(ROWS_IN_PIECE):
            yield piece.columns


def _numbered(pieces: Iterator[Sequence[pa.Array]], first: int = 1) -> Iterator[tuple[Array, Sequence[pa.Array]]]:
    for piece in pieces:
        yield first + np.arange(len(piece[0])), piece
        first += len(piece[0])


@contextmanager
def _explained() -> Iterator[None]:
    """DuckDB's message, without its advice on options that the user cannot set, and without our copy's name."""
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if re.search("Maximum line size|maximum_object_size", str(error)):
            raise Error(f"has a row of more than {MOST_ROW_BYTES >> 20} MiB, or a quote that is not closed.") from error
        if quoted := re.search(r"Error on Line: (\d+).*unterminated quote", str(error), re.DOTALL):
            raise Error(
                f"line {quoted[1]} has a cell that begins with a quote and does not end with it. "
                'Put the whole cell in quotes, and write "" for each one inside.'
            ) from error
        lines = re.split(r"\n\s*(?:Possible|Try |LINE )", str(error))[0].splitlines()
        gist = " ".join(line[:200] for line in lines[:3] if line)
        raise Error(f"cannot be read: {re.sub(r' in file .[^ ]*ortclip-[^ ]*', '', gist)}") from error

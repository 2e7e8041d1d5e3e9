"""CSV, TSV, text, CoNLL, JSON and Parquet files. The cells of a separated file stay text until their use is known."""

import bz2
import functools
import gzip
import itertools
import json
import re
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ortclip.data import conll
from ortclip.data.kinds import split_of
from ortclip.data.options import USUAL_COLUMNS, DataOptions
from ortclip.data.spool import writing
from ortclip.data.tables import MOST_ROW_BYTES, Pieces, Records, Table, folded, rows_in_piece
from ortclip.errors import Error, first_line, listing
from ortclip.files import Array, existing_file

_Lines = Callable[[], Iterator[str]]

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_SETTINGS: dict[str, Any] = {
    "threads": 1,
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,
}
# Room for the cells of a row that is too long, so that it can be named.
_SPARE_COLUMNS = 8
_LINES_TO_HEADER, _TITLE_LINES = 50, 5


def open_table(path: Path, reading: DataOptions) -> Table:
    suffix = (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()
    if path.is_dir() or (existing_file(path) and suffix in (".parquet", ".pq")):
        return ParquetFiles(path)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise Error("is a spreadsheet. Save it as CSV.")
    text = functools.partial(_lines, path, reading.encoding)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return Records(_json_objects(text()), [path])
    # The header is the first line that has the columns which the user named, or else one of a usual name.
    top, named = list(itertools.islice(text(), _LINES_TO_HEADER)), set(map(folded, reading.columns))
    if conll.is_conll(suffix, top):
        return Records(lambda: conll.sentences(text(), suffix), [path])
    cells = [{folded(x).strip('"') for x in re.split(f"[,;|\t{re.escape(reading.separator or '')}]", x)} for x in top]
    headers = [
        n for n, own in enumerate(cells) if (named <= own if named else own & USUAL_COLUMNS and n < _TITLE_LINES)
    ]
    if suffix == ".txt" and not reading.separator and named <= {"text"} and 0 not in headers:
        return Records(lambda: ({"text": line.removesuffix("\n")} for line in text() if line.strip()), [path])
    above = next(iter(headers or [n for n, own in enumerate(cells) if any(own)]), 0)
    return SeparatedFile(path, text, top, above, reading.separator or ("tab" if suffix == ".tsv" else None))


class ParquetFiles(Table):
    """Each part keeps its own types."""

    def __init__(self, path: Path) -> None:
        files = sorted(path.glob("[!.]*.parquet")) if path.is_dir() else [path]
        if len(splits := {split_of(file.stem) for file in files}) > 1 and splits - {"train", None}:
            names = listing(file.name for file in files)
            raise Error(f"holds several splits: {names}. Give the file of one, or a folder with only its parts.")
        with _explained():
            schemas = [pq.read_schema(file) for file in files]
        self._keys = list(dict.fromkeys(name for schema in schemas for name in schema.names))
        super().__init__(self._keys, files)
        for schema in schemas:
            self._find_classes(schema)
        if others := sorted(x.name for x in path.glob("[!._]*") if x not in files):
            self.notes.append(f"Passed over, as no Parquet files: {listing(others, most=4)}.")

    def _pieces(self, places: Sequence[int]) -> Pieces:
        return _numbered(piece for file in self.files for piece in self._part(file, [self._keys[i] for i in places]))

    def _part(self, file: Path, names: list[str]) -> Iterator[Sequence[pa.Array]]:
        with _explained(), pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False) as part:
            if missing := [name for name in names if part.schema_arrow.names.count(name) != 1]:
                raise Error(f"its part {file.name!r} does not have one column {listing(missing)}.")
            for sample in itertools.islice(part.iter_batches(64, columns=names), 1):
                for piece in part.iter_batches(rows_in_piece(sample.nbytes, len(sample)), columns=names):
                    yield [piece[name] for name in names]


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Decoded, and with plain ends."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding=encoding or "utf-8") as text:
            yield text.readline(MOST_ROW_BYTES + 1).removeprefix("\ufeff")
            yield from iter(lambda: text.readline(MOST_ROW_BYTES + 1), "")
    except UnicodeError as error:
        raise Error(
            f"is not {encoding or 'UTF-8'} ({first_line(error)}). "
            "Name its encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from error
    except (OSError, EOFError, LookupError, zlib.error) as error:
        raise Error(f"cannot be read ({first_line(error)}).") from error


def _json_objects(lines: Iterable[str]) -> Callable[[], Iterator[Any]]:
    """DuckDB only tells where each object ends. Left to itself, it would choose types and rename keys."""

    def objects() -> Iterator[Any]:
        sql = f"from read_json_objects($path, format='auto', maximum_object_size={MOST_ROW_BYTES})"
        pieces = _query(sql, {"path": copy}, 64)
        for row, text in enumerate((text for (texts,) in pieces for text in texts.to_pylist()), 1):
            try:
                yield json.loads(text)
            except (ValueError, RecursionError) as error:
                raise Error(f"row {row:,} is no JSON ({first_line(error)}).") from error

    copy = _unnamed_copy(objects, lines)
    return objects


class SeparatedFile(Table):
    """DuckDB's sniffer is asked for the dialect alone. Left to itself, it would drop rows that do not fit."""

    idle_options = ()

    def __init__(self, file: Path, text: _Lines, top: Sequence[str], above: int, separator: str | None) -> None:
        path = _unnamed_copy(self, itertools.chain("\n" * above, itertools.islice(text(), above, None)))
        given = {} if separator is None else {"delim": "\t" if separator in ("tab", r"\t") else separator}
        options = f"$path, header=false, skip={above}, comment='', max_line_size={MOST_ROW_BYTES}"
        sniffing = f"{options}, all_varchar=true, ignore_errors=true{', delim=$delim' if given else ''}"
        sql = f"select Delimiter, Quote, Escape, len(Columns) from sniff_csv({sniffing})"
        [found] = _query(sql, {"path": path, **given}, 1)
        self._separator, quote, escape, width = (cells[0].as_py() for cells in found)
        # In much TSV a quotation mark is a character like any other.
        is_bare = self._separator == "\t" and quote != '"' and any('"' in x for x in itertools.islice(text(), 4096))
        quote = "" if is_bare else '"'
        self._rows = functools.partial(
            _query,
            f"from read_csv({options}, auto_detect=false, columns=$columns, delim=$delim, quote=$quote, "
            "escape=$escape, null_padding=true, parallel=false)",
            {"path": path, "delim": self._separator, "quote": quote, "escape": escape if escape == "\\" else quote}
            | {"columns": {f"c{place}": "VARCHAR" for place in range(width + _SPARE_COLUMNS)}},
            rows_in_piece(sum(map(len, top)), len(top)),
        )
        header = [(cells[0].as_py() or "").strip() for cells in next(self._rows(), ())]
        self._header = header[: max((place + 1 for place, name in enumerate(header) if name), default=0)]
        super().__init__(self._header, [file])
        self.points_are_decimal = self._separator == ","
        self.hint = f" If {self._separator!r} is not what separates its cells, give --separator."
        if any(line.strip() for line in top[:above]):
            self.notes.append(f"The header of {file} is its line {above + 1}. What is above it is left out.")

    def _pieces(self, places: Sequence[int]) -> Pieces:
        width = len(self._header)
        for numbers, piece in _numbered(self._rows(), first=0):
            cells = [pc.utf8_trim_whitespace(pc.fill_null(column, "")) for column in piece]
            filled = np.stack([np.asarray(pc.not_equal(column, "")) for column in cells])
            # Files that were joined repeat their header.
            header = functools.reduce(pc.and_, map(pc.equal, cells, self._header))
            kept = (numbers > 0) & filled.any(axis=0) & ~np.asarray(header)
            if (excess := kept & filled[width:].any(axis=0)).any():
                raise Error(
                    f"row {numbers[excess.argmax()]:,} has more cells than the header's {width}. "
                    f"Put a cell that holds {self._separator!r} in double quotes, or give --separator."
                )
            for column in piece[:width] if self._separator == "\t" and width > 1 else ():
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


def _unnamed_copy(owner: object, lines: Iterable[str]) -> str:
    """A path to the lines in UTF-8. The system deletes the file with its owner, however the process ends."""
    with writing():
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(owner, file.close)
        with open(file.fileno(), "w", encoding="utf-8", newline="", closefd=False) as text:
            text.writelines(lines)
    if not file.tell():
        raise Error("is empty.")
    return file.name if isinstance(file.name, str) else f"/dev/fd/{file.name}"


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config=_SETTINGS)


def _query(sql: str, arguments: dict[str, Any], rows: int) -> Iterator[Sequence[pa.Array]]:
    with _explained(), _database().cursor() as connection:
        connection.execute("set enable_progress_bar=false")
        for piece in connection.sql(sql, params=arguments).to_arrow_reader(rows):
            yield piece.columns


def _numbered(pieces: Iterator[Sequence[pa.Array]], first: int = 1) -> Pieces:
    for piece in pieces:
        yield first + np.arange(len(piece[0])), piece
        first += len(piece[0])


@contextmanager
def _explained() -> Iterator[None]:
    """A library's message, without its advice on options that the user cannot set, and without our copy's name."""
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
        if "Error when sniffing" in str(error):
            raise Error("does not show what separates its cells. Check its quotes, or give --separator.") from error
        lines = re.split(r"\n\s*(?:Possible|Try |LINE )", str(error))[0].splitlines()
        gist = " ".join(line[:200] for line in lines[:3] if line)
        raise Error(f"cannot be read: {re.sub(r' in file ./dev/fd/[^ ]*', '', gist)}") from error

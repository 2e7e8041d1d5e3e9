"""Images and clips: the files of a folder, or a column of their paths or bytes."""

import io
import os
import re
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from ortclip.data.examples import Examples
from ortclip.data.kinds import CLIPS, IMAGES, split_of
from ortclip.data.options import DataOptions
from ortclip.data.spool import RaggedRows
from ortclip.data.tables import Column, Pieces, Table, folded
from ortclip.errors import Error, listing
from ortclip.files import existing_file, fingerprint

Source: TypeAlias = Path | io.BytesIO
_Decoded = TypeVar("_Decoded")

_FEW = 8
_SYSTEM_FOLDERS = (".", "__MACOSX", "@eaDir")
_MASKS = re.compile(r"(.*[_ -])?(masks|labels|annotations|segmentation\w*|trimaps|gt|ground.?truths?)")
_MASK_AND_IMAGE = re.compile(r"(.*[_ -])?(mask|label)"), re.compile(r"(.*[_ -])?(image|img|input)s?")


class Folder(Table):
    """A table with a row for each file, whose label is the folder that it lies in. It may be of a single file."""

    idle_options = ("separator", "encoding", "decimal")

    def __init__(self, path: Path, reading: DataOptions, *, of_sound: bool, has_classes: bool) -> None:
        super().__init__(["label"] if has_classes else [])
        what, suffixes = ("clips", CLIPS) if of_sound else ("images", IMAGES)
        path, files = (path, _visible_files(path)) if path.is_dir() else (path.parent, [existing_file(path)])
        found = [file.relative_to(path) for file in files]
        self.path = path
        self.members = [x for x in found if len(x.parts) > has_classes and x.suffix.lower() in suffixes]
        where = f" in a folder for each class, as in cat/1{suffixes[0]}" * has_classes
        if not self.members:
            raise Error(f"has no Parquet files, nor {what}{where}.")
        if reading.columns:
            raise Error(f"is a folder of {what}, so it has no columns {listing(reading.columns)}.")
        if has_classes and not reading.classes:
            _refuse_other_layouts({file.parent.parts for file in self.members})
        if strays := sorted(set(found) - set(self.members)):
            what += " of a class" * has_classes
            self.notes.append(f"Passed over, as no {what}: {listing(map(str, strays), most=4)}.")

    def _pieces(self, places: Sequence[int]) -> Pieces:
        names = [os.fsencode(file.parts[0]).decode(errors="replace") for file in self.members]
        yield 1 + np.arange(len(names)), [pa.array(names)]


class Media(Examples):
    """Each is decoded once beforehand, so that a damaged one stops the run before it starts."""

    workers = min(4, os.cpu_count() or 1)

    def __init__(self, table: Table, name: str) -> None:
        super().__init__()
        # As the user gave them.
        self.names: list[str] = []
        # A file, or a place in `_stored`.
        self._sources: list[Path | int] = []
        self._stored, self._column = RaggedRows(np.uint8), None
        if isinstance(table, Folder):
            self.names, self._sources = list(map(str, table.members)), [table.path / x for x in table.members]
        else:
            rows = [
                self._add(column, table.files[0].parent if table.files else Path()) for column in table.column(name)
            ]
            self._column = Column(table.named(name), pa.array(self.names), np.concatenate(rows))
        self.files = [source for source in self._sources if isinstance(source, Path)]
        with ThreadPoolExecutor(self.workers) as pool:
            self.marks = list(pool.map(self._mark, self._sources))

    def __len__(self) -> int:
        return len(self.names)

    def _add(self, column: Column, beside: Path) -> Any:
        """Hugging Face's datasets stores an object with the bytes, a path, or both. Returns the rows' numbers."""
        column.require_filled()
        for index, cell in enumerate(column.objects() if column.is_nested else column.cells.to_pylist()):
            parts = cell if isinstance(cell, dict) else {"bytes" if isinstance(cell, bytes) else "path": cell}
            if isinstance(content := parts.get("bytes"), bytes):
                self._sources.append(len(self._stored))
                self._stored.extend([np.frombuffer(content, np.uint8)])
                self.names.append(str(parts.get("path") or f"{len(content):,} bytes"))
                continue
            if not isinstance(name := parts.get("path"), str):
                raise column.refusal(index, "That is neither the path of a file nor its bytes.")
            given = os.path.expanduser(name.strip())
            places = [Path(base, spelt) for base in (beside, ".") for spelt in (given, given.replace("\\", "/"))]
            if (file := next(filter(os.path.isfile, places), None)) is None:
                raise column.refusal(index, "There is no such file, beside the table or in the working folder.")
            self._sources.append(file)
            self.names.append(name)
        return column.rows

    def _mark(self, source: Path | int) -> str:
        return fingerprint(source) if isinstance(source, Path) else ""

    def checked(self, decode: Callable[[Source], _Decoded], settings: str) -> list[_Decoded]:
        """Decodes every row. `settings` tell how they are prepared, for the checksum."""
        self.checksum = zlib.crc32(repr((self.names, self.marks, settings)).encode(), self._stored.checksum)
        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(lambda row: self._decoded(row, decode), range(len(self))))

    def again(self, row: int, decode: Callable[[Source], _Decoded]) -> _Decoded:
        result = self._decoded(row, decode)
        if self._mark(self._sources[row]) != self.marks[row]:
            raise Error(f"{self._sources[row]}: has changed during the run. Put it back, and resume.")
        return result

    def _decoded(self, row: int, decode: Callable[[Source], _Decoded]) -> _Decoded:
        source = self._sources[row]
        try:
            return decode(source if isinstance(source, Path) else io.BytesIO(self._stored.row(source).tobytes()))
        except Error as error:
            raise (self._column.refusal(row, f"It {error}") if self._column else Error(f"{source}: {error}")) from error


def _refuse_other_layouts(folders: set[tuple[str, ...]]) -> None:
    """A class may be called train, as may a vehicle, but not beside test, and not with classes inside."""
    for depth in range(max(map(len, folders))):
        names = sorted({parts[depth] for parts in folders if parts[depth:]})
        # Among many classes, a test tube and a bullet train are no splits, and face masks no annotations.
        splits = {name for name in names if split_of(name) and (len(names) < _FEW or name.isalnum())}
        has_classes = any(parts[0] in splits for parts in folders if parts[1:])
        has_held_out = any(split_of(name) != "train" and name.isalnum() for name in splits)
        if has_classes or len(set(map(split_of, splits))) > 1 or (has_held_out and "invalid" not in map(folded, names)):
            raise Error(
                f"holds {listing(sorted(splits))}, not classes. Give one as --data, another as --validation. "
                "If those are classes, name each with --class."
            )
        has_pairs = all(any(pattern.fullmatch(folded(name)) for name in names) for pattern in _MASK_AND_IMAGE)
        if len(names) < _FEW and (has_pairs or any(_MASKS.fullmatch(folded(name)) for name in names)):
            raise Error(
                f"holds {listing(names)}, like images and their masks. Pass those as arrays or a PyTorch Dataset. "
                "If they are classes, name each with --class."
            )


def _visible_files(folder: Path) -> list[Path]:
    """Links are followed, unless they lead in a circle."""
    files = []
    for place, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        above = {path.resolve() for path in (Path(place), *Path(place).parents)}
        folders[:] = [n for n in folders if not n.startswith(_SYSTEM_FOLDERS) and Path(place, n).resolve() not in above]
        files += [Path(place, name) for name in names if not name.startswith(".") and not Path(place, name).is_fifo()]
    return sorted(files)


def _refuse(error: OSError) -> None:
    raise Error(f"{error.filename}: cannot be read: {error.strerror}.")

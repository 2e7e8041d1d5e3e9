"""Tells the kinds of data apart, without the libraries that read them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ortclip.data.array_files import holds_arrays, npy_files
from ortclip.data.options import DataOptions
from ortclip.errors import Error

IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
# The last are there to be refused, rather than passed over.
CLIPS = (".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".m4a", ".aac", ".wma")
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|tab|txt|jsonl?|ndjson|parquet|pq|xlsx?|ods|conll\w*|iob2?|bio)", re.IGNORECASE)
_SPLITS = {"train": "train(ing)?", "validation": "val(id(ation)?)?|dev|eval(uation)?", "test": "test(ing)?|holdout"}


def needs_reading(data: Any, reading: DataOptions) -> bool:
    """Whether it is a table or a folder of images or clips, rather than arrays or batches."""
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if os.path.isdir(path):
            inside = (entry for entry in path.glob("[!.]*") if entry.is_dir() or entry.suffix != ".npz")
            return not npy_files(path) and any(inside)
        is_table = bool(reading.columns) or any(map(_TABLE_SUFFIX.fullmatch, path.suffixes[-2:]))
        return is_media(path) or (is_table and not holds_arrays(path))
    if hasattr(data, "columns") or hasattr(data, "column_names"):
        return True
    if isinstance(data, list) and data and isinstance(data[0], Mapping) and "messages" in data[0]:
        return True
    return bool(reading.columns)


def is_media(path: Path) -> bool:
    return not any(path.glob("[!.]*.parquet")) if path.is_dir() else path.suffix.lower() in (*IMAGES, *CLIPS)


def split_of(name: str) -> str | None:
    """The split that the name of a file or a folder shows, as `test-00001` and `TrainingSet` do."""
    words = re.findall("[a-z]+", name.lower())
    found = (x for x, pattern in _SPLITS.items() for word in words if re.fullmatch(f"({pattern})(set|data)?", word))
    return next(found, None)


def is_dataset(data: Any) -> bool:
    """PyTorch's Dataset gives rows by their number. Its IterableDataset and DataLoader give batches."""
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, Iterable)


@contextmanager
def naming(data: Any) -> Iterator[None]:
    """Puts the data's name before a refusal that does not begin with it."""
    try:
        yield
    except Error as error:
        name = str(Path(data)) if isinstance(data, str | os.PathLike) else "The data"
        raise Error(str(error) if str(error).startswith((f"{name}:", name + os.sep)) else f"{name}: {error}") from error

"""Tells the kinds of data apart, without the libraries that read them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ortclip.data.array_files import holds_arrays, npy_files
from ortclip.data.options import DataOptions

_TABLE_SUFFIXES = {
    ".csv",
    ".tsv",
    ".tab",
    ".txt",
    ".jsonl",
    ".ndjson",
    ".json",
    ".parquet",
    ".pq",
    ".xlsx",
    ".xls",
    ".ods",
}


def needs_reading(data: Any, reading: DataOptions) -> bool:
    """Whether it is a table or a folder of images, rather than arrays or batches."""
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if os.path.isdir(path):
            inside = (entry for entry in path.glob("[!.]*") if entry.is_dir() or entry.suffix != ".npz")
            return not npy_files(path) and any(inside)
        is_table = bool(reading.columns) or not _TABLE_SUFFIXES.isdisjoint(map(str.lower, path.suffixes[-2:]))
        return is_table and not holds_arrays(path)
    if hasattr(data, "columns") or hasattr(data, "column_names"):
        return True
    if isinstance(data, list) and data and isinstance(data[0], Mapping) and "messages" in data[0]:
        return True
    return bool(reading.columns)


def is_dataset(data: Any) -> bool:
    """PyTorch's Dataset gives rows by their number. Its IterableDataset and DataLoader give batches."""
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, Iterable)

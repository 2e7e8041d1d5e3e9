"""A folder of images, with a folder for each class."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

from ortclip.data.examples import Batch, Examples
from ortclip.data.image_processing import Pixels, opened
from ortclip.data.tables import Column, folded
from ortclip.errors import Error, listing
from ortclip.files import Array

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SYSTEM_FOLDERS = (".", "__MACOSX", "@eaDir")


class Images(Examples):
    """Each is decoded once beforehand, so that a damaged one stops the run before it starts."""

    workers = min(4, os.cpu_count() or 1)

    def __init__(self, folder: Path, pixels: Pixels) -> None:
        super().__init__()
        self._pixels = pixels
        found = [path.relative_to(folder) for path in _visible_files(folder)]
        images = [path for path in found if len(path.parts) > 1 and path.suffix.lower() in _SUFFIXES]
        if not images:
            raise Error("has no images in folders. Put those of each class in a folder of its name, as in cat/1.jpg.")
        names = [path.parts[0] for path in images]
        if set(map(folded, names)) <= _SPLITS and any(len(path.parts) > 2 for path in images):
            raise Error(
                f"holds {listing(sorted(set(names)))}, not classes. Give one as --data, another as --validation."
            )
        self.files = [folder / path for path in images]
        self.classes = Column(
            "folder", pa.array([os.fsencode(n).decode(errors="replace") for n in names]), 1 + np.arange(len(names))
        )
        with ThreadPoolExecutor(self.workers) as pool:
            sizes = list(pool.map(lambda path: opened(path, roughly=True) and path.stat().st_size, self.files))
        self.checksum = zlib.crc32(repr((list(map(str, images)), sizes, str(pixels))).encode())
        self.notes.append(f"{len(images):,} images. {pixels}")
        if strays := sorted(set(found) - set(images)):
            self.notes.append(f"Passed over, as no images of a class: {listing(map(str, strays), most=4)}.")

    def __len__(self) -> int:
        return len(self.files)

    def batch(self, rows: Array) -> Batch:
        return {self._pixels.wanted.name: np.stack([self._pixels.of(self.files[row]) for row in rows])}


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

"""A folder of images, with a folder for each class."""

import os
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from ortclip.data.examples import Batch, Examples, ModelSpec
from ortclip.data.image_processing import Pixels
from ortclip.data.kinds import split_of
from ortclip.data.options import DataOptions
from ortclip.data.tables import Column, folded
from ortclip.errors import Error, first_line, listing
from ortclip.files import Array, fingerprint
from ortclip.format.migrations import earlier_image_checksum

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
# Pillow knows others, some of which start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_MOST_PIXELS, _MOST_ASPECT_RATIO = 2**26, 1000
_FEW = 8
_SYSTEM_FOLDERS = (".", "__MACOSX", "@eaDir")
_MASKS = re.compile(r"(.*[_ -])?(masks|labels|annotations|segmentation\w*|trimaps|gt|ground.?truths?)")
_MASK_AND_IMAGE = re.compile(r"(.*[_ -])?(mask|label)"), re.compile(r"(.*[_ -])?(image|img|input)s?")


class Images(Examples):
    """Each is decoded once beforehand, so that a damaged one stops the run before it starts."""

    workers = min(4, os.cpu_count() or 1)

    def __init__(self, folder: Path, model: ModelSpec, reading: DataOptions) -> None:
        super().__init__()
        found = [path.relative_to(folder) for path in _visible_files(folder)]
        images = [path for path in found if len(path.parts) > 1 and path.suffix.lower() in _SUFFIXES]
        if not images:
            raise Error("has no Parquet files, nor images in a folder for each class, as in cat/1.jpg.")
        if reading.columns:
            raise Error(f"is a folder of images, so it has no columns {listing(reading.columns)}.")
        self._pixels = pixels = Pixels(model, reading)
        if not reading.classes:
            _refuse_other_layouts({path.parent.parts for path in images})
        self.files, names = [folder / path for path in images], [os.fsencode(path.parts[0]) for path in images]
        self.classes = Column(
            "folder", pa.array([n.decode(errors="replace") for n in names]), 1 + np.arange(len(names))
        )
        with ThreadPoolExecutor(self.workers) as pool:
            remarks = list(pool.map(lambda path: opened(path, roughly=True)[1], self.files))
            self._marks = list(pool.map(fingerprint, self.files))
        self.checksum = zlib.crc32(repr((list(map(str, images)), self._marks, str(pixels))).encode())
        if not any(remarks):
            self.earlier_checksum = earlier_image_checksum(images, self._marks, pixels)
        self.notes.append(f"{len(images):,} images. {pixels}")
        for remark in dict.fromkeys(filter(None, remarks)):
            some = [str(path) for path, own in zip(images, remarks, strict=True) if own == remark]
            self.notes.append(f"{remark}: {listing(some, most=2)}.")
        if strays := sorted(set(found) - set(images)):
            self.notes.append(f"Passed over, as no images of a class: {listing(map(str, strays), most=4)}.")

    def __len__(self) -> int:
        return len(self.files)

    def inputs(self, rows: Array) -> Batch:
        images = np.stack([self._pixels.of(opened(self.files[row])[0]) for row in rows])
        for row in (row for row in rows if fingerprint(self.files[row]) != self._marks[row]):
            raise Error(f"{self.files[row]}: has changed during the run. Put it back, and resume.")
        return {self._pixels.wanted.name: images}


def opened(path: Path, *, roughly: bool = False) -> tuple[Image.Image, str]:
    """An image, upright and opaque, and a remark on it. `roughly` finds damage too, and for JPEG much faster."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > _MOST_PIXELS or max(file.size) > _MOST_ASPECT_RATIO * min(file.size):
                raise Image.DecompressionBombError
            remark = "Pillow reads 8 of 16 bits in colour" * (file.mode[0] != "I" and ";16" in str(file.tile[:1]))
            remark += "Only the first frame is read" * (file.format != "MPO" and getattr(file, "is_animated", False))
            if roughly:
                file.draft(None, (1, 1))
            image = ImageOps.exif_transpose(file)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Error(f"{path}: has more than {_MOST_PIXELS:,} pixels, or is a thin strip. Scale or crop it.") from error
    except Exception as error:  # each format's decoder has its own
        raise Error(f"{path}: is not a whole image ({first_line(error)}). Remove it.") from error
    if image.mode.startswith(("I", "F")):
        if image.mode == "F" or not 0 <= (values := np.asarray(image)).min() <= values.max() < 2**16:
            raise Error(f"{path}: holds numbers of no known range. Save it with 8 or 16 bits.")
        if (values % 257).any():
            return image, "Grey values of 16 bits are read with 65,535 as white"
        return Image.fromarray((values // 257).astype(np.uint8)), remark
    if not image.has_transparency_data or (image := image.convert("RGBA")).getchannel("A").getextrema()[0] == 255:
        return image, remark
    on_white, on_black = (Image.alpha_composite(Image.new("RGBA", image.size, x), image) for x in ("white", "black"))
    remark = "Transparent images are put on white, or on black if they are white"
    return on_white if np.asarray(on_white).min() < 224 else on_black, remark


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

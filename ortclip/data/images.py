"""Images as the model takes them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ortclip.data.examples import Batch, ModelSpec
from ortclip.data.image_processing import Pixels
from ortclip.data.media import Media, Source
from ortclip.data.options import DataOptions
from ortclip.data.tables import Table
from ortclip.errors import Error, first_line, listing
from ortclip.files import Array
from ortclip.format.migrations import earlier_image_checksum

# Pillow knows others, some of which start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_MOST_PIXELS, _MOST_ASPECT_RATIO = 2**26, 1000


class Images(Media):
    def __init__(self, table: Table, name: str, model: ModelSpec, reading: DataOptions) -> None:
        self._pixels = pixels = Pixels(model, reading)
        super().__init__(table, name)
        remarks = self.checked(lambda source: opened(source, roughly=True)[1], str(pixels))
        if not any(remarks):
            self.earlier_checksum = earlier_image_checksum(list(map(Path, self.names)), self.marks, pixels)
        self.notes.append(f"{len(self):,} images. {pixels}")
        for remark in dict.fromkeys(filter(None, remarks)):
            some = [name for name, own in zip(self.names, remarks, strict=True) if own == remark]
            self.notes.append(f"{remark}: {listing(some, most=2)}.")

    def inputs(self, rows: Array) -> Batch:
        return {self._pixels.wanted.name: np.stack([self._pixels.of(self.again(row, opened)[0]) for row in rows])}


def opened(source: Source, *, roughly: bool = False) -> tuple[Image.Image, str]:
    """An image, upright and opaque, and a remark on it. `roughly` finds damage too, and for JPEG much faster."""
    try:
        with Image.open(source, formats=_FORMATS) as file:
            if file.width * file.height > _MOST_PIXELS or max(file.size) > _MOST_ASPECT_RATIO * min(file.size):
                raise Image.DecompressionBombError
            remark = "Pillow reads 8 of 16 bits in colour" * (file.mode[0] != "I" and ";16" in str(file.tile[:1]))
            remark += "Only the first frame is read" * (file.format != "MPO" and getattr(file, "is_animated", False))
            if roughly:
                file.draft(None, (1, 1))
            image = ImageOps.exif_transpose(file)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Error(f"has more than {_MOST_PIXELS:,} pixels, or is a thin strip. Scale or crop it.") from error
    except Exception as error:  # each format's decoder has its own
        raise Error(f"is not a whole image ({first_line(error)}). Remove it.") from error
    if image.mode.startswith(("I", "F")):
        if image.mode == "F" or not 0 <= (values := np.asarray(image)).min() <= values.max() < 2**16:
            raise Error("holds numbers of no known range. Save it with 8 or 16 bits.")
        if (values % 257).any():
            return image, "Grey values of 16 bits are read with 65,535 as white"
        return Image.fromarray((values // 257).astype(np.uint8)), remark
    if not image.has_transparency_data or (image := image.convert("RGBA")).getchannel("A").getextrema()[0] == 255:
        return image, remark
    on_white, on_black = (Image.alpha_composite(Image.new("RGBA", image.size, x), image) for x in ("white", "black"))
    remark = "Transparent images are put on white, or on black if they are white"
    return on_white if np.asarray(on_white).min() < 224 else on_black, remark

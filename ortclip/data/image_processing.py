"""One image as the model takes it: upright, resized, cropped, normalised and laid out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from ortclip.data.examples import ModelSpec
from ortclip.data.options import DataOptions
from ortclip.errors import Error, first_line
from ortclip.files import Array
from ortclip.runtime.batch import Input

# Pillow knows others, some of which start programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
MOST_PIXELS = 2**26
_MOST_SIDE = 2**13
_USUAL_SIDE = 224
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Size = tuple[int, int]


def opened(path: Path, *, roughly: bool = False) -> Image.Image:
    """Decoded and upright. `roughly` is enough to find damage, and for JPEG much faster."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if roughly:
                image.draft(None, (1, 1))
            upright = ImageOps.exif_transpose(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Error(f"{path}: has more than {MOST_PIXELS:,} pixels. Scale it down.") from error
    except Exception as error:  # each format's decoder has its own
        raise Error(f"{path}: is not a whole image ({first_line(error)}). Remove it.") from error
    if upright.mode == "F":
        raise Error(f"{path}: holds floats of no known range. Save it with 8 or 16 bits.")
    if upright.mode.startswith("I"):  # converting would clip 16 bits to 8, not scale them
        return Image.fromarray(np.rint(np.asarray(upright).clip(0, 65535) / 257).astype(np.uint8))
    return upright.convert("RGBA") if "transparency" in upright.info else upright


@dataclass(frozen=True)
class Pixels:
    wanted: Input
    channel_axis: int
    channels: int
    # Height and width of the result, which is the middle of the resized image.
    size: Size
    # Both sides, or the shorter one.
    resized: Size | int
    resample: Image.Resampling
    # From bytes: x · scale, then (x − mean) / std.
    scale: float
    mean: Array
    std: Array
    source: str

    @classmethod
    def for_model(cls, model: ModelSpec, reading: DataOptions) -> Self:
        images = [x for x in model.inputs.values() if len(x.dims or ()) == 4]
        if len(images) != 1:
            found = ", ".join(f"{name!r} is {x}" for name, x in model.inputs.items())
            raise Error(f"holds images, but the model does not have one input of four axes: {found}.")
        try:
            return cls._from_settings(images[0], *_stated(model), reading)
        except (TypeError, ValueError, KeyError, IndexError, ZeroDivisionError, OverflowError) as error:
            raise Error(f"needs the model's image settings, which are not valid ({first_line(error)}).") from error

    @classmethod
    def _from_settings(cls, wanted: Input, stated: dict[str, Any], source: str, reading: DataOptions) -> Self:
        dims = [dim if isinstance(dim, int) else None for dim in wanted.dims or ()]
        axis = 3 if dims[1] not in (1, 3) and dims[3] in (1, 3) else 1
        if (channels := dims.pop(axis) or 3) not in (1, 3):
            raise ValueError(f"the input {wanted.name!r} is {wanted}, and images have 1 or 3 channels")
        usual = _sides(stated.get("crop") or stated.get("size") or _USUAL_SIDE)
        asked = _sides(reading.image_size) if reading.image_size else usual
        size = dims[1] or asked[0], dims[2] or asked[1]
        if reading.image_size and size != asked:
            raise ValueError(f"image_size is {reading.image_size}, and the input {wanted.name!r} is {wanted}")
        given = stated.get("size", min(usual))
        # The share that is cropped stays, where the size is not the stated one.
        resized = (
            max(given * min(size) // min(usual), min(size) if usual[0] * size[1] == usual[1] * size[0] else max(size))
            if isinstance(given, int)
            else (given[0] * size[0] // usual[0], given[1] * size[1] // usual[1])
        )
        if not 0 < min(*size, *_sides(resized)) <= max(*size, *_sides(resized)) <= _MOST_SIDE:
            raise ValueError(f"a side must be 1 to {_MOST_SIDE:,} pixels")
        is_float = wanted.dtype.kind not in "iu"
        usual_mean, usual_std = _IMAGENET if is_float and channels == 3 else ((0,), (1,))
        mean, std = (
            np.broadcast_to(np.array(own or (stated.get(name, default) if is_float else default), np.float32), channels)
            for own, name, default in ((reading.image_mean, "mean", usual_mean), (reading.image_std, "std", usual_std))
        )
        if not (std > 0).all():
            raise ValueError("std must be above 0")
        scale, resample = float(stated.get("scale", 1 / 255)) if is_float else 1, stated.get("resample", 2)
        return cls(wanted, axis, channels, size, resized, Image.Resampling(resample), scale, mean, std, source)

    def __str__(self) -> str:
        resized = (
            "{}×{}".format(*self.resized) if isinstance(self.resized, tuple) else f"a shorter side of {self.resized}"
        )
        mean, std = (", ".join(f"{x:g}" for x in values) for values in (self.mean, self.std))
        return (
            f"Images are resized to {resized}, cropped to {self.size[0]}×{self.size[1]} with channels "
            f"{'first' if self.channel_axis == 1 else 'last'}, divided by {1 / self.scale:g}, and normalised with mean "
            f"{mean} and std {std} ({self.source})."
        )

    def of(self, path: Path) -> Array:
        image = opened(path).convert("RGB" if self.channels == 3 else "L")
        if isinstance(self.resized, tuple):
            height, width = self.resized
        else:
            height, width = (side * self.resized // min(image.size) for side in image.size[::-1])
        top, left = (height - self.size[0]) // 2, (width - self.size[1]) // 2
        box = (left, top, left + self.size[1], top + self.size[0])
        if height * width > MOST_PIXELS:  # a thin strip, of which only the middle is worth resizing
            x0, y0, x1, y1 = (edge * image.width / width for edge in box)
            image = image.resize(self.size[::-1], self.resample, (x0, max(y0, 0), x1, min(y1, image.height)))
        else:
            image = image.resize((width, height), self.resample).crop(box)
        values = np.asarray(image, np.float32).reshape(*self.size, -1) * np.float32(self.scale)
        return np.asarray(np.moveaxis((values - self.mean) / self.std, -1, self.channel_axis - 1), self.wanted.dtype)


def _sides(size: Any) -> Size:
    return (size, size) if isinstance(size, int) else (int(size[0]), int(size[1]))


def _stated(model: ModelSpec) -> tuple[dict[str, Any], str]:
    """The settings of transformers or of timm, in one form, and where they are from."""
    if given := model.beside.settings("preprocessor_config.json"):
        return _from_transformers(given), "from preprocessor_config.json"
    if timm := model.beside.settings("config.json").get("pretrained_cfg"):
        crop = _sides(timm["input_size"][1:])
        sides = tuple(int(side / timm.get("crop_pct", 1)) for side in crop)
        resample = Image.Resampling[timm.get("interpolation", "bilinear").upper()]
        stated = {
            "crop": crop,
            "size": sides if timm.get("crop_mode") == "squash" else min(sides),
            "resample": resample,
        }
        return stated | {name: timm[name] for name in ("mean", "std")}, "from config.json"
    return {}, "a guess, as no settings lie beside the model: see --image-size, --image-mean and --image-std"


def _from_transformers(given: dict[str, Any]) -> dict[str, Any]:
    def size_of(size: Any) -> Any:
        return size.get("shortest_edge") or (size["height"], size["width"]) if isinstance(size, dict) else size

    size = size_of(given.get("size", _USUAL_SIDE))
    stated = {"size": size, "resample": given.get("resample", 2)}
    if given.get("crop_size") and given.get("do_center_crop", True):
        stated["crop"] = size_of(given["crop_size"])
    elif isinstance(size, int) and given.get("crop_pct") and size < 384:  # ResNet's and ConvNeXt's rule
        stated |= {"crop": size, "size": int(size / given["crop_pct"])}
    elif not isinstance(given.get("size"), dict) or given.get("crop_pct"):
        stated["size"] = _sides(size)
    stated["scale"] = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1
    normalises = given.get("do_normalize", "image_mean" in given)
    return stated | {
        "mean": given.get("image_mean", 0.5) if normalises else 0,
        "std": given.get("image_std", 0.5) if normalises else 1,
    }

"""One image as the model takes it. transformers' image processor resizes, crops and normalises it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ortclip.data.examples import ModelSpec
from ortclip.data.model_files import ModelFiles
from ortclip.data.options import DataOptions, transformers
from ortclip.errors import Error, first_line
from ortclip.files import Array

_MOST_SIDE, _USUAL_SIDE = 2**13, 224
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Pixels:
    def __init__(self, model: ModelSpec, reading: DataOptions) -> None:
        images = [x for x in model.inputs.values() if len(x.dims or ()) == 4]
        if len(images) != 1:
            found = ", ".join(f"{name!r} is {x}" for name, x in model.inputs.items())
            raise Error(f"holds images, but the model does not have one input of four axes: {found}.")
        self.wanted = wanted = images[0]
        dims = [dim if isinstance(dim, int) else None for dim in wanted.dims or ()]
        self.channel_axis = 3 if dims[1] not in (1, 3) and dims[3] in (1, 3) else 1
        self.channels = dims.pop(self.channel_axis) or 3
        asked = [fixed or reading.image_size for fixed in dims[1:]]
        if self.channels not in (1, 3) or (reading.image_size and asked != [reading.image_size] * 2):
            raise Error(f"holds images, of 1 or 3 channels and of --image-size, but {wanted.name!r} is {wanted}.")
        library = transformers()
        try:
            self.processor, self.source = _processor(library, model.beside, self.channels)
            self._normalise(reading)
            self.size = self._resize(asked)
        except Exception as error:  # transformers raises many kinds
            raise Error(f"needs the model's image settings, which cannot be used ({first_line(error)}).") from error

    def __str__(self) -> str:
        changes = (
            ("resize", "size"),
            ("center_crop", "crop_size"),
            ("normalize", "image_mean"),
            ("normalize", "image_std"),
        )
        settings = self.processor.to_dict()
        told = ", ".join(f"{name} {settings.get(name)}" for step, name in changes if settings.get(f"do_{step}"))
        layout = "first" if self.channel_axis == 1 else "last"
        return f"They become {self.size[0]}×{self.size[1]} with channels {layout}, by {told} ({self.source})."

    def of(self, image: Image.Image) -> Array:
        values = self._deep(np.asarray(image, np.float64)) if image.mode.startswith("I") else self._processed(image)
        values = np.rint(values) if self.wanted.dtype.kind in "iu" else values
        return np.asarray(np.moveaxis(values, 0, self.channel_axis - 1), self.wanted.dtype)

    def _processed(self, image: Image.Image) -> Array:
        return np.asarray(self.processor(image.convert("RGB" if self.channels == 3 else "L"))["pixel_values"][0], "f")

    def _deep(self, values: Array) -> Array:
        """A processor takes 8 bits, and is affine in them. So it gets the image's own range, in two digits."""
        low, span = values.min(), np.ptp(values) or 1
        coarse, fine = np.divmod((values - low) * 255 / span, 1)
        planes = (0 * values, 0 * values + 255, coarse, np.rint(255 * fine))
        black, white, coarse, fine = (self._processed(Image.fromarray(x.astype(np.uint8))) for x in planes)
        result: Array = black + (low * (white - black) + span * (coarse - black + (fine - black) / 255)) / 65535
        return result

    def _normalise(self, reading: DataOptions) -> None:
        processor = self.processor
        processor.do_convert_rgb = False
        if self.wanted.dtype.kind in "iu":
            processor.do_rescale = processor.do_normalize = False
        if reading.image_mean or reading.image_std:
            usual = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
            chosen = reading.image_mean or usual[0], reading.image_std or usual[1]
            processor.image_mean, processor.image_std = (np.broadcast_to(x, self.channels).tolist() for x in chosen)
            processor.do_normalize = True
        if processor.do_normalize and not np.all(np.greater(processor.image_std, 0)):
            raise ValueError("std must be above 0")

    def _resize(self, asked: list[int | None]) -> list[int]:
        """Makes the processor give the sides that are asked for. The share that it crops stays."""
        processor, blanks = self.processor, [Image.new("L", sides) for sides in ((40, 60), (60, 40))]
        own, other = (list(self._processed(blank).shape[1:]) for blank in blanks)
        size = [wanted or usual for wanted, usual in zip(asked, own, strict=True)]
        if size != own and max(size) > _MOST_SIDE:
            raise ValueError(f"a side must be 1 to {_MOST_SIDE:,} pixels")
        if own != other and all(asked):
            processor.size, processor.do_resize = {"height": size[0], "width": size[1]}, True
        elif size != own:
            shortest = min(size) if own[0] * size[1] == own[1] * size[0] else max(size)
            ratios = {"height": (size[0], own[0]), "width": (size[1], own[1])}
            for name in (name for name in ("size", "crop_size") if getattr(processor, name, None)):
                sides = {
                    key: (x, *ratios.get(key, (min(size), min(own))))
                    for key, x in dict(getattr(processor, name)).items()
                }
                scaled = {key: x * new // old for key, (x, new, old) in sides.items()}
                setattr(processor, name, {key: x if key in ratios else max(x, shortest) for key, x in scaled.items()})
        if any(self._processed(blank).shape != (self.channels, *size) for blank in blanks):
            raise ValueError("they give images of another shape than the model takes, or of several: see --image-size")
        return size


def _processor(library: Any, files: ModelFiles, channels: int) -> tuple[Any, str]:
    """The model's processor, and where its settings are from."""
    if path := files.file("preprocessor_config.json") or files.file("processor_config.json"):
        options = {"backend": "pil", "trust_remote_code": False, "local_files_only": True}
        return library.AutoImageProcessor.from_pretrained(path.parent, **options), f"from {path.name}"
    config = files.settings("config.json")
    if "mean" in (timm := config.get("pretrained_cfg") or config):  # older files have them at the top
        return _of_timm(library, timm), "from config.json"
    mean, std = _IMAGENET if channels == 3 else ((0,), (1,))
    guess = {"input_size": (channels, _USUAL_SIDE, _USUAL_SIDE), "crop_pct": 1, "mean": mean, "std": std}
    why = "a guess, as no settings lie beside the model: see --image-size, --image-mean and --image-std"
    return _of_timm(library, guess), why


def _of_timm(library: Any, timm: Mapping[str, Any]) -> Any:
    """transformers needs timm and PyTorch for timm's settings. CLIP's processor takes the same steps."""
    if (mode := timm.get("crop_mode") or "center") not in ("center", "squash"):
        raise ValueError(f"the crop_mode {mode!r} is not supported")
    crop = dict(zip(("height", "width"), timm["input_size"][1:], strict=True))
    sides = {name: int(side / (timm.get("crop_pct") or 0.875)) for name, side in crop.items()}
    return library.CLIPImageProcessorPil(
        size=sides if mode == "squash" else {"shortest_edge": max(sides.values())},
        crop_size=crop,
        resample=Image.Resampling[timm.get("interpolation", "bilinear").upper()],
        image_mean=timm["mean"],
        image_std=timm["std"],
    )

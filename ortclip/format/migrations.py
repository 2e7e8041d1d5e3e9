"""What older releases stored, brought to today's form as it is read. Nothing else knows the older forms."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

# Stands for the fingerprint of a model that a run wrote before runs recorded it.
ANY_MODEL = "*"
# Every loss used to store the settings of all losses, in this order, with these defaults.
_EVERY_SETTING = {
    "name": None,
    "output": None,
    "labels": "labels",
    "weight": 1.0,
    "class_axis": None,
    "label_smoothing": 0.0,
    "class_weights": None,
    "ignore_index": -100,
    "pos_weight": None,
    "delta": 1.0,
    "temperature": 1.0,
    "reads": None,
    "blank": 0,
    "lengths": None,
    "label_lengths": None,
    "zero_infinity": False,
    "pooling": "mean",
    "exclusive": None,
    "smooth": 1e-5,
}


def migrated(entries: dict[str, Any]) -> dict[str, Any]:
    """The metadata of a step or a state file. What is damaged stays so, for its reader to name."""
    if isinstance(settings := entries.get("settings"), dict) and isinstance(settings.get("loss"), list):
        settings.setdefault("ema", None)
        settings["loss"] = list(map(_own_settings, settings["loss"]))
    if isinstance(evaluation := entries.get("evaluation"), dict) and isinstance(evaluation.get("losses"), list):
        for loss in (loss for loss in evaluation["losses"] if _has_every_setting(loss) and "reads" not in loss):
            loss["follows_graph"] = False  # its step went by the output's rank and last operator
        evaluation["losses"] = list(map(_own_settings, evaluation["losses"]))
    if isinstance(position := entries.get("position"), dict) and position.get("exported") is None:
        position["exported"] = ANY_MODEL if position.get("finished") else ""
    return entries


def with_every_setting(loss: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's mark of its validation loss was always taken of this form."""
    return _EVERY_SETTING | ({"temperature": 0.05} if loss.get("name") == "contrastive" else {}) | dict(loss)


def with_best_checksum(position: Mapping[str, Any], of_best_file: Callable[[], object]) -> dict[str, Any]:
    """A run that recorded no checksum of its best state trusted that file's name."""
    is_unmarked = position.get("best_kept") is True and position.get("best_checksum") is None
    return {**position, "best_checksum": of_best_file()} if is_unmarked else dict(position)


def why_data_differs(position: Any) -> str:
    """A sentence for a run whose readers have changed since, which recorded no units of features either."""
    told = "The run is from an earlier release, which fed some data to the model otherwise (see CHANGELOG.md). "
    return told if position.standardized is None else ""


def earlier_image_checksum(images: Sequence[Path], fingerprints: Sequence[str], pixels: Any) -> int | None:
    """It was taken of the files' sizes and of these words. None for a processor that was not followed exactly."""
    own = pixels.processor
    if not type(own).__name__.startswith(("CLIP", "ViT", "ConvNext", "Bit", "DeiT", "Beit", "Siglip")):
        return None
    side, is_cropped = dict(own.size).get("shortest_edge"), type(own).__name__.startswith("ConvNext")
    resized = "{height}×{width}".format(**dict(own.size)) if side is None else f"a shorter side of {side}"
    if side and is_cropped:
        resized = f"a shorter side of {int(side / own.crop_pct)}" if side < 384 else f"{side}×{side}"
    given = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
    mean, std = (", ".join(f"{x:g}" for x in np.broadcast_to(np.float32(y), pixels.channels)) for y in given)
    divisor = 1 / own.rescale_factor if own.do_rescale else 1
    told = (
        f"Images are resized to {resized}, cropped to {pixels.size[0]}×{pixels.size[1]} with channels "
        f"{'first' if pixels.channel_axis == 1 else 'last'}, divided by {divisor:g}, "
        f"and normalised with mean {mean} and std {std} ({pixels.source})."
    )
    sizes = [int(mark.partition("-")[0] or 0) for mark in fingerprints]
    return zlib.crc32(repr((list(map(str, images)), sizes, told)).encode())


def with_averaged_statistics(state: Mapping[str, Any], averages: Mapping[str, str]) -> dict[str, Any]:
    """Running statistics had no average. It starts from where they are. `averages` has the key of each one's."""
    had_averages = any(key.startswith("ortclip/average/") for key in state)
    started = {average: np.array(state[key]) for key, average in averages.items() if had_averages and key in state}
    return started | dict(state)


def _has_every_setting(loss: object) -> bool:
    return isinstance(loss, dict) and {"label_smoothing", "delta"} <= loss.keys()


def _own_settings(loss: Any) -> Any:
    if not _has_every_setting(loss):
        return loss
    defaults = with_every_setting({"name": loss.get("name")})
    return {
        key: x for key, x in loss.items() if key in ("name", "output", "labels", "weight") or x != defaults.get(key)
    }

"""A run's log, in JSON Lines, and its plot."""

import importlib.util
import json
import math
import os
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ortclip.errors import Error
from ortclip.files import staged

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_MOST_POINTS = 4000


class Log:
    """Keeps the first `keep` records of an earlier log, and drops those that a resumed run will write again."""

    def __init__(self, path: Path | None, keep: int) -> None:
        self._path = path
        with self._writing():
            # Unbuffered, so that a line is one write and the log can be followed.
            self._file = tempfile.TemporaryFile("a+b", 0) if path is None else path.open("a+b", 0)  # noqa: SIM115
            self._file.truncate(sum(size for _, (size, _) in zip(range(keep), self._records(), strict=False)))

    def write(self, record: Mapping[str, Any]) -> None:
        strict = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
        line = json.dumps(strict).encode() + b"\n"
        with self._writing():
            if (written := self._file.write(line)) < len(line):
                self._file.truncate(self._file.tell() - written)
                raise OSError(0, "the disk is full")

    def flush(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        series: dict[str, array[float]] = defaultdict(lambda: array("d"))
        for _, record in self._records():
            if isinstance(record.get("untuned_loss"), float) and "validation_loss" not in series:
                series["validation_loss"].extend((0, record["untuned_loss"]))
            ended = record.get("updated") or record.get("skipped")
            for key in ("loss", "validation_loss", "loss_scale", "skipped", *(["grad_norm"] if ended else [])):
                if isinstance(record.get(key), int | float):
                    series[key].extend((record["step"], record[key]))
        points = defaultdict(lambda: np.zeros((2, 0)), {k: np.reshape(x, (-1, 2)).T for k, x in series.items()})
        figure = Figure(figsize=(9, 8), layout="constrained")
        loss, norm, scale, skips = figure.subplots(4, sharex=True, height_ratios=[3, 2, 1, 1])
        loss.plot(*_thinned(points["loss"]), linewidth=0.8, label="training")
        if "validation_loss" in series:
            loss.plot(*points["validation_loss"], marker=".", label="validation")
            loss.legend()
        norm.plot(*_thinned(points["grad_norm"]), linewidth=0.8)
        scale.semilogy(*_thinned(points["loss_scale"]), base=2, drawstyle="steps-post")
        skips.plot(*_thinned(np.stack([points["skipped"][0], points["skipped"][1].cumsum()])), drawstyle="steps-post")
        for axes, label in zip(figure.axes, ("loss", "gradient norm", "loss scale", "skips"), strict=True):
            axes.set_ylabel(label)
            axes.grid(alpha=0.3)
        skips.set_xlabel("step")
        skips.yaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        with staged(path) as stand_in:
            figure.savefig(stand_in)

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each record with its size, up to the first line that is none."""
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            for line in lines:
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    return
                if not (line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int)):
                    return
                yield len(line), record

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(f"{self._path or 'The log'}: cannot be written: {error.strerror}.") from error


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise Error(f"{path}: a plot's name ends in {', '.join(_PLOT_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("Plotting needs matplotlib. Install it with `pip install matplotlib`.")


def _thinned(points: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Keeps the highest point of each stretch, so that no spike is lost."""
    if points.shape[1] <= _MOST_POINTS:
        return points
    stretches = np.array_split(points, _MOST_POINTS, axis=1)
    return np.stack([stretch[:, stretch[1].argmax()] for stretch in stretches], axis=1)

"""A run's records as TensorBoard's scalars."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortclip.data.options import data_extra
from ortclip.errors import Error


class Board:
    """What an earlier run wrote beyond the steps that are `done` is hidden, since this one writes it again."""

    def __init__(self, folder: Path, done: int) -> None:
        with data_extra():
            from tensorboardX import SummaryWriter
        try:
            # An absolute path, so that it is never taken for the address of a bucket.
            self._writer = SummaryWriter(str(folder.absolute()), purge_step=done + 1, flush_secs=10)
        except OSError as error:
            raise Error(f"{folder}: cannot be written: {error.strerror}.") from error

    def write(self, record: Mapping[str, Any]) -> None:
        for name, value in record.items():
            if name not in ("step", "epoch") and value is not None:
                kind = "validation" if name.startswith("validation_") else "train"
                self._writer.add_scalar(f"{kind}/{name.removeprefix('validation_')}", float(value), record["step"])

    def close(self) -> None:
        self._writer.close()

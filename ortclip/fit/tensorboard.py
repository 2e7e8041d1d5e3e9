"""A run's records as TensorBoard's scalars."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortclip.data.options import data_extra
from ortclip.errors import Error


class Board:
    """What an earlier run wrote beyond the steps that are `done` is hidden, since this one writes it again.

    It writes in the run's own thread. SummaryWriter's dies on a full disk, and then the run waits for it forever.
    """

    def __init__(self, folder: Path, done: int) -> None:
        with data_extra():
            from tensorboardX.proto.event_pb2 import Event, SessionLog
            from tensorboardX.record_writer import RecordWriter
        self._folder, self._event = folder, Event
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # An absolute path, so that it is never taken for the address of a bucket.
            self._writer = RecordWriter(str(folder.absolute() / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"))
        except OSError as error:
            raise Error(f"{folder}: cannot be written: {error.strerror}.") from error
        self._add(file_version="brain.Event:2")
        self._add(step=done + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, record: Mapping[str, Any]) -> None:
        scalars = {name: x for name, x in record.items() if name not in ("step", "epoch") and x is not None}
        tags = (x.replace("_", "/", 1) if x.startswith(("validation_", "untuned_")) else f"train/{x}" for x in scalars)
        values = [{"tag": tag, "simple_value": float(x)} for tag, x in zip(tags, scalars.values(), strict=True)]
        self._add(step=record["step"], summary={"value": values})

    def close(self) -> None:
        with suppress(OSError):  # each event was flushed, or its failure told
            self._writer.close()

    def _add(self, **fields: Any) -> None:
        try:
            self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()
        except OSError as error:
            raise Error(f"{self._folder}: cannot be written: {error.strerror}.") from error

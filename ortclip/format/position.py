"""How far a run has come."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ortclip.errors import Error
from ortclip.format.migrations import with_best_checksum
from ortclip.format.signature import decode_metadata, entries_of, typed
from ortclip.tensor_files import read_metadata

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


@dataclass
class Position:
    """Goes into each checkpoint. With the state, it is all that a run needs to go on."""

    step: _Count
    # Finished epochs, and finished batches of the current one.
    epoch: _Count
    batch: _Count
    # What the order of the batches depends on.
    data: dict[str, Any]
    # The hyperparameters that the run was started with, or last resumed with.
    asked: dict[str, float] | None = None
    # The means and the spreads by which each input is standardized inside the step.
    standardized: dict[str, list[list[float]]] | None = None
    skipped: _Count = 0
    # Whether any update was applied.
    updated: bool = True
    # Over the finite losses of the latest epoch.
    loss_sum: float = 0.0
    loss_count: _Count = 0
    # The steps of the latest validation and of the best, and the number of validations since the best.
    validated: _Count = 0
    best_step: _Count = 0
    best_loss: float = 0.0
    stale: _Count = 0
    # A mark of the data and the loss that `best_loss` was measured with.
    yardstick: int | None = None
    # The validation before the first step, by the fields of an Evaluation. It lacks what was not finite.
    untuned: dict[str, int | float] | None = None
    # Whether the best state was written to its file, and that file's checksum.
    best_kept: bool = False
    best_checksum: int | None = None
    # Lines in the log.
    records: _Count = 0
    finished: bool = False
    # The fingerprint of the model that the run last wrote, or else of its adapters, or empty.
    exported: str = ""


def best_path(checkpoint: Path) -> Path:
    """Where the best state so far is kept, so that it outlives the process."""
    return checkpoint.parent / f"{checkpoint.stem}.best{checkpoint.suffix}"


def position_in(checkpoint: Path) -> dict[str, Any]:
    """Unchecked, and empty for a file that has none."""
    stored = entries_of(checkpoint).get("position")
    return with_best_checksum(
        stored if isinstance(stored, dict) else {}, lambda: entries_of(best_path(checkpoint)).get("checksum")
    )


def saved_position(path: Path) -> Position:
    if decode_metadata(read_metadata(path), path).get("position") is None:
        raise Error(f"{path}: has no position in the data to resume from. Start a new run from it with --state.")
    return typed(position_in(path), Position, f"{path}: its position in the data")

"""What a run is asked to do, and how far it has come."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec

from ortclip import validate
from ortclip.data.epochs import Data
from ortclip.errors import Error, suggestion
from ortclip.files import PathLike, as_path, read_metadata
from ortclip.fit.log import check_plot
from ortclip.format.signature import decode_metadata, typed

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class RunOptions(TypedDict, total=False):
    """docs/training.md describes each."""

    epochs: int | None
    steps: int | None
    batch_size: int | None
    shuffle: bool
    seed: int
    arrays: Mapping[str, str]
    validation: Data | float | None
    validate_every: int | None
    keep_best: bool
    patience: int | None
    checkpoint: PathLike | None
    checkpoint_every: int | None
    resume: bool
    log: PathLike | None
    plot: PathLike | None
    tensorboard: PathLike | None
    output: PathLike | None
    adapter: PathLike | None


@dataclass
class Plan:
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    shuffle: bool = True
    seed: int = 0
    arrays: Mapping[str, str] = field(default_factory=dict)
    validation: Data | float | None = None
    validate_every: int | None = None
    keep_best: bool = False
    patience: int | None = None
    checkpoint: Path | None = None
    checkpoint_every: int | None = None
    resume: bool = False
    log: Path | None = None
    plot: Path | None = None
    tensorboard: Path | None = None
    output: Path | None = None
    adapter: Path | None = None
    # The rest comes from the command line alone. This is the checkpoint to start from.
    state: Path | None = None
    # They win over the step's and the checkpoint's.
    hyperparameters: Mapping[str, float] = field(default_factory=dict)
    # The outputs that the user did not name, and the other files that the command reads.
    default_names: Collection[Path] = ()
    reads: Sequence[Path] = ()

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Plan":
        for name in options.keys() - RunOptions.__annotations__.keys():
            raise Error(f"train has no option {name!r}. {suggestion(name, RunOptions.__annotations__)}")
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & {"epochs", "steps", "batch_size", "validate_every", "patience", "checkpoint_every"}:
            given[name] = validate.integer(name, given[name], least=1)
        for name in given.keys() & {"shuffle", "keep_best", "resume"}:
            validate.flag(name, given[name])
        for name in given.keys() & {"checkpoint", "log", "plot", "tensorboard", "output", "adapter"}:
            given[name] = as_path(given[name])
        plan = cls(**given)
        plan.seed = validate.integer("seed", plan.seed, least=0)
        validate.instance("arrays", plan.arrays, Mapping)
        if isinstance(plan.validation, int | float):
            validate.number("validation", plan.validation, above=0, below=1)
        for needed, names in _NEEDS.items():
            for name in (name for name in names if given.get(name) and needed not in given):
                raise Error(f"{name} needs {needed}.")
        if plan.plot is not None:
            check_plot(plan.plot)
        if plan.steps is None:
            plan.epochs = plan.epochs or 1
        return plan

    @property
    def best(self) -> Path | None:
        """Where the best state so far is kept, so that it outlives the process."""
        if self.checkpoint is None or not self.keep_best:
            return None
        return self.checkpoint.parent / f"{self.checkpoint.stem}.best{self.checkpoint.suffix}"


_NEEDS = {"validation": ("validate_every", "keep_best", "patience"), "checkpoint": ("checkpoint_every", "resume")}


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
    # Whether the best state was written to its file, and that file's checksum.
    best_kept: bool = False
    best_checksum: int | None = None
    # Lines in the log.
    records: _Count = 0
    finished: bool = False
    # The fingerprint of the model that the run last wrote, or else of its adapters, or empty.
    exported: str | None = None


def saved_position(path: Path) -> Position:
    if (stored := decode_metadata(read_metadata(path), path).get("position")) is None:
        raise Error(f"{path}: has no position in the data to resume from. Start a new run from it with --state.")
    return typed(stored, Position, f"{path}: its position in the data")

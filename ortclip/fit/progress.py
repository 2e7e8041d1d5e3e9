"""What a run is asked to do, and how far it has come."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypedDict

from ortclip import checks
from ortclip.data.epochs import Data
from ortclip.errors import Error, suggestion
from ortclip.files import PathLike, as_path
from ortclip.fit.log import check_plot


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

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Plan":
        for name in options.keys() - RunOptions.__annotations__.keys():
            raise Error(f"train has no option {name!r}. {suggestion(name, RunOptions.__annotations__)}")
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & {"epochs", "steps", "batch_size", "validate_every", "patience", "checkpoint_every"}:
            given[name] = checks.integer(name, given[name], least=1)
        for name in given.keys() & {"shuffle", "keep_best", "resume"}:
            checks.flag(name, given[name])
        for name in given.keys() & {"checkpoint", "log", "plot"}:
            given[name] = as_path(given[name])
        plan = cls(**given)
        plan.seed = checks.integer("seed", plan.seed, least=0)
        checks.instance("arrays", plan.arrays, Mapping)
        if isinstance(plan.validation, int | float):
            checks.number("validation", plan.validation, above=0, below=1)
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

    step: int = 0
    # Finished epochs, and finished batches of the current one.
    epoch: int = 0
    batch: int = 0
    skipped: int = 0
    # Over the finite losses of the latest epoch.
    loss_sum: float = 0.0
    loss_count: int = 0
    # The steps of the latest validation and of the best, and the number of validations since the best.
    validated: int = 0
    best_step: int = 0
    best_loss: float = 0.0
    stale: int = 0
    # Whether the best state was written to its file.
    best_kept: bool = False
    # Lines in the log.
    records: int = 0
    finished: bool = False
    # What the order of the batches depends on.
    data: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, table: Any, path: Path) -> "Position":
        if table is None:
            raise Error(f"{path}: has no position in the data to resume from. Start a new run from it with --state.")
        for name, kind in ((f.name, type(getattr(cls(), f.name))) for f in fields(cls)):
            value = table.get(name) if isinstance(table, dict) else None
            if not isinstance(value, kind) or (isinstance(value, int) and not 0 <= value < 2**63):
                raise Error(f"{path}: its position in the data is damaged at {name!r}.")
        return cls(**{f.name: table[f.name] for f in fields(cls)})

"""What a run is asked to do."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ortclip import validate
from ortclip.data.epochs import Data
from ortclip.data.options import DataOptions
from ortclip.errors import Error
from ortclip.files import MODEL, Claim, as_path, check_writable, model_kind
from ortclip.fit.log import check_plot
from ortclip.format.position import best_path
from ortclip.options import Options, declared, option

_NEEDS = {"validation": ("validate_every", "keep_best", "patience"), "checkpoint": ("checkpoint_every", "resume")}


@dataclass
class RunOptions(Options):
    output: Path | None = option(
        None, "The tuned model: a file, or FOLDER/. Default: MODEL.tuned.onnx.", section="Run", path=True
    )
    adapter: Path | None = option(None, "Write the adapters alone: PEFT's folder, or NAME.onnx_adapter.", path=True)
    model_file: str | None = option(None, "Which of a folder's or a repository's models.")
    epochs: int | None = option(None, "Default: the recipe's, and 1 for arrays.", least=1)
    steps: int | None = option(None, "Stop after this many batches in all.", least=1)
    batch_size: int | None = option(None, "Over all ranks. Default: 32, 8 for chats, or the model's size.", least=1)
    shuffle: bool = option(True, "Shuffle the rows in each epoch.")
    seed: int = option(0, "Seeds the shuffling.", least=0)
    arrays: Mapping[str, str] = option(dict, "INPUT=ARRAY or INPUT=COLUMN, where their names differ.", flag="array")
    validation: Data | float | None = option(
        None, "Data like --data, or a share of it to hold out: 0.1.", section="Validation", path=True
    )
    validate_every: int | None = option(None, "In steps. Default: after each epoch.", least=1)
    keep_best: bool = option(False, "Write the weights with the lowest validation loss.")
    patience: int | None = option(None, "Stop after this many validations without a new best.", least=1)
    checkpoint: Path | None = option(
        None, "Default: beside the output, as NAME.checkpoint.safetensors.", section="Checkpoints and logs", path=True
    )
    checkpoint_every: int | None = option(None, "In steps. Default: every five minutes.", least=1)
    resume: bool = option(False, "Continue from the checkpoint, if there is one, with the options that it records.")
    state: Path | None = option(None, "Start a new run, with its own settings, from this checkpoint.", path=True)
    log: Path | None = option(None, "A line of JSON for each step and validation.", path=True)
    plot: Path | None = option(None, "Plot loss, norm, scale and skips: a .png, .svg or .pdf.", path=True)
    tensorboard: Path | None = option(None, "Also write the log for TensorBoard, into this folder.", path=True)
    shard: bool | None = option(
        None, "Under torchrun, share the optimizer's state out among the ranks. Default: yes.", section="Runtime"
    )

    # The rest follows from the above. These win over the step's hyperparameters and the checkpoint's.
    hyperparameters: Mapping[str, float] = field(default_factory=dict)
    standardized: Mapping[str, list[list[float]]] = field(default_factory=dict)
    # The outputs that the user did not name, and the other files that the run reads.
    default_names: Collection[Path] = ()
    reads: Sequence[Path] = ()
    # Whether the output is a file or a folder, and how the data is read, which a folder's settings must say.
    output_kind: str = MODEL
    reading: DataOptions = field(default_factory=DataOptions)

    def __post_init__(self) -> None:
        if self.output is not None and self.output not in self.default_names and self.output_kind == MODEL:
            self.output_kind = model_kind(self.output)
        super().__post_init__()
        for name in (name for name, (_, types) in declared(RunOptions).items() if Path in types):
            setattr(self, name, None if (path := getattr(self, name)) is None else as_path(path))
        if isinstance(self.validation, int | float):
            validate.number("validation", self.validation, above=0, below=1)
        for needed, names in _NEEDS.items():
            for name in (name for name in names if getattr(self, name) and getattr(self, needed) is None):
                raise Error(f"{name} needs {needed}.")
        if self.output is not None:
            check_writable(self.output, claim=Claim(self.output_kind))
        if self.plot is not None:
            check_plot(self.plot)

    @property
    def best(self) -> Path | None:
        return best_path(self.checkpoint) if self.checkpoint is not None and self.keep_best else None

"""The roles of a step's inputs and outputs, as its metadata records them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import msgspec

from ortclip.errors import Error, first_line
from ortclip.files import PathLike
from ortclip.format.migrations import migrated
from ortclip.tensor_files import read_metadata

FORMAT_VERSION = 1
METADATA_KEY = "ortclip"
ORIGINAL_KEY = "ortclip.original"
# On the nodes that a repair adds to the original for training's sake, which change no result of inference.
TRAINING_KEY = "ortclip.training"
PREFIX = "ortclip/"
NEXT = ".next"
REPORTS = ("loss", "grad_norm", "loss_scale", "skipped", "updated")
UPDATES = PREFIX + "updates"
LOSS_SCALE = PREFIX + "loss_scale"
IGNORED_LABEL = -100

_T = TypeVar("_T")


def slot_key(slot: str, parameter: str) -> str:
    """Where the state keeps a tensor that belongs to a parameter, such as Adam's `m`."""
    return f"{PREFIX}{slot}/{parameter}"


@dataclass(frozen=True)
class CutTerm:
    """One of the means in a loss whose counts can be out of proportion."""

    count: str
    # The constant 1 that multiplies the mean. A rank puts its share of the labels in its place.
    share: str
    # Under accumulation, each term after the first has gradients of its own, which the cut's others then leave out.
    gradients: dict[str, str] = field(default_factory=dict)


@dataclass
class Cut:
    """Where the passes end and the update begins: the values that cross, between which ranks can put a collective."""

    loss: str = ""
    count: str = ""
    # By key of the state. The gradients are float32, and still scaled.
    gradients: dict[str, str] = field(default_factory=dict)
    statistics: dict[str, str] = field(default_factory=dict)
    # Only for a loss with several counts.
    terms: list[CutTerm] = field(default_factory=list)

    def scalars(self) -> list[str]:
        """The loss, and the counts that the update reads."""
        return [self.loss, self.count, *(term.count for term in self.terms if term.gradients)]

    def every_gradient(self) -> list[tuple[str, str]]:
        """Each after its parameter. Those of one parameter add up."""
        return [pair for part in (self.gradients, *(term.gradients for term in self.terms)) for pair in part.items()]


@dataclass
class Evaluated:
    """What evaluation rebuilds from the original graph."""

    # Those that are no gradients.
    outputs: list[str] = field(default_factory=list)
    losses: list[dict[str, Any]] = field(default_factory=list)
    # Whether the first batch must confirm what a loss takes an output for.
    in_doubt: bool = False


@dataclass
class Signature:
    settings: dict[str, Any] = field(default_factory=dict)
    target: str | None = None
    # Inputs that the batch supplies. All others are keys of the state.
    batch: list[str] = field(default_factory=list)
    # For each input that holds class labels, the number of classes if it is fixed.
    classes: dict[str, int | None] = field(default_factory=dict)
    # Keys of the state, by role.
    parameters: list[str] = field(default_factory=list)
    statistics: list[str] = field(default_factory=list)
    hyperparameters: list[str] = field(default_factory=list)
    # Why each other float initializer of the model does not train.
    frozen: dict[str, str] = field(default_factory=dict)
    # Parameters that hold what an exporter made of the module's own, such as `1 + weight`.
    folded: list[str] = field(default_factory=list)
    # For each initializer that the original graph was stripped of, the key of the state or the
    # initializer of the step that holds its data.
    initializers: dict[str, str] = field(default_factory=dict)
    cut: Cut = field(default_factory=Cut)
    evaluation: Evaluated = field(default_factory=Evaluated)
    # Whether the model came with its own backward pass.
    own_gradients: bool = False
    # The choices that the transform made, in words.
    notes: list[str] = field(default_factory=list)

    def ignored_labels(self) -> dict[str, int]:
        """For each input of labels, the one that its loss ignores beside -100."""
        return {str(loss.get("labels")): loss.get("ignore_index", IGNORED_LABEL) for loss in self.evaluation.losses}

    def to_metadata(self) -> dict[str, str]:
        return encode_metadata(asdict(self))

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], source: object) -> "Signature":
        if METADATA_KEY not in metadata:
            raise Error(f"{source}: is not a training step. Make one from it with `ortclip transform`.")
        return typed(decode_metadata(metadata, source), cls, f"{source}: its metadata")


def typed(stored: Any, kind: type[_T], subject: str) -> _T:
    """A piece of metadata as `kind`, checked against the annotations. Unknown keys are left out."""
    try:
        return msgspec.convert(stored, kind)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise Error(f"{subject} is damaged ({first_line(error)}).") from error


def entries_of(path: PathLike) -> dict[str, Any]:
    """The metadata of a state file. Empty for any other file, and for none."""
    try:
        return decode_metadata(read_metadata(path), path)
    except Error:
        return {}


def encode_metadata(entries: Mapping[str, Any]) -> dict[str, str]:
    """One key, because safetensors orders several at random."""
    return {METADATA_KEY: json.dumps({"format": FORMAT_VERSION, **entries}, allow_nan=False)}


def decode_metadata(metadata: Mapping[str, str], source: object) -> dict[str, Any]:
    """Empty for a file that another program saved without metadata."""
    if METADATA_KEY not in metadata:
        return {}
    try:
        entries: dict[str, Any] = json.loads(metadata[METADATA_KEY])
        newer = entries["format"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Error(f"{source}: its metadata is damaged ({first_line(error)}).") from error
    if newer:
        raise Error(
            f"{source}: has format {entries['format']}, newer than this ortclip's {FORMAT_VERSION}. Upgrade it."
        )
    return migrated(entries)

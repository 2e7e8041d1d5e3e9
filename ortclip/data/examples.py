"""Rows that become arrays only when a batch is asked for, and what their readers know of the model."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

import msgspec
import numpy as np

from ortclip.data.model_files import ModelFiles
from ortclip.data.spool import EvenRows, RaggedRows
from ortclip.errors import Error, first_line, listing
from ortclip.files import Array
from ortclip.runtime.batch import Input, as_array

Batch: TypeAlias = dict[str, Array]

DECODER_INPUT = "decoder_input_ids"


class Tuning(msgspec.Struct, omit_defaults=True):
    """What a tuned model records, so that its data is read as it was in training."""

    kind: str | None = None
    loss: str | None = None
    loss_settings: dict[str, Any] = {}
    # Some of the `DataOptions`.
    reading: dict[str, Any] = {}


@dataclass(frozen=True)
class ModelSpec:
    """The model that the examples are for."""

    # Without the labels, whose input is named next.
    inputs: Mapping[str, Input]
    labels: str = "labels"
    beside: ModelFiles = field(default_factory=ModelFiles)
    # The loss, if it is chosen already.
    loss: str | None = None
    # How many values it gives for each row. None if it gives a sequence, an image or hidden units.
    width: int | None = None
    # Whether its output is hidden units, which stand for no classes.
    gives_features: bool = False
    # Whether it has sentence-transformers' output of pooled embeddings, or gives only such.
    is_pooled: bool = False
    # The names of those values, if it has any.
    classes: Sequence[str] = ()
    # The columns that each input took when the model was last tuned.
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Whether a new head may still replace them.
    takes_head: bool = True
    # Whether it continues a text.
    is_decoder: bool = False
    # How many values it gives for each token or frame, unless those are hidden units.
    token_width: int | None = None
    # What it does as it is: one of the kinds of `Task`.
    kind: str = "amounts"
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def has_encoder(self) -> bool:
        """Whether it is an encoder with its decoder."""
        return DECODER_INPUT in self.inputs

    @property
    def takes_images(self) -> bool:
        return any(len(x.dims or ()) == 4 for x in self.inputs.values())

    @property
    def takes_sound(self) -> bool:
        has_rate = "sampling_rate" in self.beside.settings("preprocessor_config.json")
        return has_rate or not self.inputs.keys().isdisjoint(("input_values", "input_features"))


class Examples(ABC):
    # The rows of a batch, unless the user or the model sets them.
    batch_size = 32
    # How many other threads prepare batches.
    workers = 1
    # With these, rows of like length share a batch.
    lengths: Array | None = None
    # Whether only rows of the same length may.
    is_unpadded = False
    # Whether its numbers may need more than the three digits of bfloat16.
    needs_float32 = False
    # The checksum that earlier releases took of the same data, if that was another.
    earlier_checksum: int | None = None

    def __init__(self) -> None:
        self.files: list[Path] = []
        # The choices that reading made, in words.
        self.notes: list[str] = []
        self.checksum = 0
        self._labels: dict[str, EvenRows | RaggedRows] = {}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def inputs(self, rows: Array) -> Batch:
        """It may hold arrays that the step does not take. Other threads call this."""

    def batch(self, rows: Array) -> Batch:
        return self.inputs(rows) | self.labels(rows)

    def labels(self, rows: Array) -> Batch:
        return {name: labels.take(rows) for name, labels in self._labels.items()}

    def held_out(self) -> Self:
        """The same rows, as they are batched to be measured."""
        return self

    def with_labels(self, name: str, labels: EvenRows | RaggedRows) -> Self:
        self._labels[name], both = labels, (self.checksum, self.earlier_checksum)
        self.checksum, self.earlier_checksum = (zlib.crc32(repr((x, labels.checksum)).encode()) for x in both)
        return self


class Items(Examples):
    """A PyTorch Dataset of arrays. It is read in each epoch, so that its augmentations take effect."""

    def __init__(self, dataset: Any, model: ModelSpec) -> None:
        super().__init__()
        self._dataset, self._names = dataset, [*model.inputs, model.labels]
        if not len(dataset):
            raise Error("The data set has no rows.")

    def __len__(self) -> int:
        return len(self._dataset)

    def inputs(self, rows: Array) -> Batch:
        items = [self._named(self._dataset[row], row) for row in rows.tolist()]
        try:
            return {name: np.stack([as_array(name, item[name]) for item in items]) for name in items[0]}
        except (KeyError, ValueError) as error:
            raise Error(
                f"The items of the data set differ in their keys or shapes ({first_line(error)}). "
                "Pad them, or pass a DataLoader that does."
            ) from error

    def _named(self, item: Any, row: int) -> Mapping[str, Any]:
        if isinstance(item, Mapping):
            return item
        if not isinstance(item, tuple | list) or not 0 < len(item) <= len(self._names):
            raise Error(f"Item {row} must be a dict of {listing(self._names)}, or a tuple of them in this order.")
        return dict(zip(self._names, item, strict=False))

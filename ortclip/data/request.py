"""What data is read for, and what reading it has settled so far."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from ortclip.data.examples import ModelSpec
from ortclip.data.labels import Task, served_task
from ortclip.data.options import DataOptions
from ortclip.data.tokenizer import length_limit, load_tokenizer

Purpose = Literal["train", "evaluate", "predict"]


class Request:
    """To train, the labels decide the task. Otherwise the model does, and to predict, no label is read."""

    def __init__(
        self, model: ModelSpec, reading: DataOptions, arrays: Mapping[str, str], purpose: Purpose = "train"
    ) -> None:
        self.model, self.reading, self.arrays, self.purpose = model, reading, arrays, purpose
        # For a table of numbers, the columns of each input.
        self.columns: dict[str, list[str]] = {}
        # Labels are evaluated on hidden units through a new head, as training would start.
        is_open = purpose == "train" or (purpose == "evaluate" and model.gives_features and not model.tuning.kind)
        self.task: Task | None = None if is_open else served_task(model, reading.classes)
        # The options that have had an effect, of those that only some data has.
        self.used: set[str] = set()

    @cached_property
    def tokenizer(self) -> Any:
        self.used |= {"tokenizer", "max_length"}
        return load_tokenizer(self.model, self.reading)

    @cached_property
    def limit(self) -> int:
        return length_limit(self.model, self.reading.max_length, self.tokenizer.model_max_length)

"""Decides what a table or a folder holds, and reads it for a model."""

import itertools
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ortclip.data import texts
from ortclip.data.examples import Batch, Examples, ModelSpec
from ortclip.data.features import Features, choose_columns, numbers_of
from ortclip.data.labels import Task, find_task
from ortclip.data.numbers import Numbers, holds_lists, lists
from ortclip.data.options import DataOptions, data_extra
from ortclip.data.spool import EvenRows, RaggedRows
from ortclip.data.tables import ArrowTable, Column, Records, Table
from ortclip.data.tokens import Tokens, Vocabulary, length_limit, token_input
from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.format.signature import IGNORED_LABEL
from ortclip.runtime.batch import Input

_CHAT_COLUMNS = (["messages"], ["conversations"], ["prompt", "completion"])


class Reader:
    """The first data that it reads settles the task and the columns. Validation data then follows those."""

    def __init__(self, model: ModelSpec, reading: DataOptions, arrays: Mapping[str, str]) -> None:
        self._model, self._reading, self._arrays = model, reading, arrays
        # For a table of numbers, the columns of each input.
        self.columns: dict[str, list[str]] = {}
        self.task: Task | None = None

    def read(self, data: Any) -> Examples:
        path = Path(data) if isinstance(data, str | os.PathLike) else None
        try:
            if path is not None and path.is_dir() and not any(path.glob("[!.]*.parquet")):
                return self._images(path)
            table = self._open(data, path)
            examples = self._table(table)
        except Error as error:
            subject = str(path or "The data")
            raise Error(str(error) if str(error).startswith(subject) else f"{subject}: {error}") from error
        examples.files, examples.notes = table.files, [*table.notes, *examples.notes]
        return examples

    def _open(self, data: Any, path: Path | None) -> Table:
        if path is not None:
            with data_extra():
                from ortclip.data.table_files import open_table
            return open_table(path, self._reading)
        if isinstance(data, Mapping) and any(hasattr(part, "column_names") for part in data.values()):
            raise Error(f"has the splits {listing(data)}. Pass one of them.")
        is_mapped = hasattr(data, "column_names") and hasattr(data, "__len__")
        return ArrowTable(data) if is_mapped or hasattr(data, "columns") or isinstance(data, Mapping) else Records(data)

    def _images(self, folder: Path) -> Examples:
        with data_extra():
            from ortclip.data.image_processing import Pixels
            from ortclip.data.images import Images
        if self._reading.columns:
            raise Error(f"is a folder of images, so it has no columns {listing(self._reading.columns)}.")
        images = Images(folder, Pixels.for_model(self._model, self._reading))
        self.task = self.task or find_task([images.classes], self._model, self._reading.classes)
        labels = EvenRows(np.int64)
        if not self.task.classes:
            raise Error("has folders that are named like amounts. If they are classes, give --loss cross_entropy.")
        labels.extend(self.task.indices(images.classes))
        return _Labelled(images, self._model.labels, labels)

    def _table(self, table: Table) -> Examples:
        model, reading = self._model, self._reading
        for name in reading.columns:
            table.named(name)
        named = reading.label or self._arrays.get(model.labels)
        label = table.named(named) if named else table.find(model.labels) or table.find("label")
        tokens = None if reading.features else token_input(model)
        if (reading.text or reading.messages) and tokens is None:
            raise Error(f"holds text, but none of the model's inputs {listing(model.inputs)} takes tokens.")
        if tokens is None or not (reading.text or reading.messages or tokens == "input_ids"):
            self.columns = self.columns or choose_columns(
                table, model, reading.features, _needed(table, label), self._arrays
            )
            used = [*itertools.chain(*self.columns.values()), _needed(table, label)]
            numbers = Numbers(table, list(dict.fromkeys(used)), reading.decimal)
            return self._labelled(Features(table, self.columns, model, numbers), table, label, numbers)
        if not (reading.text or reading.messages) and (ready := table.find(self._arrays.get(tokens, tokens))):
            return self._ready_tokens(table, ready, label)
        if chat := self._chat_columns(table):
            return self._chats(table, chat, label)
        return self._texts(table, reading.text or _text_column(table, label), label)

    def _chat_columns(self, table: Table) -> Sequence[str]:
        if self._reading.messages or self._reading.text:
            return [self._reading.messages] if self._reading.messages else []
        return next((names for names in _CHAT_COLUMNS if all(map(table.find, names))), [])

    def _chats(self, table: Table, names: Sequence[str], label: str | None) -> Examples:
        with data_extra():
            from ortclip.data.chats import encoded_chats
        if label is not None and self._reading.label:
            raise Error("holds chats, whose labels are the assistant's turns. Leave --label out.")
        self.task = self.task or Task("causal_lm", notes=["The loss is on the assistant's turns only."])
        return self._tokens(encoded_chats(table, names, self._vocabulary), replace(self._model, is_decoder=True))

    def _texts(self, table: Table, names: Sequence[str], label: str | None) -> Examples:
        model = self._model
        if label in [table.named(name) for name in names]:
            raise Error(f"cannot have {label!r} both as the label and as the text.")
        if model.loss == "contrastive":
            if len(names) != 2:
                raise Error("needs a pair of texts for the loss 'contrastive'. Give --text twice.")
            self.task = Task(model.loss)
            return self._tokens(texts.encoded_apart(table, names, self._vocabulary), model, paired=True)
        if model.loss == "causal_lm" or (label is None and model.is_decoder):
            if len(names) != 1:
                raise Error("has two texts for a language model. Join them, or call them prompt and completion.")
            self.task = Task("causal_lm")
            return self._tokens(
                texts.continued_texts(table, names[0], self._vocabulary), replace(model, is_decoder=True)
            )
        _needed(table, label)
        return self._labelled(self._tokens(texts.encoded_texts(table, names, self._vocabulary), model), table, label)

    def _ready_tokens(self, table: Table, name: str, label: str | None) -> Examples:
        model, limit = self._model, length_limit(self._model, self._reading.max_length, {})
        padding = model.beside.settings("config.json").get("pad_token_id")
        padding = padding if isinstance(padding, int) and padding > 0 else 0
        if (label is None and model.is_decoder) or holds_lists(table.first(_needed(table, label))):
            self.task = Task("causal_lm" if model.is_decoder else None)
            return Tokens(texts.ready_tokens(table, name, label or name, limit), model, padding, limit)
        return self._labelled(Tokens(texts.ready_tokens(table, name, None, limit), model, padding, limit), table, label)

    def _tokens(self, pieces: Any, model: ModelSpec, *, paired: bool = False) -> Tokens:
        return Tokens(pieces, model, self._vocabulary.padding, self._vocabulary.limit, paired=paired)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._model, self._reading)

    def _labelled(
        self, examples: Examples, table: Table, label: str | None, numbers: Numbers | None = None
    ) -> Examples:
        name, model = _needed(table, label), self._model
        _refuse_lists_of_names(table.first(name))
        if not self._reading.classes and _holds_numbers_in_lists(table.first(name)):
            self.task = self.task or Task(model.loss or "mse")
        self.task = self.task or find_task((piece for (piece,) in table.read([name])), model, self._reading.classes)
        labels: EvenRows | RaggedRows
        if self.task.classes:
            labels = EvenRows(np.int64)
            for (column,) in table.read([name]):
                labels.extend(self.task.indices(column))
        elif self.task.loss in ("cross_entropy", "ctc"):
            labels = RaggedRows(np.int64, IGNORED_LABEL)
            for (column,) in table.read([name]):
                labels.extend([row.ravel() for row in lists(column, np.dtype(np.int64))])
        else:
            anything = Input(model.labels, np.dtype(np.float32), None, holds_labels=False, classes=None)
            labels = numbers_of(table, [name], anything, numbers or Numbers(table, [name], self._reading.decimal))
        return _Labelled(examples, model.labels, labels)


class _Labelled(Examples):
    def __init__(self, inputs: Examples, name: str, labels: EvenRows | RaggedRows) -> None:
        self._inputs, self._name, self._labels = inputs, name, labels
        self.files, self.notes, self.lengths = inputs.files, inputs.notes, inputs.lengths
        self.batch_size, self.workers = inputs.batch_size, inputs.workers
        self.checksum = zlib.crc32(repr((inputs.checksum, labels.checksum)).encode())

    def __len__(self) -> int:
        return len(self._inputs)

    def batch(self, rows: Array) -> Batch:
        return self._inputs.batch(rows) | {self._name: self._labels.take(rows)}


def _refuse_lists_of_names(column: Column) -> None:
    """Each combination would become a class."""
    column.require(
        [not re.match(r"""\s*\[\s*["']""", str(cell)) for cell in column.cells.to_pylist()],
        "For several classes in a row, write a list of 0 or 1 for each class, and give --loss bce_with_logits "
        "and --head with their number.",
    )


def _holds_numbers_in_lists(column: Column) -> bool:
    """A class may be written [like this]."""
    return holds_lists(column) and not any(
        c.isalpha() and c not in "eE" for c in str(column.cells.drop_null()[0].as_py())
    )


def _needed(table: Table, label: str | None) -> str:
    if label is None:
        raise Error(f"needs --label, to name the column that is to be predicted. It has {listing(table.columns, 40)}.")
    return label


def _text_column(table: Table, label: str | None) -> list[str]:
    others = [column for column in table.columns if column != label]
    if name := table.find("text") or (others[0] if len(others) == 1 else None):
        return [name]
    raise Error(f"needs --text, to name the column that the model reads. It has {listing(table.columns, 40)}.")

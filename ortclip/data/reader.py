"""Decides what a table or a folder holds, and reads it for a model."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ortclip.data import texts
from ortclip.data.chats import encoded_chats
from ortclip.data.examples import Examples, ModelSpec
from ortclip.data.features import Features, choose_columns, numbers_of
from ortclip.data.images import Images
from ortclip.data.kinds import naming, split_of
from ortclip.data.labels import SEVERAL_CLASSES, Task, find_task, task_of_tokens
from ortclip.data.numbers import Numbers, holds_lists, lists
from ortclip.data.options import LOSS_MASK, DataOptions
from ortclip.data.sentence_transformers import prompts_of
from ortclip.data.spool import EvenRows, RaggedRows
from ortclip.data.table_files import open_table
from ortclip.data.tables import LETTER, Column, Table, folded, is_text, table_in_memory
from ortclip.data.tokenizer import length_limit, load_tokenizer, token_input
from ortclip.data.tokens import Encoded, Tokens
from ortclip.errors import Error, listing
from ortclip.runtime.batch import Input

_CHAT_COLUMNS = (["messages"], ["conversations"], ["prompt", "completion"])
# The columns that other trainers would learn from, beside chats and beside pairs.
_OF_CHATS = re.compile("labels?|weights?|chosen|rejected|documents|chat_template_kwargs|functions")
_OF_PAIRS = re.compile(r"labels?|scores?|(hard_)?neg(ative)?s?(_?\d+)?")
_OPTIONS_OF = {Tokens: ("tokenizer", "max_length"), Images: ("image_size", "image_mean", "image_std")}


class Reader:
    """The first data that it reads settles the task and the columns. Validation data then follows those."""

    def __init__(self, model: ModelSpec, reading: DataOptions, arrays: Mapping[str, str]) -> None:
        self._model, self._reading, self._arrays = model, reading, arrays
        # For a table of numbers, the columns of each input.
        self.columns: dict[str, list[str]] = {}
        self.task: Task | None = None
        # The columns that must not go unread.
        self._refused = [LOSS_MASK]

    def read(self, data: Any) -> Examples:
        path, table = Path(data) if isinstance(data, str | os.PathLike) else None, None
        with naming(data):
            if path is not None and path.is_dir() and not any(path.glob("[!.]*.parquet")):
                examples = self._images(path)
            else:
                table = table_in_memory(data) if path is None else open_table(path, self._reading)
                examples = self._table(table)
                self._account_for_columns(table)
                examples.files, examples.notes = table.files, [*table.notes, *examples.notes]
            if self._reading.classes and not (self.task and self.task.classes):
                raise Error("has no labels that are classes, so --class cannot apply.")
        idle = [name for kind, names in _OPTIONS_OF.items() if not isinstance(examples, kind) for name in names]
        idle += ["separator", "encoding", "decimal"] if table is None else table.idle_options
        if idle := [name for name in idle if getattr(self._reading, name)]:
            examples.notes.append(f"The options {listing(idle)} do not apply to this data.")
        return examples

    def _account_for_columns(self, table: Table) -> None:
        """Names those that were not read, and refuses them where they bear on what is learnt."""
        label = table.named(self._reading.label) if self._reading.label else None
        for name in (unread := list(table.unread)):
            if name == label or any(pattern.fullmatch(folded(name)) for pattern in self._refused):
                raise Error(f"has the column {name!r}, which this run's loss cannot use. To do without it, remove it.")
            if folded(name) in ("split", "set", "subset", "partition") and is_text(next(table.column(name)).cells):
                splits = {split_of(str(x)) for own in table.column(name) for x in own.cells.unique().to_pylist()}
                if len(splits - {None}) > 1:
                    raise Error(f"holds several splits, by its column {name!r}. Save each in a file of its own.")
        table.notes += [f"These columns are not used: {listing(unread, most=40)}."] if unread else []

    def _images(self, folder: Path) -> Examples:
        images = Images(folder, self._model, self._reading)
        self.task = self.task or find_task(lambda: [images.classes], self._model, self._reading.classes)
        if not self.task.classes:
            raise Error("has folders that are named like amounts. If they are classes, give --loss cross_entropy.")
        (labels := EvenRows(np.int64)).extend(self.task.indices(images.classes))
        return images.with_labels(self._model.labels, labels)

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
            label = _needed(table, label)
            self.columns = self.columns or choose_columns(table, model, reading.features, label, self._arrays)
            numbers = Numbers(
                table, list(dict.fromkeys([*itertools.chain(*self.columns.values()), label])), reading.decimal
            )
            return self._labelled(Features(table, self.columns, model, numbers), table, label, numbers)
        if not (reading.text or reading.messages) and (ready := table.find(self._arrays.get(tokens, tokens))):
            return self._ready_tokens(table, ready, label)
        usual = (names for names in _CHAT_COLUMNS if not reading.text and all(map(table.find, names)))
        if chat := [reading.messages] if reading.messages else next(usual, None):
            self.task = Task("causal_lm", notes=["The loss is on the assistant's turns only."])
            self._refused.append(_OF_CHATS)
            return self._tokens(encoded_chats(table, chat, self._tokenizer, self._limit))
        return self._texts(table, reading.text or _text_column(table, label), label)

    def _texts(self, table: Table, names: Sequence[str], label: str | None) -> Examples:
        model, (prompt, *prompts) = self._model, prompts_of(self._model.beside)
        if label in [table.named(name) for name in names]:
            raise Error(f"cannot have {label!r} both as the label and as the text.")
        if model.loss == "contrastive":
            if len(names) != 2:
                raise Error("needs a pair of texts for the loss 'contrastive'. Give --text twice.")
            self.task = Task(model.loss)
            self._refused.append(_OF_PAIRS)
            return self._tokens(texts.encoded_apart(table, names, self._tokenizer, self._limit, prompts))
        if model.loss == "causal_lm" or (label is None and model.is_decoder):
            if len(names) != 1:
                raise Error("has two texts for a language model. Join them, or call them prompt and completion.")
            self.task = Task("causal_lm")
            return self._tokens(texts.continued_texts(table, names[0], self._tokenizer, self._limit))
        label = _needed(table, label)
        pieces = texts.encoded_texts(table, names, self._tokenizer, self._limit, prompt)
        return self._labelled(self._tokens(pieces), table, label)

    def _ready_tokens(self, table: Table, name: str, label: str | None) -> Examples:
        model, limit = self._model, length_limit(self._model, self._reading.max_length, None)
        tokenizer = self._tokenizer if self._reading.tokenizer or model.beside.file("tokenizer.json") else None
        continues = label is None and model.is_decoder
        label = name if continues else _needed(table, label)
        is_per_token = holds_lists(next(table.column(label)))
        pieces = texts.ready_tokens(table, name, label if is_per_token else None, limit, model.inputs)
        tokens = Tokens(pieces, model, tokenizer, limit)
        if not is_per_token:
            return self._labelled(tokens, table, label)
        classes = self._reading.classes or table.classes.get(label, ())
        self.task = self.task or (
            Task("causal_lm") if continues else task_of_tokens(tokens.largest_label, model, classes)
        )
        return tokens

    def _tokens(self, pieces: Iterable[Sequence[Encoded]]) -> Tokens:
        loss = self.task and self.task.loss
        model = replace(self._model, is_decoder=True) if loss == "causal_lm" else self._model
        return Tokens(pieces, model, self._tokenizer, self._limit, paired=loss == "contrastive")

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._model, self._reading)

    @cached_property
    def _limit(self) -> int:
        return length_limit(self._model, self._reading.max_length, self._tokenizer.model_max_length)

    def _labelled(self, examples: Examples, table: Table, name: str, numbers: Numbers | None = None) -> Examples:
        model, classes = self._model, self._reading.classes
        if _holds_numbers_in_lists(next(table.column(name))) and not classes:
            if name in table.classes and model.loss is None:
                raise Error(f"has lists of classes in its column {name!r}. {SEVERAL_CLASSES}")
            self.task = self.task or Task(model.loss or "mse")
        pieces = partial(table.column, name)
        self.task = self.task or find_task(
            pieces, model, classes or table.classes.get(name, ()), in_order=bool(classes)
        )
        labels: EvenRows | RaggedRows
        if self.task.classes:
            labels = EvenRows(np.int64)
            for column in pieces():
                labels.extend(self.task.indices(column))
        elif self.task.loss in ("cross_entropy", "ctc"):
            labels = RaggedRows(np.int64)
            for column in pieces():
                labels.extend([row.ravel() for row in lists(column, np.dtype(np.int64))])
        else:
            anything = Input(model.labels, np.dtype(np.float32), None, holds_labels=False, classes=None)
            labels = numbers_of(table, [name], anything, numbers or Numbers(table, [name], self._reading.decimal))
        return examples.with_labels(model.labels, labels)


def _holds_numbers_in_lists(column: Column) -> bool:
    """A class may be written [like this]. Lists of names are refused, since each combination would become a class."""
    column.require([not re.match(r"""\s*\[\s*["']""", str(x)) for x in column.cells.to_pylist()], SEVERAL_CLASSES)
    return holds_lists(column) and not LETTER.search(str(column.cells.drop_null()[0].as_py()))


def _needed(table: Table, label: str | None) -> str:
    if label is None:
        raise table.lacking("needs --label, to name the column that is to be predicted")
    return label


def _text_column(table: Table, label: str | None) -> list[str]:
    """The only line above a column of texts may well be the first of them."""
    others = [column for column in table.columns if column != label and (table.columns[1:] or " " not in column)]
    if name := table.find("text") or (others[0] if len(others) == 1 else None):
        return [name]
    raise table.lacking("needs --text, to name the column that the model reads")

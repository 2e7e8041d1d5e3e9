"""Decides what a table or a folder holds, and reads it for a model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ortclip.data import formats
from ortclip.data.examples import Examples
from ortclip.data.kinds import is_media, naming, split_of
from ortclip.data.media import Folder
from ortclip.data.options import COLUMN_OPTIONS, IMAGE_OPTIONS, LOSS_MASK
from ortclip.data.request import Request
from ortclip.data.table_files import open_table
from ortclip.data.tables import Table, folded, is_text, table_in_memory
from ortclip.errors import Error, listing

# The first that fits a table reads it.
FORMATS = (
    formats.Sound,
    formats.Pictures,
    formats.NumberTable,
    formats.ReadyTokens,
    formats.Chats,
    formats.TaggedWords,
    formats.Embedded,
    formats.Continued,
    formats.Texts,
)


class Reader(Request):
    """The first data that it reads settles the task and the columns. Validation data then follows those."""

    def read(self, data: Any) -> Examples:
        with naming(data):
            table = self._opened(data)
            if self.purpose != "train":
                self._follow(self.model.tuning.reading, table)
            for name in self.reading.columns:
                table.named(name)
            found = next(own for kind in FORMATS if (own := kind(self, table)).fits())
            examples = found.read()
            self._account_for_columns(table, found)
            if self.reading.classes and not (self.task and self.task.classes):
                raise Error("has no labels that are classes, so --class cannot apply.")
        examples.files, examples.notes = [*table.files, *examples.files], [*table.notes, *examples.notes]
        idle = [name for name in ("tokenizer", "max_length", "language", *IMAGE_OPTIONS) if name not in self.used]
        if idle := [name for name in (*idle, *table.idle_options) if getattr(self.reading, name)]:
            examples.notes.append(f"The options {listing(idle)} do not apply to this data.")
        return examples

    def _opened(self, data: Any) -> Table:
        if not isinstance(data, str | os.PathLike):
            return table_in_memory(data)
        if is_media(path := Path(data)):
            return Folder(path, self.reading, of_sound=self.model.takes_sound, has_classes=self.purpose != "predict")
        return open_table(path, self.reading)

    def _follow(self, recorded: Mapping[str, Any], table: Table) -> None:
        """Takes the options that the model was tuned with, where none are given and the table has those columns."""
        chosen = {name: value for name, value in recorded.items() if getattr(self.reading, name, True) in (None, ())}
        embeds_one = self.purpose == "predict" and self.model.kind == "embeddings"
        if embeds_one or self.reading.features or any(getattr(self.reading, name) for name in COLUMN_OPTIONS):
            chosen = {name: value for name, value in chosen.items() if name not in COLUMN_OPTIONS}
        for name, value in chosen.items():
            own = replace(self.reading, **{name: value})
            self.reading = own if all(map(table.find, own.columns)) else self.reading

    def _account_for_columns(self, table: Table, found: formats.Format) -> None:
        """Names those that were not read, and refuses them where they bear on what is learnt."""
        label = table.named(self.reading.label) if self.reading.label else None
        unread = list(table.unread)
        for name in unread if self.purpose != "predict" else ():
            if name == label or any(x.fullmatch(folded(name)) for x in (LOSS_MASK, *found.refused)):
                raise Error(
                    f"has the column {name!r}, which this run's loss cannot use. {found.remedy}"
                    "To do without it, remove it."
                )
            if folded(name) in ("split", "set", "subset", "partition") and is_text(next(table.column(name)).cells):
                splits = {split_of(str(x)) for own in table.column(name) for x in own.cells.unique().to_pylist()}
                if len(splits - {None}) > 1:
                    raise Error(f"holds several splits, by its column {name!r}. Save each in a file of its own.")
        table.notes += [f"These columns are not used: {listing(unread, most=40)}."] if unread else []

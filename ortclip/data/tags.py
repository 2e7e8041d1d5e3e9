"""Cells that list names: the words of a text with a tag for each, or the several classes of a row."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ortclip.data.conll import ENTITY_TAG
from ortclip.data.examples import ModelSpec
from ortclip.data.labels import Task, find_task
from ortclip.data.numbers import holds_lists
from ortclip.data.options import DataOptions
from ortclip.data.request import Request
from ortclip.data.spool import EvenRows
from ortclip.data.tables import LETTER, Column, Table
from ortclip.data.tokens import Encoded
from ortclip.errors import Error
from ortclip.format.signature import IGNORED_LABEL

_NAMES = re.compile(r"""\s*\[\s*["'].*["']\s*\]\s*""", re.DOTALL)
_LIST = re.compile(r"""\s*\[\s*(["'].*["']|[-\d,\s]*)\s*\]\s*""", re.DOTALL)
_SEPARATORS = "[,;|]"


def holds_names(column: Column) -> bool:
    return bool(_NAMES.fullmatch(_first(column)))


def holds_numbers(column: Column) -> bool:
    """In lists. A class may be written [like this]."""
    return (first := _first(column)).lstrip()[:1] == "[" and not (_NAMES.fullmatch(first) or LETTER.search(first))


def holds_entities(column: Column) -> bool:
    """Such tags show that a plain text is words, and that they are no classes of the whole row."""
    rows = [re.findall(r"[^\s,'\"[\]]+", str(cell)) for cell in column.cells.drop_null().to_pylist()]
    return all(ENTITY_TAG.fullmatch(x) for row in rows for x in row) and any("O" in row and row[1:] for row in rows)


def _first(column: Column) -> str:
    return str(next((x for x in column.cells.to_pylist() if x and x != "[]"), ""))


def _items(column: Column, separators: str | None) -> list[list[Any]]:
    """Each cell as a list: of JSON, as Python prints it, or of a text split at `separators` or else at spaces."""
    column.require_filled()
    rows = column.objects() if column.is_nested else column.texts().to_pylist()
    for index, cell in enumerate(rows):
        if isinstance(cell, str) and _LIST.fullmatch(cell):
            rows[index] = _parsed(column, index, cell.strip())
        elif isinstance(cell, str):
            rows[index] = [x.strip() for x in re.split(separators or r"\s", cell) if x.strip()]
    fits = [isinstance(row, list) and all(isinstance(x, str | int) for x in row) for row in rows]
    column.require(fits, "That is no list of texts or of whole numbers.")
    return rows


def _parsed(column: Column, index: int, cell: str) -> Any:
    with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        if repr(items := ast.literal_eval(cell)) == cell:  # NumPy prints no commas, so that its texts would be joined
            return items
    return Column(column.name, column.cells[index : index + 1], column.rows[index:]).objects()[0]


def _flat(table: Table, column: Column, rows: Sequence[Sequence[Any]]) -> Column:
    """A cell for each item, with the number of its row."""
    items = [x for row in rows for x in row]
    are_numbered = column.name in table.classes and all(isinstance(x, int) for x in items)
    cells = pa.array(items, pa.int64()) if are_numbered else pa.array(map(str, items), pa.large_string())
    return table.checked(column.name, cells, np.repeat(column.rows, list(map(len, rows))))


def flattened(table: Table, name: str, separators: str | None) -> Iterator[Column]:
    return (_flat(table, column, _items(column, separators)) for column in table.column(name))


def task_of_tags(
    pieces: Callable[[], Iterable[Column]], model: ModelSpec, reading: DataOptions, stored: Sequence[str] | None
) -> Task:
    if model.width and model.takes_head:
        raise Error("has tags on words, but the model pools its tokens. Name a tensor of tokens with --head-on.")
    per_token = replace(model, width=model.width or model.token_width, loss=model.loss or "cross_entropy")
    task = find_task(pieces, per_token, reading.classes or stored or (), in_order=bool(reading.classes))
    return replace(task, kind="tags", is_numbered=task.is_numbered or bool(reading.classes))


def encoded_words(table: Table, name: str, label: str | None, request: Request) -> Iterator[list[Encoded]]:
    """A word's tag is on its first token, and the others have none."""
    tokenizer, limit, task = request.tokenizer, request.limit, request.task
    if not tokenizer.is_fast:
        raise Error("has words to tag, which needs a tokenizer.json to align them.")
    # A byte-level tokenizer needs the space before each word, which others add themselves.
    joined = tokenizer.decode(tokenizer(["a", "b"], is_split_into_words=True, add_special_tokens=False)["input_ids"])
    space = " " if joined == "ab" else ""
    for column, *tagged in table.read([name, *filter(None, [label])]):
        texts = [[f"{space}{word}" for word in row] for row in _items(column, None)]
        column.require(list(map(bool, texts)), "That has no words.")
        classes = [np.zeros(len(words), int) for words in texts]
        if tagged and task:
            tags = _items(tagged[0], None)
            fits = [len(own) == len(words) for own, words in zip(tags, texts, strict=True)]
            tagged[0].require(fits, f"It must have one tag for each word of {column.name!r}.")
            classes = np.split(task.indices(_flat(table, tagged[0], tags)), np.cumsum(list(map(len, tags)))[:-1])
        rows = [_aligned(words, own, tokenizer) for words, own in zip(texts, classes, strict=True)]
        problem = f"That is more than {limit:,} tokens, and no word may be cut. Split it, or raise --max-length."
        column.require([len(row.ids) <= limit for row in rows], problem)
        yield rows if tagged else [replace(row, labels=None) for row in rows]


def _aligned(words: list[str], classes: Any, tokenizer: Any) -> Encoded:
    encode = partial(tokenizer, is_split_into_words=True, verbose=False)
    if len(seen := set((tokens := encode(words)).word_ids()) - {None}) < len(words):  # as of a zero-width space
        tokens = encode([word if index in seen else tokenizer.unk_token or "?" for index, word in enumerate(words)])
    owners = np.array([-1 if word is None else word for word in tokens.word_ids()])
    starts = (owners >= 0) & (owners != np.append(-1, owners[:-1]))
    return Encoded(tokens["input_ids"], labels=np.where(starts, classes[owners], IGNORED_LABEL), starts=starts)


def are_several(table: Table, name: str, request: Request) -> bool:
    """Whether a row may have several classes. In a plain text, only the loss tells that a comma separates them."""
    if request.task is not None:
        return request.task.kind == "multi_label"
    first = next(table.column(name))
    if holds_names(first) or (name in table.classes and holds_lists(first)):
        return True
    cells = (str(x) for column in table.column(name) for x in column.cells.unique().to_pylist())
    return request.model.loss == "bce_with_logits" and any(re.search(rf"\D{_SEPARATORS}", x) for x in cells)


def multi_hot(table: Table, name: str, request: Request) -> EvenRows:
    """Also settles the request's task."""
    model, named = request.model, request.reading.classes
    if request.task is None:
        if model.loss not in (None, "bce_with_logits"):
            raise Error(f"has several classes in a row, which the loss {model.loss!r} cannot take.")
        pieces, as_classes = partial(flattened, table, name, _SEPARATORS), replace(model, loss="cross_entropy")
        task = find_task(pieces, as_classes, named or table.classes.get(name, ()), in_order=bool(named))
        notes = [*task.notes, "A row may have any number of them."]
        request.task = replace(task, loss="bce_with_logits", notes=notes, kind="multi_label")
    labels = EvenRows(np.float32)
    for column in table.column(name):
        rows = _items(column, _SEPARATORS)
        marks = np.zeros((len(rows), len(request.task.classes)), np.float32)
        marks[
            np.repeat(np.arange(len(rows)), list(map(len, rows))), request.task.indices(_flat(table, column, rows))
        ] = 1
        labels.extend(marks)
    return labels

"""Columns of text, or of ready tokens, as sequences."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from ortclip.data.numbers import lists
from ortclip.data.tables import Column, Table
from ortclip.data.tokens import Encoded, Vocabulary
from ortclip.errors import Error

# A token's record in the tokenizer is some hundred bytes.
_TEXTS_AT_ONCE = 256


def encoded_texts(table: Table, names: Sequence[str], vocabulary: Vocabulary) -> Iterator[list[Encoded]]:
    """One text or a pair in each row, with the model's special tokens."""
    for piece in table.read(names):
        yield _encoded(list(zip(*map(_strings, piece), strict=True)), vocabulary, piece[0])


def encoded_apart(table: Table, names: Sequence[str], vocabulary: Vocabulary) -> Iterator[list[Encoded]]:
    """Each text of a pair as a sequence of its own."""
    for piece in table.read(names):
        sides = [_encoded([(text,) for text in _strings(column)], vocabulary, column) for column in piece]
        yield [encoded for pair in zip(*sides, strict=True) for encoded in pair]


def continued_texts(table: Table, name: str, vocabulary: Vocabulary) -> Iterator[list[Encoded]]:
    """For a language model: each token is a label, and a whole text ends in the token that stops generation."""
    end = vocabulary.id_of("eos_token")
    for piece in encoded_texts(table, [name], vocabulary):
        is_open = [end is not None and len(row.ids) < vocabulary.limit and row.ids[-1] != end for row in piece]
        ended = [[*row.ids, end or 0] if adds else row.ids for row, adds in zip(piece, is_open, strict=True)]
        yield [Encoded(ids, labels=ids, cut=row.cut) for ids, row in zip(ended, piece, strict=True)]


def ready_tokens(table: Table, name: str, labels: str | None, limit: int) -> Iterator[list[Encoded]]:
    """`labels` is a column with one for each token. Padding that the rows have already is taken off."""
    fields = {
        "ids": name,
        "labels": labels,
        "types": table.find("token_type_ids"),
        "mask": table.find("attention_mask"),
    }
    present = {field: column for field, column in fields.items() if column is not None}
    for piece in table.read(list(present.values())):
        columns = [lists(column, np.dtype(np.int32)) for column in piece]
        for column, arrays in zip(piece, columns, strict=True):
            fits = [x.ndim == 1 and 0 < len(x) == len(ids) for x, ids in zip(arrays, columns[0], strict=True)]
            column.require(fits, f"It must be a list with one number for each token of {name!r}.")
        rows = [dict(zip(present, arrays, strict=True)) for arrays in zip(*columns, strict=True)]
        kept = [row.pop("mask", np.ones_like(row["ids"])) != 0 for row in rows]
        yield [
            Encoded(**{field: x[real][:limit] for field, x in row.items()}, cut=bool(real.sum() > limit))
            for row, real in zip(rows, kept, strict=True)
        ]


def _strings(column: Column) -> list[str]:
    column.require_filled()
    strings: list[str] = pc.utf8_trim_whitespace(column.texts()).to_pylist()
    return strings


def _encoded(rows: Sequence[tuple[str, ...]], vocabulary: Vocabulary, column: Column) -> list[Encoded]:
    tokenizer, results = vocabulary.tokenizer, []
    for start in range(0, len(rows), _TEXTS_AT_ONCE):
        some = rows[start : start + _TEXTS_AT_ONCE]
        for row, whole in zip(some, tokenizer.encode_batch([r if len(r) > 1 else r[0] for r in some]), strict=True):
            is_long = len(whole) > vocabulary.limit
            ids, types = (
                _cut(whole.ids, whole.type_ids, whole.sequence_ids, vocabulary.limit)
                if is_long
                else (whole.ids, whole.type_ids)
            )
            results.append(Encoded(ids, types if len(row) > 1 else None, cut=is_long))
    column.require([len(row.ids) > 0 for row in results], "The tokenizer makes no token of that.")
    return results


def _cut(ids: list[int], types: list[int], texts: list[int | None], limit: int) -> tuple[list[int], list[int]]:
    """Takes tokens off the end of the longer text, and keeps the special ones.

    The tokenizer's own truncation also builds every pairing of the pieces that it cuts off.
    """
    room, lengths = limit - texts.count(None), [texts.count(0), texts.count(1)]
    if room < 2:
        raise Error(f"has no room for text in {limit} tokens. Raise --max-length.")
    shorter = int(lengths[1] < lengths[0])
    lengths[shorter] = min(lengths[shorter], room // 2)
    lengths[1 - shorter] = room - lengths[shorter]
    starts: dict[int, int] = {text: texts.index(text) for text in (0, 1) if text in texts}
    kept = [place for place, text in enumerate(texts) if text is None or place - starts[text] < lengths[text]]
    return [ids[place] for place in kept], [types[place] for place in kept]

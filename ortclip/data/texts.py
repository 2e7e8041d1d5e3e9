"""Columns of text, or of ready tokens, as sequences."""

import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from ortclip.data.numbers import lists
from ortclip.data.options import LOSS_MASK
from ortclip.data.tables import Column, Table, folded
from ortclip.data.tokens import Encoded
from ortclip.errors import Error, listing
from ortclip.format.signature import IGNORED_LABEL

# A chat in JSON, or as Python prints it.
CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
# A token's record in the tokenizer is some hundred bytes.
_CHARACTERS_AT_ONCE = 2**18


def encoded_texts(
    table: Table, names: Sequence[str], tokenizer: Any, limit: int, prompt: str
) -> Iterator[list[Encoded]]:
    """One text or a pair in each row, with the model's special tokens."""
    return (_encoded(piece, tokenizer, limit, prompt) for piece in table.read(names))


def encoded_apart(
    table: Table, names: Sequence[str], tokenizer: Any, limit: int, prompts: Sequence[str]
) -> Iterator[list[Encoded]]:
    """Each text of a row as a sequence of its own."""
    for piece in table.read(names):
        sides = [_encoded([column], tokenizer, limit, prompt) for column, prompt in zip(piece, prompts, strict=True)]
        yield [encoded for pair in zip(*sides, strict=True) for encoded in pair]


def continued_texts(table: Table, name: str, tokenizer: Any, limit: int) -> Iterator[list[Encoded]]:
    """For a language model: each token is a label, and a whole text ends in the token that stops generation."""
    end = tokenizer.eos_token_id
    for column in table.column(name):
        rows = []
        for row, text in zip(_encoded([column], tokenizer, limit), column.texts().to_pylist(), strict=True):
            is_open = end is not None and row.ids[-1] != end and not text.rstrip().endswith(tokenizer.eos_token)
            ids = [*row.ids, end] if is_open and len(row.ids) < limit else row.ids
            rows.append(Encoded(ids, labels=ids, cut=row.cut))
        yield rows


def prompts(table: Table, name: str, tokenizer: Any, limit: int) -> Iterator[list[Encoded]]:
    """For a language model to continue."""
    return (whole(column, _encoded([column], tokenizer, limit), limit) for column in table.column(name))


def whole(column: Column, prompts: list[Encoded], limit: int) -> list[Encoded]:
    column.require([not row.cut for row in prompts], f"That is more than {limit:,} tokens. Raise --max-length.")
    return prompts


def ready_tokens(
    table: Table, name: str, labels: str | None, limit: int, inputs: Container[str]
) -> Iterator[list[Encoded]]:
    """`labels` is a column with one for each token. Padding that the rows have already is taken off."""
    usual = {"types": "token_type_ids", "positions": "position_ids", "mask": "attention_mask"}
    fields = {"ids": name, "labels": labels} | {field: table.find(column) for field, column in usual.items()}
    if unfed := [x for x in ("token_type_ids", "position_ids") if table.find(x) and x not in inputs]:
        table.notes.append(f"The model has no input for the columns {listing(unfed)}, so they are not used.")
    masks = [column for column in table.columns if labels and LOSS_MASK.fullmatch(folded(column))]
    present = {field: column for field, column in fields.items() if column is not None} | {x: x for x in masks}
    for piece in table.read(list(present.values())):
        columns = [lists(column, np.dtype(np.int32)) for column in piece]
        for column, arrays in zip(piece, columns, strict=True):
            fits = [x.ndim == 1 and 0 < len(x) == len(ids) for x, ids in zip(arrays, columns[0], strict=True)]
            column.require(fits, f"It must be a list with one number for each token of {name!r}.")
            if column.name in masks:
                column.require([np.isin(x, (0, 1)).all() for x in arrays], "A token is learnt or not: write 1 or 0.")
        rows = [dict(zip(present, arrays, strict=True)) for arrays in zip(*columns, strict=True)]
        for row, mask in ((row, mask) for row in rows for mask in masks):
            row["labels"] = np.where(row.pop(mask), row["labels"], IGNORED_LABEL)
        kept = [row.pop("mask", np.ones_like(row["ids"])) != 0 for row in rows]
        piece[0].require([real.any() for real in kept], "All of that is padding.")
        yield [
            Encoded(**{field: x[real][:limit] for field, x in row.items()}, cut=bool(real.sum() > limit))
            for row, real in zip(rows, kept, strict=True)
        ]


def strings(column: Column) -> list[str]:
    column.require_filled()
    cells: list[str] = column.cells.to_pylist() if column.is_nested else column.texts().to_pylist()
    column.require([not CHAT.match(str(text)) for text in cells], "That is a chat. Name its column with --messages.")
    return column.texts().to_pylist() if column.is_nested else cells


def _encoded(columns: Sequence[Column], tokenizer: Any, limit: int, prompt: str = "") -> list[Encoded]:
    first, *second = map(strings, columns)
    sides, results = [[prompt + text for text in first], *second], []
    bos_id = tokenizer.bos_token_id
    count = 1 + _CHARACTERS_AT_ONCE // sum(max(map(len, side)) for side in sides)
    # A fast tokenizer that truncates also builds every pairing of the pieces that it cuts off.
    options = {"verbose": False} if tokenizer.is_fast else {"truncation": True, "max_length": limit}
    for start in range(0, len(first), count):
        some = tokenizer(*(side[start : start + count] for side in sides), return_token_type_ids=True, **options)
        for index, (ids, types) in enumerate(zip(some["input_ids"], some["token_type_ids"], strict=True)):
            # A text that was rendered from a chat has its BOS already.
            has_own = ids[:2] == [bos_id] * 2 and sides[0][start + index].startswith(tokenizer.bos_token)
            places = range(int(has_own), len(ids))
            is_long = len(places) > limit or (len(ids) == limit and not tokenizer.is_fast)
            kept = _kept(places, some.sequence_ids(index), limit, tokenizer) if len(places) > limit else places
            results.append(Encoded([ids[i] for i in kept], [types[i] for i in kept] if second else None, cut=is_long))
    columns[0].require([len(row.ids) > 0 for row in results], "The tokenizer makes no token of that.")
    return results


def _kept(places: range, owners: Sequence[int | None], limit: int, tokenizer: Any) -> list[int]:
    """The places that the truncation `longest_first` leaves. `owners` tells the text of each, or None if special."""
    special, *texts = ([place for place in places if owners[place] == owner] for owner in (None, 0, 1))
    if (room := limit - len(special)) < 2:
        raise Error(f"has no room for text in {limit} tokens. Raise --max-length.")
    shorter, longer = sorted((x[::-1] if tokenizer.truncation_side == "left" else x for x in texts), key=len)
    return sorted(special + shorter[: room // 2] + longer[: room - min(len(shorter), room // 2)])

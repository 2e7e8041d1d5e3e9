"""Answers rows in their order. Only rows of one shape share a batch, so that no padding can change an answer."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from ortclip.data.examples import Batch
from ortclip.iterables import grouped
from ortclip.runtime.batch import Input

_T = TypeVar("_T")
# Rows of one shape are looked for among this many.
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1024, 2**26


def in_order(
    rows: Iterable[Batch], answer: Callable[[Batch], Iterable[_T]], inputs: Mapping[str, Input], size: int
) -> Iterator[_T]:
    """Each of `rows` is a batch of one. A model of a fixed batch size gets its last row several times."""
    sizes = (x.dims[x.row_axis] for x in inputs.values() if x.dims)
    fixed = first if isinstance(first := next(sizes, None), int) else 0
    for stretch in _stretches(rows):
        answers: dict[int, _T] = {}
        for alike in grouped(stretch, lambda row: tuple(x.shape for x in stretch[row].values())).values():  # noqa: B023
            for start in range(0, len(alike), fixed or size):
                own = alike[start : start + (fixed or size)]
                fed = [stretch[row] for row in own + own[-1:] * (fixed - len(own))]
                batch = {
                    name: np.concatenate([row[name] for row in fed]) if x.ndim else x for name, x in fed[0].items()
                }
                answers.update(zip(own, answer(batch), strict=False))
        yield from (answers[row] for row in stretch)


def _stretches(rows: Iterable[Batch]) -> Iterator[dict[int, Batch]]:
    stretch, held = {}, 0
    for number, row in enumerate(rows):
        stretch[number], held = row, held + sum(x.nbytes for x in row.values())
        if len(stretch) == _ROWS_AT_ONCE or held > _BYTES_AT_ONCE:
            yield stretch
            stretch, held = {}, 0
    yield stretch

"""A data set on disk, as batches."""

from collections.abc import Iterator, Mapping

import numpy as np

from ortclip.errors import Error, listing
from ortclip.files import Array, PathLike
from ortclip.runtime.batch import Input, conformed
from ortclip.sources.weights import read_arrays


class Dataset:
    """One array for each input of a step, with a row per example. All of it is checked before training starts."""

    def __init__(self, path: PathLike, inputs: Mapping[str, Input]) -> None:
        arrays = read_arrays(path)
        if missing := [name for name in inputs if name not in arrays]:
            raise Error(f"{path}: has no array {listing(missing)}. It has {listing(arrays)}.")
        self._arrays = {name: conformed(arrays[name], _any_rows(wanted)) for name, wanted in inputs.items()}
        lengths = {name: len(array) for name, array in self._arrays.items()}
        if len(set(lengths.values())) != 1:
            raise Error(f"{path}: the arrays must have equally many rows, not {lengths}.")
        self.rows = next(iter(lengths.values()))

    def batches(self, size: int, random: np.random.Generator) -> Iterator[dict[str, Array]]:
        """One shuffled epoch. The last batch may be short."""
        order = random.permutation(self.rows)
        for start in range(0, self.rows, size):
            yield {name: array[order[start : start + size]] for name, array in self._arrays.items()}


def _any_rows(wanted: Input) -> Input:
    dims = wanted.dims and (None, *wanted.dims[1:])
    return Input(wanted.name, wanted.dtype, dims or (None,), wanted.holds_labels, wanted.classes)

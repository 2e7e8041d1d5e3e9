"""Data as epochs of batches: from arrays in memory or on disk, from examples, or from any iterable."""

import copy
import itertools
import math
import os
import warnings
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from ortclip.data.array_files import ArrayFiles, StoredArray
from ortclip.data.examples import Batch, Examples, Items, ModelSpec
from ortclip.data.kinds import is_dataset, naming
from ortclip.data.options import LOSS_MASK
from ortclip.errors import Error, listing, suggestion
from ortclip.files import Array, PathLike, as_path
from ortclip.runtime.batch import Input, as_array, check_finite, checked_batch, conformed, converted
from ortclip.runtime.ranks import Ranks

Data: TypeAlias = PathLike | Mapping[str, Any] | Iterable[Any] | Sized

_BATCHES_SORTED_TOGETHER = 32
_BUNDLE_BYTES = 2**16
_SCANNED_BYTES = 2**24


@dataclass(frozen=True)
class Batching:
    inputs: Mapping[str, Input]
    # The name of an input's array, where it is not the input's own.
    names: Mapping[str, str]
    ranks: Ranks
    # Rows in a batch, over all ranks.
    size: int | None
    seed: int
    shuffle: bool

    def pick(self, available: Iterable[str], *, names_others: bool = True) -> dict[str, str]:
        """The name of each input's array."""
        available = list(available)
        for name in self.names.keys() - self.inputs.keys():
            raise Error(f"The step has no input {name!r} to map an array to. {suggestion(name, self.inputs)}")
        derived = {name for name, x in self.inputs.items() if x.optional and name not in (*available, *self.names)}
        picked = {name: self.names.get(name, name) for name in self.inputs if name not in derived}
        if missing := [name for name in picked if picked[name] not in available]:
            raise Error(
                f"has no array {listing(picked[name] for name in missing)}. It has {listing(available)}. "
                f"Name the right one: --array {missing[0]}=NAME, or in Python arrays={{{missing[0]!r}: NAME}}."
            )
        if names_others and (others := [name for name in available if name not in picked.values()]):
            for name in (name for name in others if LOSS_MASK.fullmatch(str(name))):
                raise Error(f"has {name!r}, which the step cannot use. Set the labels that must not count to -100.")
            warnings.warn(
                f"The step has no input for the arrays {listing(others)}, so they are not used.", stacklevel=2
            )
        return picked


class Rows:
    """Examples, which it shuffles, shares among the ranks, and cuts into batches."""

    def __init__(self, examples: Examples, batching: Batching) -> None:
        self._examples, self._batching = examples, batching
        self.files, self.earlier_checksum = examples.files, examples.earlier_checksum
        picked = batching.pick(examples.batch(np.arange(1)), names_others=isinstance(examples, Items))
        self._wanted = {name: _rows_first(batching.inputs[name], key) for name, key in picked.items()}
        # A checkpoint has a checksum of the held-out rows' numbers, which for arrays are of 64 bits.
        is_narrow = len(examples) < 2**30 and not isinstance(examples, Arrays)
        self._rows = np.arange(len(examples), dtype=np.int32 if is_narrow else np.int64)
        self._share, self._fixed = self._rows_per_rank()
        checked_batch(self._batch(self._rows[: self._share]), batching.inputs)

    def __len__(self) -> int:
        return len(list(self._cut(0))) if self._examples.is_unpadded else -(-self._usable() // self._size)

    @property
    def identity(self) -> dict[str, Any]:
        """What the order of the batches depends on."""
        order = {"seed": self._batching.seed, "shuffle": self._batching.shuffle, "batch size": self._size}
        return order | {"row count": len(self._rows), "checksum of the data": self._examples.checksum}

    def checksum(self) -> int:
        """Of the rows, whatever their order and the size of a batch."""
        return zlib.crc32(self._rows.data, self._examples.checksum)

    def hold_out(self, share: float) -> Self:
        """Takes a seeded sample of the rows away, and returns it."""
        count = max(round(share * len(self._rows)), self._share if self._fixed else 1)
        if len(self._rows) - count < (self._share if self._fixed else 1):
            raise Error(f"validation: {len(self._rows)} rows are too few to hold out {share:g} of them.")
        np.random.default_rng(self._batching.seed).shuffle(self._rows)
        held = copy.copy(self)
        held._examples, held._batching = self._examples.held_out(), replace(self._batching, shuffle=False)
        held._rows, self._rows = self._rows[:count], self._rows[count:]
        held._rows.sort()
        self._rows.sort()
        return held

    def epoch(self, number: int, skip: int = 0) -> Iterator[Batch | None]:
        """This rank's share of each batch. The last batch may be short, and then a share may be None."""
        if number == 0 and (spare := len(self._rows) - self._usable()):
            warnings.warn(f"The model takes exactly {self._share} rows, so {spare} are left over.", stacklevel=2)
        first = self._batching.ranks.rank * self._share
        shares = (rows[first : first + self._share] for rows in itertools.islice(self._cut(number), skip, None))
        return self._prefetched(shares) if self._examples.workers else map(self._share_of_batch, shares)

    def _cut(self, epoch: int) -> Iterable[Array]:
        """The rows of each batch."""
        random, lengths = np.random.default_rng([self._batching.seed, epoch + 1]), self._examples.lengths
        rows: Array = (random.permutation(self._rows) if self._batching.shuffle else self._rows)[: self._usable()]
        size = self._size
        if lengths is not None and self._examples.is_unpadded:
            alike = (rows[lengths[rows] == length] for length in np.unique(lengths[rows]))
            batches = [own[start : start + size] for own in alike for start in range(0, len(own), size)]
            return [batches[index] for index in random.permutation(len(batches))]
        if lengths is not None and self._batching.shuffle:
            # Rows are sorted by length only within a stretch of batches, so that each epoch has other batches.
            whole = rows[: len(rows) - len(rows) % size]
            for start in range(0, len(whole), _BATCHES_SORTED_TOGETHER * size):
                stretch = whole[start : start + _BATCHES_SORTED_TOGETHER * size]
                stretch[:] = stretch[np.argsort(lengths[stretch], kind="stable")]
            random.shuffle(whole.reshape(-1, size))
        return (rows[start : start + size] for start in range(0, len(rows), size))

    def _prefetched(self, shares: Iterator[Array]) -> Iterator[Batch | None]:
        """Other threads prepare the next batches while the step runs."""
        # Handing a batch from thread to thread takes longer than a small model's step, so small ones go by the bundle.
        bundle = max(1, _BUNDLE_BYTES // sum(x.nbytes for x in self._batch(self._rows[:1]).values()) // self._share)
        pool = ThreadPoolExecutor(self._examples.workers, "ortclip-batches")
        try:
            ahead: deque[Future[list[Batch | None]]] = deque()
            while some := list(itertools.islice(shares, bundle)):
                ahead.append(pool.submit(list, map(self._share_of_batch, some)))
                if len(ahead) > self._examples.workers:
                    yield from ahead.popleft().result()
            for future in ahead:
                yield from future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _share_of_batch(self, rows: Array) -> Batch | None:
        return self._batch(rows) if len(rows) else None

    def _batch(self, rows: Array) -> Batch:
        offered, batch = self._examples.batch(rows), {}
        for name, wanted in self._wanted.items():
            piece, axis = _conformed(offered[wanted.name], wanted), self._batching.inputs[name].row_axis
            batch[name] = np.moveaxis(piece, 0, axis) if axis and wanted.has_rows else piece
        return batch

    @property
    def _size(self) -> int:
        ranks = self._batching.ranks.size
        return self._batching.size or (self._share * ranks if self._fixed else self._examples.batch_size)

    def _usable(self) -> int:
        return len(self._rows) - (len(self._rows) % self._share if self._fixed else 0)

    def _rows_per_rank(self) -> tuple[int, bool]:
        size, ranks = self._batching.size, self._batching.ranks.size
        for name in self._wanted:
            wanted = self._batching.inputs[name]
            if wanted.dims and wanted.has_rows and isinstance(fixed := wanted.dims[wanted.row_axis], int):
                if size not in (None, fixed * ranks) or not 0 < fixed <= len(self._rows):
                    raise Error(
                        f"cannot be cut into batches of {size or fixed}: it has {len(self._rows)} rows, and the input "
                        f"{name!r} takes exactly {fixed}. Leave the batch size out, or export a dynamic one."
                    )
                return fixed, True
        return -(-(size or self._examples.batch_size) // ranks), False


class Arrays(Examples):
    """One array for each input. All of it is checked before training starts."""

    workers = 0

    def __init__(self, data: PathLike | Mapping[str, Any], batching: Batching) -> None:
        super().__init__()
        source = data if isinstance(data, Mapping) else ArrayFiles(as_path(data))
        self.files = [] if isinstance(source, Mapping) else source.files
        picked = [(key, batching.inputs[name]) for name, key in batching.pick(source.keys()).items()]
        self._shared = {key: as_array(key, source[key]) for key, wanted in picked if not wanted.has_rows}
        self._arrays = {key: _with_rows_first(source[key], wanted) for key, wanted in picked if wanted.has_rows}
        if len({len(array) for array in self._arrays.values()}) != 1 or not len(self):
            found = ", ".join(f"{key!r} has {len(x)}" for key, x in self._arrays.items()) or "the step takes none"
            raise Error(f"the arrays need equally many rows, and at least one, but {found}.")
        for key, wanted in picked:
            if wanted.has_rows:
                self._scan(self._arrays[key], _rows_first(wanted, key))

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def inputs(self, rows: Array) -> Batch:
        return self._shared | {key: array[rows] for key, array in self._arrays.items()}

    def _scan(self, array: Array | StoredArray, wanted: Input) -> None:
        """Checks all rows, a piece at a time, and adds them to the checksum."""
        if not all(array.shape):
            raise Error(f"{wanted.name!r} is empty: its shape is {list(array.shape)}.")
        rows = max(1, _SCANNED_BYTES // (math.prod(array.shape[1:]) * array.dtype.itemsize))
        for start in range(0, len(array), rows):
            piece = _conformed(array[start : start + rows], wanted, start)
            _check_numbers(wanted.name, piece, start)
            if not piece.dtype.hasobject:
                self.checksum = zlib.crc32(piece.data, self.checksum)


class Stream:
    """Batches that the caller makes, such as a DataLoader's. With several ranks, each has its own."""

    def __init__(self, batches: Iterable[Any], batching: Batching) -> None:
        self._batches, self._batching = batches, batching
        self.files: list[Path] = []
        self.identity: dict[str, Any] = {"seed": batching.seed, "row count": "unknown"}
        self.earlier_checksum = None
        self.repeats = not isinstance(batches, Iterator)

    def __len__(self) -> int:
        """0 if unknown."""
        try:
            return len(self._batches) if isinstance(self._batches, Sized) else 0
        except TypeError:  # a DataLoader over an IterableDataset
            return 0

    def checksum(self) -> int:
        """Of the first epoch, which this reads."""
        arrays = (array for batch in filter(None, self.epoch(0)) for array in batch.values())
        return sum(zlib.crc32(array.tobytes()) for array in arrays if not array.dtype.hasobject) % 2**32

    def epoch(self, number: int, skip: int = 0) -> Iterator[Batch | None]:
        """A DataLoader's order is made to depend on the epoch alone, so that a resumed run can find its place."""
        if set_epoch := getattr(getattr(self._batches, "sampler", None), "set_epoch", None):
            set_epoch(number)
        if manual_seed := getattr(getattr(self._batches, "generator", None), "manual_seed", None):
            manual_seed(int(np.random.default_rng([self._batching.seed, number + 1]).integers(2**63)))
        for index, batch in itertools.islice(enumerate(self._batches), skip, None):
            try:
                yield self._named(batch, is_first=index == skip)
            except Error as error:
                raise Error(f"Batch {index}: {error}") from error

    def _named(self, batch: Any, *, is_first: bool) -> Batch:
        inputs = self._batching.inputs
        if isinstance(batch, Mapping):
            given = {name: batch[key] for name, key in self._batching.pick(batch, names_others=is_first).items()}
        elif isinstance(batch, Sequence) and len(batch) == len(inputs):
            given = dict(zip(inputs, batch, strict=True))
        else:
            raise Error(f"must be a dict of {listing(inputs)}, or a tuple of them in this order.")
        arrays = {name: _conformed(as_array(name, array), inputs[name]) for name, array in given.items()}
        for name, array in arrays.items():
            _check_numbers(name, array)
        return arrays


def open_data(data: Data, batching: Batching) -> Rows | Stream:
    if is_dataset(data):
        *others, last = batching.inputs
        data = Items(data, ModelSpec({name: batching.inputs[name] for name in others}, last))
    if isinstance(data, Examples | str | os.PathLike | Mapping):
        with naming(data):
            return Rows(data if isinstance(data, Examples) else Arrays(data, batching), batching)
    if not isinstance(data, Iterable) or isinstance(data, np.ndarray):
        raise Error(
            f"Data is a path, a table, a dict of arrays or an iterable of batches, not a {type(data).__name__}."
        )
    return Stream(data, batching)


def _conformed(array: Array, wanted: Input, first_row: int = 0) -> Array:
    """Unlike `Trainer.step`, this takes whole numbers that were saved as floats."""
    return conformed(array if array.dtype == wanted.dtype else converted(array, wanted, first_row), wanted, first_row)


def _check_numbers(name: str, array: Array, first_row: int = 0) -> None:
    additive_mask = "mask" in name.lower() and array.dtype.kind == "f"
    check_finite(name, np.where(np.isneginf(array), 0, array) if additive_mask else array, first_row)


def _rows_first(wanted: Input, name: str) -> Input:
    """Examples have their rows first, wherever the model has them. Messages call an array by its own `name`."""
    return replace(wanted, name=name, dims=wanted.dims and (None, *wanted.row_dims) if wanted.has_rows else wanted.dims)


def _with_rows_first(given: Any, wanted: Input) -> Array | StoredArray:
    if isinstance(given, StoredArray) and not wanted.row_axis:
        return given
    array = as_array(wanted.name, given)
    if array.ndim <= wanted.row_axis:
        raise Error(f"the array for {wanted.name!r} has the shape {list(array.shape)}, but the step takes {wanted}.")
    return np.moveaxis(array, wanted.row_axis, 0)

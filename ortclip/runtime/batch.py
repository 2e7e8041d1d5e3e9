"""Checks a batch against the step's inputs, so that a mistake is named before anything runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, first_line, listing, suggestion
from ortclip.files import Array
from ortclip.format.signature import IGNORED_LABEL
from ortclip.frontends.feeding import Feeding, feeding_of
from ortclip.graph.lookups import find_lookups

_MOST_CLASSES = 2**63 - 1


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    # A fixed size, the name of a dynamic one, or None.
    dims: tuple[int | str | None, ...] | None
    holds_labels: bool
    classes: int | None
    ignored: int = IGNORED_LABEL
    # The values that it may hold, if it goes into a lookup as it is.
    indices: range | None = None
    feeding: Feeding = field(default_factory=Feeding)

    @property
    def optional(self) -> bool:
        """Whether `checked_batch` derives it when a batch lacks it."""
        return self.feeding.default is not None

    @property
    def has_rows(self) -> bool:
        """If not, the whole batch shares it."""
        return self.feeding.has_rows and self.dims != ()

    @property
    def row_axis(self) -> int:
        """The first, unless another is named like a batch, as a recurrent model's second may be."""
        if self.feeding.row_axis is not None:
            return self.feeding.row_axis
        return next((i for i, dim in enumerate(self.dims or ()) if isinstance(dim, str) and "batch" in dim.lower()), 0)

    @property
    def row_dims(self) -> list[Any]:
        """The sizes of one row."""
        return [dim for axis, dim in enumerate(self.dims or ()) if axis != self.row_axis]

    def also_single(self) -> "Input":
        """Where each row holds a group of examples, this one takes single examples too."""
        return replace(self, feeding=msgspec.structs.replace(self.feeding, members=1)) if self.feeding.members else self

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if d is None else str(d) for d in self.dims or ())}]"


def describe_inputs(
    values: Iterable[ir.Value], classes: Mapping[str, int | None], ignored: Mapping[str, int] | None = None
) -> dict[str, Input]:
    values, inputs = list(values), {}
    indices = _allowed_indices(values)
    for value in values:
        name = value.name or ""
        dims = None if value.shape is None else tuple(d if isinstance(d, int) else d.value for d in value.shape)
        dtype, ignores = (value.dtype or ir.DataType.FLOAT).numpy(), (ignored or {}).get(name, IGNORED_LABEL)
        inputs[name] = Input(
            name, dtype, dims, name in classes, classes.get(name), ignores, indices.get(name), feeding_of(value)
        )
    return inputs


def _allowed_indices(batch: list[ir.Value]) -> dict[str, range]:
    allowed: dict[str, range] = {}
    if any(value.dtype and value.dtype.is_integer() for value in batch) and (graph := batch[0].graph) is not None:
        for name, own in filter(None, (lookup.direct for lookup in find_lookups(graph, batch))):
            other = allowed.get(name, own)
            allowed[name] = range(max(own.start, other.start), min(own.stop, other.stop))
    return allowed


def checked_batch(batch: Mapping[str, Any], inputs: Mapping[str, Input]) -> dict[str, Array]:
    if not isinstance(batch, Mapping):
        raise Error(f"A batch is a dict of arrays named {listing(inputs)}, not a {type(batch).__name__}.")
    if batch.keys() != inputs.keys():
        for name in (name for name in batch if name not in inputs):
            raise Error(f"The batch has {name!r}, which is no input of the step. {suggestion(name, inputs)}")
        if missing := [name for name, wanted in inputs.items() if name not in batch and not wanted.optional]:
            raise Error(f"The batch lacks {listing(missing)}.")
    given = {name: conformed(batch[name], wanted) for name, wanted in inputs.items() if name in batch}
    _check_named_sizes(given, inputs)
    return {name: given[name] if name in given else _derived(wanted, given) for name, wanted in inputs.items()}


def _derived(wanted: Input, batch: Mapping[str, Array]) -> Array:
    """A decoder's mask, positions or labels."""
    feeding = wanted.feeding
    if (tokens := batch.get(feeding.tokens or "")) is None:
        raise Error(f"The batch lacks {wanted.name!r}.")
    array = seen = batch.get(feeding.mask or "", np.ones(tokens.shape, bool)) != 0
    if seen.shape != tokens.shape:
        raise Error(f"{feeding.mask!r} has the shape {list(seen.shape)}, but {feeding.tokens!r} {list(tokens.shape)}.")
    if feeding.default == "positions":
        array = np.maximum(seen.cumsum(-1) - 1, 0)
    elif feeding.default == "tokens":  # padding is no label, and predicts none
        array = np.where(seen & (seen.cumsum(-1) > 1), tokens.astype(np.int64), IGNORED_LABEL)
    return conformed(array.astype(wanted.dtype), wanted)


class BatchChecker:
    """As `checked_batch`, but of a batch that is laid out like the last, only labels and indices need a look."""

    def __init__(self) -> None:
        self._accepted: object = None

    def __call__(self, batch: Mapping[str, Any], inputs: Mapping[str, Input]) -> Mapping[str, Array]:
        if type(batch) is not dict:
            return checked_batch(batch, inputs)
        layout = inputs, [(name, x.dtype, x.shape, x.strides) for name, x in batch.items() if type(x) is np.ndarray]
        if len(batch) == len(inputs) and layout == self._accepted:
            for name, wanted in inputs.items():
                _check_range(batch[name], wanted, 0)
            return batch
        arrays = checked_batch(batch, inputs)
        if all(array is batch.get(name) for name, array in arrays.items()):
            self._accepted = layout
        return arrays


def row_count(arrays: Mapping[str, Array], inputs: Mapping[str, Input]) -> int:
    return next((x.shape[inputs[name].row_axis] for name, x in arrays.items() if x.ndim and inputs[name].has_rows), 1)


def conformed(given: Any, wanted: Input, first_row: int = 0) -> Array:
    """The array as the step takes it. Only conversions that keep the meaning are made."""
    array = given if type(given) is np.ndarray else as_array(wanted.name, given)
    if array.dtype != wanted.dtype:
        if array.dtype.kind == "f" and wanted.dtype.kind in "biu":
            raise Error(f"{wanted.name!r} must be {wanted.dtype}, not {array.dtype}. Convert it with astype.")
        array = converted(array, wanted, first_row)
    if wanted.dims is not None:
        array = _shaped(array, wanted, wanted.dims)
    _check_range(array, wanted, first_row)
    return np.asarray(array, order="C")


def as_array(name: str, given: Any) -> Array:
    try:
        if hasattr(given, "detach"):  # a PyTorch tensor, which may be on a GPU or of a type that NumPy lacks
            given = given.detach().cpu()
            given = given.float() if given.is_floating_point() and given.element_size() < 4 else given
        if hasattr(given, "__dlpack__") and not hasattr(given, "__array__"):
            return np.from_dlpack(given)
        return np.asarray(given)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise Error(f"{name!r} is no array ({first_line(error)}).") from error


def check_finite(name: str, array: Array, first_row: int = 0) -> None:
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        raise Error(f"{_first(name, array, ~finite, first_row)}.")


def _first(name: str, array: Array, wrong: Array, first_row: int) -> str:
    array = np.atleast_1d(array)
    position = np.unravel_index(np.argmax(wrong), array.shape)
    return f"{name!r} holds {array[position]} in row {first_row + position[0]}"


def converted(array: Array, wanted: Input, first_row: int) -> Array:
    """Floats may be rounded to fewer digits. Any other change of a value is refused."""
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in ("biuf" if wanted.dtype.kind in "biuf" else "OU"):
        raise Error(f"{wanted.name!r} must be {wanted.dtype}, not {array.dtype}. Convert it with astype.")
    with np.errstate(all="ignore"):
        result = array.astype(wanted.dtype)
        rounds = array.dtype.kind == wanted.dtype.kind == "f"
        lost = np.isinf(result) & np.isfinite(array) if rounds else result != array
    if lost.any():
        raise Error(f"{_first(wanted.name, array, lost, first_row)}, which does not fit {wanted.dtype}.")
    return result


def _shaped(array: Array, wanted: Input, dims: tuple[int | str | None, ...]) -> Array:
    given, members = array.shape, wanted.feeding.members
    if members == 1 and array.ndim == len(dims) - 1:
        array = array[:, None]
    elif members and (array.ndim != len(dims) or given[1] < members):
        raise Error(
            f"{wanted.name!r} has the shape {list(given)}, but the step takes {wanted}. "
            "Stack each anchor, its match and any hard negatives along a new second axis."
        )
    if array.ndim == len(dims) + 1 and given[-1] == 1:  # labels as a column, or the reverse
        array = array[..., 0]
    elif array.ndim == len(dims) - 1 and dims[-1] == 1:
        array = array[..., None]
    if array.ndim != len(dims) or any(type(dim) is int and dim != n for dim, n in zip(dims, array.shape, strict=True)):
        raise Error(f"{wanted.name!r} has the shape {list(given)}, but the step takes {wanted}.")
    if array.shape[:1] == (0,) and dims[0] != 0:
        raise Error(f"{wanted.name!r} has no rows.")
    return array


def _check_range(array: Array, wanted: Input, first_row: int) -> None:
    """Providers differ: the CPU fails on an index past the end, CUDA reads zeros, and all count -1 from the end."""
    if (padding := wanted.feeding.padding) is not None:
        is_padding = array == padding
        if (wrong := is_padding[..., :-1] & ~is_padding[..., 1:]).any():
            raise Error(f"{_first(wanted.name, array[..., :-1], wrong, first_row)}, before its end. Pad on the right.")
    if (blank := wanted.feeding.blank) is not None and (array == blank).any():
        raise Error(f"{_first(wanted.name, array, array == blank, first_row)}, the blank. Pad with {IGNORED_LABEL}.")
    if wanted.holds_labels:
        _check_labels(array, wanted, first_row)
    elif (allowed := wanted.indices) is not None and (strays := outside(array, allowed)) is not None:
        raise Error(
            f"{_first(wanted.name, array, strays, first_row)}. "
            f"The model looks it up, so it must be {allowed.start} to {allowed.stop - 1}."
        )


def outside(indices: Array, allowed: range) -> Array | None:
    """Marks those that are not allowed, if there are any."""
    if not indices.size or (allowed.start <= int(indices.min()) and int(indices.max()) < allowed.stop):
        return None
    return (indices < allowed.start) | (indices >= allowed.stop)


def _check_labels(labels: Array, wanted: Input, first_row: int) -> None:
    limit = wanted.classes or _MOST_CLASSES
    # Read as unsigned, a negative label is huge, so one pass finds both kinds of stray.
    unsigned = labels.view(np.uint64) if labels.dtype == np.int64 else labels.astype(np.uint64)
    if labels.size and unsigned.item(unsigned.argmax()) >= limit:  # max() takes longer to start than this to finish
        wrong = ((labels < 0) | (labels >= limit)) & (labels != IGNORED_LABEL) & (labels != wanted.ignored)
        if wrong.any():
            allowed = f"0 to {limit - 1}" if wanted.classes else "classes from 0"
            raise Error(
                f"{_first(wanted.name, labels, wrong, first_row)}. "
                f"Labels are {allowed}, or {IGNORED_LABEL} to be ignored."
            )


def _check_named_sizes(arrays: Mapping[str, Array], inputs: Mapping[str, Input]) -> None:
    """The backward pass relies on sizes of one name not being broadcast against each other."""
    seen: dict[str, tuple[int, str]] = {}
    for name, array in arrays.items():
        for axis, (dim, size) in enumerate(zip(inputs[name].dims or (), array.shape, strict=False)):
            if type(dim) is str:
                first, holder = seen.setdefault(dim, (size, name))
                # Some exports give one name to unrelated lengths, such as an encoder's and a decoder's.
                if size != first and (axis == 0 or 1 in (size, first) or inputs[name].holds_labels):
                    raise Error(f"The size {dim!r} is {first} in {holder!r} but {size} in {name!r}.")

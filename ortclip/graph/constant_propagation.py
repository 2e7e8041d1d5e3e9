"""Follows the elements of small tensors, so that shapes computed in the graph are known while it is built.

This only annotates: the nodes stay, and the runtime folds them.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.graph.dims import Symbol, product, quotient, symbol
from ortclip.graph.tensor import BOOL, INT64, Tensor
from ortclip.graph.traits import RESHAPES, SHAPE_READERS

MOST_ELEMENTS = 256
_INDEX_TYPES = (INT64, ir.DataType.INT32, BOOL)


def elements(tensor: Tensor | None) -> Array | None:
    """Like `contents`, but a small integer tensor of unknown elements is an array of None."""
    if tensor is None or tensor.contents is not None:
        return None if tensor is None else tensor.contents
    dims = tensor.static_dims
    if tensor.dtype not in _INDEX_TYPES or dims is None or product(dims) not in range(MOST_ELEMENTS + 1):
        return None
    return np.full(dims, None, object)


def evaluate(
    op_type: str, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], output: Tensor
) -> Array | None:
    """What is known of the elements of a standard node's only output."""
    dims = output.static_dims
    if dims is None or product(dims) not in range(MOST_ELEMENTS + 1):
        return None
    if op_type in SHAPE_READERS and inputs[0] is not None and (shape := inputs[0].known_dims) is not None:
        sizes = shape[attributes.get("start", 0) : attributes.get("end")] if op_type == "Shape" else [product(shape)]
        return _settle(np.array(sizes, object).reshape(dims), output.dtype)
    if op_type not in _EVALUATORS:
        return None
    arrays = [elements(tensor) for tensor in inputs]
    if any(array is None and tensor is not None for array, tensor in zip(arrays, inputs, strict=True)):
        return None
    try:
        with np.errstate(all="ignore"):
            return _settle(np.asarray(_EVALUATORS[op_type](dims, *arrays, **attributes)).reshape(dims), output.dtype)
    except (TypeError, ValueError, IndexError, ArithmeticError):
        return None  # an index is symbolic, or the node is invalid and the runtime will say so


def _settle(array: Array, dtype: ir.DataType) -> Array | None:
    if array.dtype == object and any(element is None or isinstance(element, Symbol) for element in array.flat):
        return array if dtype in _INDEX_TYPES else None
    return array.astype(dtype.numpy())


def _elementwise(numeric: Callable[..., Any], symbolic: Callable[..., Any] = lambda *_: None) -> Callable[..., Array]:
    def one(*operands: Any) -> Any:
        if any(operand is None for operand in operands):
            return None
        return (symbolic if any(isinstance(operand, Symbol) for operand in operands) else numeric)(*operands)

    return lambda _, *arrays: np.asarray(np.frompyfunc(one, len(arrays), 1)(*arrays), object)


def _is_size(element: Any) -> bool:
    # A symbol is never negative, or Reshape would read it as "whatever is left".
    return isinstance(element, Symbol) or element >= 0


def _add_sizes(a: Any, b: Any) -> Any:
    if a == 0 or b == 0:
        return b if a == 0 else a
    return symbol(("sum", frozenset({a, b}))) if _is_size(a) and _is_size(b) else None


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)  # ONNX truncates
    return a / b


def _slice(_: Any, data: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Any = None) -> Array:
    index = [slice(None)] * data.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[i]), -data.shape[axis])
        index[axis] = slice(start, int(ends[i]), 1 if steps is None else int(steps[i]))
    return data[tuple(index)]


def _cast(_: Any, data: Array, *, to: int, **__: Any) -> Array | None:
    return data if data.dtype != object or (to in _INDEX_TYPES and to != BOOL) else data.astype(np.int64)


def _where(_: Any, condition: Array, a: Array, b: Array) -> Any:
    return np.frompyfunc(lambda chosen, x, y: None if chosen is None else x if chosen else y, 3, 1)(condition, a, b)


def _reduce_product(dims: tuple[int, ...], data: Array, *axes: Array, **attributes: int) -> Any:
    sizes = data.ravel().tolist()
    whole = product(dims) == 1 and data.dtype.kind in "iO"
    return product(sizes) if whole and all(size is not None and _is_size(size) for size in sizes) else None


_EVALUATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, lambda _, data, *__, **___: data),
    "Cast": _cast,
    "Concat": lambda _, *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": lambda dims, _, value=None: np.full(dims, 0 if value is None else value.numpy().item()),
    "Expand": lambda dims, data, _: np.broadcast_to(data, dims),
    "Gather": lambda _, data, indices, axis=0: np.take(data, indices.astype(np.int64), axis),
    "Range": lambda dims, start, _, delta: start + np.arange(dims[0]) * delta,
    "Slice": _slice,
    "Transpose": lambda _, data, perm=None: np.transpose(data, perm),
    "Where": _where,
    "Abs": _elementwise(abs, lambda a: a),
    "Add": _elementwise(operator.add, _add_sizes),
    "Sub": _elementwise(operator.sub, lambda a, b: a if b == 0 else 0 if a == b else None),
    "Mul": _elementwise(operator.mul, lambda a, b: product([a, b]) if _is_size(a) and _is_size(b) else None),
    "Div": _elementwise(_divide, lambda a, b: quotient(a, b) if _is_size(a) and _is_size(b) else None),
    "Mod": _elementwise(operator.mod),
    "Max": _elementwise(max, lambda *sizes: sizes[0] if len(set(sizes)) == 1 else None),
    "Min": _elementwise(min, lambda *sizes: sizes[0] if len(set(sizes)) == 1 else None),
    "ReduceProd": _reduce_product,
    "Neg": _elementwise(operator.neg),
    "Not": _elementwise(operator.not_),
    "Equal": _elementwise(operator.eq, lambda a, b: True if a == b else None if _is_size(a) and _is_size(b) else False),
    "Less": _elementwise(operator.lt),
    "Greater": _elementwise(operator.gt),
}

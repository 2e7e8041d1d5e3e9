"""The types and sizes of one node's outputs: ONNX's own inference, sharpened where it forgets a symbol."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from ortclip.errors import first_line
from ortclip.graph.constant_propagation import elements
from ortclip.graph.dims import Dim, Dims, Symbol, broadcast, product, quotient, symbol
from ortclip.graph.tensor import Tensor, Unsupported
from ortclip.graph.traits import BROADCASTING, REDUCTIONS

_TO_THE_END = 2**31 - 1  # exporters write this or more for an open-ended slice


class Inferred(NamedTuple):
    type: ir.TypeProtocol | None
    dims: Dims | None


@functools.cache
def find_schema(operator: str, opset: int) -> onnx.defs.OpSchema | None:
    """The schema of a standard operator."""
    return onnx.defs.get_schema(operator, opset) if "::" not in operator and onnx.defs.has(operator, opset) else None


def infer(node: ir.Node, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], opset: int) -> list[Inferred]:
    """Raises Unsupported if the node breaks its schema."""
    # Symbols are numbered per node, so that every layer of a model asks the same, cached, question.
    symbols = list(dict.fromkeys(d for x in inputs if x is not None for d in x.known_dims or () if type(d) is Symbol))
    question = tuple(None if tensor is None else _describe(tensor, symbols) for tensor in inputs)
    settings = tuple(map(_frozen, node.attributes.data.values()))
    by_name = {f"#{index}": dim for index, dim in enumerate(symbols)}
    results = [
        Inferred(
            kind, None if dims is None else tuple(d if isinstance(d, int) else by_name.get(d, symbol()) for d in dims)
        )
        for kind, dims in _ask_onnx(node.op_type, opset, question, settings, len(node.outputs))
    ]
    if node.op_type in ("SequenceAt", "ConcatFromSequence") and (rank := _element_rank(inputs[0])) is not None:
        return [Inferred(results[0].type, tuple(symbol() for _ in range(rank + attributes.get("new_axis", 0))))]
    sharpen = _SHARPENERS.get(node.op_type)
    if sharpen and all(tensor is None or tensor.known_dims is not None for tensor in inputs):
        sharper = sharpen(*inputs, **attributes)
        results[0] = Inferred(results[0].type, results[0].dims if sharper is None else sharper)
    return results


def _frozen(attribute: ir.Attr) -> bytes | tuple[str, int]:
    """Most attributes are one integer, which is not worth serializing."""
    is_integer = attribute.type == ir.AttributeType.INT
    return (
        (attribute.name, attribute.value) if is_integer else ir.serde.serialize_attribute(attribute).SerializeToString()
    )


class _Operand(NamedTuple):
    dtype: int
    dims: tuple[int | str, ...] | None
    is_sequence: bool
    data: bytes | None


def _describe(tensor: Tensor, symbols: list[Symbol]) -> _Operand:
    dims = tensor.known_dims
    named = None if dims is None else tuple(d if isinstance(d, int) else f"#{symbols.index(d)}" for d in dims)
    data = tensor.constant.tobytes() if tensor.constant is not None and tensor.constant.ndim < 2 else None
    return _Operand(int(tensor.dtype), named, tensor.is_sequence, data)


@functools.lru_cache(maxsize=8192)
def _ask_onnx(
    op_type: str, opset: int, operands: tuple[_Operand | None, ...], attributes: tuple[Any, ...], outputs: int
) -> list[tuple[ir.TypeProtocol | None, tuple[int | str, ...] | None]]:
    names = ["" if operand is None else f"input {index}" for index, operand in enumerate(operands)]
    node = onnx.helper.make_node(op_type, names, [f"output {index}" for index in range(outputs)])
    for x in attributes:
        node.attribute.append(
            onnx.AttributeProto.FromString(x) if isinstance(x, bytes) else onnx.helper.make_attribute(*x)
        )
    types, data = {}, {}
    for name, operand in zip(names, operands, strict=True):
        if operand is not None:
            kind = onnx.helper.make_tensor_type_proto(operand.dtype, operand.dims)
            types[name] = onnx.helper.make_sequence_type_proto(kind) if operand.is_sequence else kind
            if operand.data is not None:
                sizes = [int(dim) for dim in operand.dims or ()]
                data[name] = onnx.TensorProto(data_type=operand.dtype, dims=sizes, raw_data=operand.data)
    types[""] = onnx.TypeProto()
    schema, opsets = onnx.defs.get_schema(op_type, opset), [onnx.helper.make_opsetid("", opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        raise Unsupported(first_line(error)) from error
    return [_read_type(found.get(name, onnx.TypeProto())) for name in node.output]


def _read_type(proto: onnx.TypeProto) -> tuple[ir.TypeProtocol | None, tuple[int | str, ...] | None]:
    kind = ir.serde.deserialize_type_proto_for_type(proto)
    if not proto.tensor_type.HasField("shape"):
        return kind, None
    dims = proto.tensor_type.shape.dim
    return kind, tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in dims)


def _element_rank(x: Tensor | None) -> int | None:
    """The rank of a tensor, or that which all elements of a sequence have."""
    if x is None or not x.is_sequence:
        return None if x is None or x.known_dims is None else x.rank
    if (call := x.producer) is None:
        return None
    if call.operator == "SplitToSequence":
        rank, drops_axis = (
            _element_rank(call.inputs[0]),
            len(call.inputs) == 1 and not call.attributes.get("keepdims", 1),
        )
        return None if rank is None else rank - drops_axis
    if call.operator == "If":
        sources = [call.attributes[name].outputs[call.outputs.index(x)] for name in ("then_branch", "else_branch")]
    elif call.operator == "Loop":  # what it starts with, and what a step adds
        body, index = call.attributes["body"], call.outputs.index(x)
        step = body.outputs[1 + index].producer
        appends = step.operator == "SequenceInsert" and step.inputs[0] is body.inputs[2 + index]
        sources = [call.inputs[2 + index], step.inputs[1]] if appends else []
    else:
        count = {"SequenceConstruct": None, "SequenceInsert": 2, "SequenceErase": 1, "Identity": 1}
        sources = list(call.inputs[: count.get(call.operator, 0)])
    ranks = {_element_rank(s) for s in sources if s.producer is None or s.producer.operator != "SequenceEmpty"}
    return ranks.pop() if len(ranks) == 1 else None


def _sizes(shape: Tensor) -> list[Dim] | None:
    known = elements(shape)
    return None if known is None else [symbol() if size is None else size for size in known.ravel().tolist()]


def _reshape(data: Tensor, shape: Tensor, allowzero: int = 0) -> Dims | None:
    if (sizes := _sizes(shape)) is None:
        return None
    sizes = [data.dims[i] if size == 0 and not allowzero and i < data.rank else size for i, size in enumerate(sizes)]
    whole, given = product(data.dims), product(size for size in sizes if size != -1)
    rest = quotient(whole, given)
    return tuple(size if size != -1 else symbol(("quotient", whole, given)) if rest is None else rest for size in sizes)


def _slice(data: Tensor, starts: Tensor, ends: Tensor, axes: Any = None, steps: Any = None) -> Dims | None:
    firsts, lasts = elements(starts), elements(ends)
    if firsts is None or lasts is None or (axes is not None and axes.constant is None):
        return tuple(symbol() for _ in data.dims)
    strides = [1] * firsts.size if steps is None else elements(steps)
    dims = list(data.dims)
    for i, axis in enumerate(range(firsts.size) if axes is None else axes.integers()):
        step = None if strides is None else strides[i]
        dims[axis] = _sliced(dims[axis], firsts.ravel().tolist()[i], lasts.ravel().tolist()[i], step)
    return tuple(dims)


def _sliced(size: Dim, start: Any, end: Any, step: Any) -> Dim:
    if start is None or end is None or step is None:
        return symbol()
    if isinstance(size, int) and not any(isinstance(bound, Symbol) for bound in (start, end, step)):
        return len(range(size)[max(start, -size) : end : step])
    if start == 0 and step == 1 and (end == size or (isinstance(end, int) and end >= _TO_THE_END)):
        return size
    return symbol(("slice", size, start, end, step))


def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Dims | None:
    first, last, step = (None if x.contents is None else x.contents.item() for x in (start, limit, delta))
    return (last,) if first == 0 and step == 1 and isinstance(last, Symbol) else None


def _flatten(data: Tensor, axis: int = 1) -> Dims:
    return product(data.dims[:axis]), product(data.dims[axis:])


def _matmul(a: Tensor, b: Tensor) -> Dims | None:
    return (*broadcast(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1]) if a.rank > 1 and b.rank > 1 else None


def _conv(x: Tensor, w: Tensor, *_: Tensor, **__: Any) -> Dims | None:
    # ONNX forgets even the rank when the kernel's size is dynamic, as it is in a weight gradient.
    fixed = all(isinstance(size, int) for size in w.dims[2:])
    return None if fixed else (x.dims[0], w.dims[0], *(symbol() for _ in x.dims[2:]))


def _resize(x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, **attributes: Any) -> Dims | None:
    dims, axes = list(x.dims), attributes.get("axes") or range(x.rank)
    if sizes is not None and sizes.dims != (0,):
        wanted = _sizes(sizes) if attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch" else None
    elif scales is not None and scales.constant is not None and x.static_dims is None:
        factors = zip(axes, scales.constant.tolist(), strict=True)
        wanted = [product([dims[axis], int(factor)]) if factor % 1 == 0 else symbol() for axis, factor in factors]
    else:
        return None
    for i, axis in enumerate(axes):
        dims[axis] = symbol() if wanted is None else wanted[i]
    return tuple(dims)


def _pad(x: Tensor, pads: Tensor, value: Any = None, axes: Any = None, **_: Any) -> Dims | None:
    if axes is not None or (known := elements(pads)) is None or known.shape != (2 * x.rank,):
        return None
    return tuple(map(_padded, x.dims, known.tolist()[: x.rank], known.tolist()[x.rank :]))


def _padded(size: Dim, before: Any, after: Any) -> Dim:
    if not isinstance(before, int) or not isinstance(after, int):
        return symbol()
    if isinstance(size, int):
        return size + before + after
    return symbol(("padded", size, before + after)) if before + after else size


def _computed_axes(x: Tensor, axes: Tensor | Sequence[int] | None, change: int) -> Dims | None:
    """If the model computes the axes, their number still gives the rank."""
    if not isinstance(axes, Tensor) or axes.constant is not None or not (count := axes.static_dims) or not count[0]:
        return None
    return tuple(symbol() for _ in range(x.rank + change * count[0]))


_SHARPENERS: dict[str, Callable[..., Dims | None]] = {
    **dict.fromkeys(BROADCASTING, lambda *inputs, **_: broadcast(*(x.dims for x in inputs))),
    **dict.fromkeys(
        REDUCTIONS,
        lambda x, axes=None, keepdims=1, **_: _computed_axes(x, axes, 0 if keepdims else -1),
    ),
    "Squeeze": lambda x, axes=None: _computed_axes(x, axes, -1),
    "Unsqueeze": lambda x, axes: _computed_axes(x, axes, 1),
    "ConstantOfShape": lambda shape, **_: None if (sizes := _sizes(shape)) is None else tuple(sizes),
    "Conv": _conv,
    "Expand": lambda data, shape: None if (sizes := _sizes(shape)) is None else broadcast(data.dims, tuple(sizes)),
    "Flatten": _flatten,
    "MatMul": _matmul,
    "MaxUnpool": lambda x, indices, shape=None, **_: None if shape is None else tuple(_sizes(shape) or ()) or None,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
}

"""Cuts a model at one tensor, and puts a fresh linear classifier there."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, listing, suggestion
from ortclip.finetune.initialization import linear_init
from ortclip.finetune.matmul import as_matmul
from ortclip.frontends.source import Source
from ortclip.graph.builder import Builder, declared_dims
from ortclip.graph.dataflow import ancestors
from ortclip.graph.editor import Editor
from ortclip.graph.extract import keep_only
from ortclip.graph.opset import modernized
from ortclip.graph.replay import Replay, label
from ortclip.graph.semantics import LOGITS, Semantics
from ortclip.graph.tensor import FLOAT, FLOAT_TYPES, Tensor
from ortclip.graph.traits import COPIES, MATMULS, SHAPE_READERS, behind
from ortclip.options import Options, option

# The key of a model's metadata that maps each output's number to its class, in JSON, as in transformers' config.
CLASS_NAMES = "id2label"
# The key of what a tuned model does, and of how its data is read, in JSON.
TASK = "ortclip_task"
_AFTER_CLASSIFIER = ("Softmax", "LogSoftmax", "Sigmoid", "Identity", "Cast", "Reshape", "Flatten", "Squeeze")
_MOST_WEIGHTS = 2**31


@dataclass(frozen=True)
class Head(Options):
    """A linear layer with `classes` outputs on the tensor `on`."""

    _subject = "head"
    classes: int = option(0, "", least=1)
    _: KW_ONLY
    on: str | None = option(None, "The tensor that the head reads. Default: a guess, announced.")
    pooling: str | None = option(None, "How a sequence becomes one row.", choices=("mean", "first", "last", "none"))
    mask: str | None = option(None, "The input that marks padding. Default: attention_mask.")
    axis: int | None = option(None, "The features' axis. Default: the last up to rank 3, else 1.")
    features: int | None = option(None, "Their number, where the graph does not tell.", least=1)
    seed: int = option(0, "Seeds the head's first values.", least=0)


class _Place(NamedTuple):
    """Where a head goes, with the defaults that the old head suggests."""

    tensor: ir.Value
    why: str = ""
    axis: int | None = None
    pooling: str = "mean"


def add_head(source: Source, head: Head | None) -> None:
    """The head's logits become the only output. Whatever they do not need leaves the model."""
    if head is None:
        return
    if source.gradients:
        raise Error("head: the graph has its own backward pass, which knows no new head. Give the forward model.")
    graph = source.model.graph
    place = _default_place(source.model) if head.on is None else _Place(_named_tensor(graph, head.on))
    x, why = place.tensor, place.why
    inputs = list(graph.inputs)
    known_width = next((p.sizes[0] for node, _ in x.uses() if (p := as_matmul(node)) and p.side == 1), None)
    keep_only(source.model, [x])
    dims, name = _dims(source.model, x), x.name
    rank = len(dims)
    axis = (place.axis or (-1 if rank <= 3 else 1)) if head.axis is None else head.axis
    if rank < 2 or not -rank <= axis < rank or axis % rank == 0:
        raise Error(f"head: {name!r} has {rank} axes. A head needs a batch axis, and features on another (axis).")
    axis %= rank
    features = _features(x, dims[axis] or (known_width if axis == rank - 1 else None), head)
    pooling = "none" if rank == 2 else head.pooling or place.pooling
    mask = _mask(inputs, head, rank, pooling)
    graph.inputs[:] = [value for value in inputs if value is mask or value.is_graph_input()]  # the cut may have lost it

    op = Editor(source.model)
    layer = "new_head" if {"head.weight", "head.bias"} & graph.initializers.keys() else "head"
    weight = op.initializer(f"{layer}.weight", linear_init(layer, head.seed, (head.classes, features), features))
    bias = op.initializer(f"{layer}.bias", np.zeros(head.classes, np.float32))
    others = [index for index in range(1, rank) if index != axis]
    shape = [_batch_dim(graph), *([None] * len(others) if pooling == "none" else []), head.classes]
    with op.before(None, layer):
        x = x if x.dtype == FLOAT else op.Cast(x, to=int(FLOAT))
        x = x if axis == rank - 1 else op.Transpose(x, perm=[0, *others, axis])
        x = x if pooling == "none" else _pooled(op, x, rank, pooling, mask)
        logits = op.Add(op.MatMul(x, op.Transpose(weight, perm=[1, 0])), bias)
        if len(shape) > 3:  # where cross_entropy looks for the classes
            logits = op.Transpose(logits, perm=[0, rank - 1, *range(1, rank - 1)])
            shape.insert(1, shape.pop())
    graph.outputs.clear()
    op.output("logits", logits, like=ir.val(None, FLOAT, shape))

    for key in (CLASS_NAMES, TASK):  # of the old head
        source.model.metadata_props.pop(key, None)
    source.added += [weight.name or "", bias.name or ""]
    pooled = "" if pooling == "none" else f", pooling {pooling}" + (f" where {mask.name!r} is set" if mask else "")
    result = "one number" if head.classes == 1 else f"{head.classes} classes"
    source.notes.append(
        f"A new head maps the {features} features of {name!r}{why}{pooled} to {result}. "
        f"Its {logits.name!r} is the only output."
    )


def _named_tensor(graph: ir.Graph, name: str) -> ir.Value:
    """A value, or the result of a node."""
    values = {node.name: node.outputs[0] for node in graph if node.name and node.outputs}
    values |= {v.name: v for v in (*graph.inputs, *(v for node in graph for v in node.outputs)) if v.name}
    if name not in values or values[name].is_initializer():
        raise Error(f"head: the model computes no tensor {name!r}. {suggestion(name, reversed(values))}")
    return values[name]


def _default_place(model: ir.Model) -> _Place:
    """The input of the model's last linear layer if it ends in one, and else its first output."""
    graph = model.graph
    outputs = [v for v in graph.outputs if v.dtype in FLOAT_TYPES and (v.shape is None or len(v.shape) > 1)]
    if not outputs:
        raise Error(f"head: none of the outputs {listing(v.name for v in graph.outputs)} has features. Name a tensor.")
    value: ir.Value | None = outputs[0]
    while value is not None and (node := value.producer()) is not None:
        if (product := as_matmul(node)) and product.side == 1:
            return _before(node, product.x, "none")
        computed = [v for v in node.inputs if v is not None and not _is_fixed(v)]
        biased = node.op_type == "Add" and len(computed) == 1
        value = computed[0] if biased or (computed and node.op_type in _AFTER_CLASSIFIER) else None
    op, tensors = traced(model, outputs[0].name)
    if Semantics(op).kind(tensors[outputs[0].name]) == LOGITS:
        return _Place(outputs[0], " (a guess: the first output)")
    return _behind_probabilities(outputs[0], tensors)


def _before(old_head: ir.Node, x: ir.Value, pooling: str) -> _Place:
    axis = 1 if old_head.op_type == "Conv" else -1
    return _Place(x, f" (a guess: it fed the old head, {label(old_head)!r})", axis, pooling)


def _behind_probabilities(output: ir.Value, tensors: dict[str | None, Tensor]) -> _Place:
    """The input of the one layer that they all come from."""
    tail = ancestors([output], stop=lambda node: node.op_type in MATMULS | SHAPE_READERS)
    layers = {layer for node in tail for layer in node.predecessors() if layer.op_type in MATMULS}
    layer = layers.pop() if len(layers) == 1 else None
    is_layer = layer is not None and (layer.op_type == "Conv" or ((found := as_matmul(layer)) and found.side == 1))
    if layer is None or not is_layer or (x := layer.inputs[0]) is None:
        raise Error(f"head: {output.name!r} holds probabilities, and no one layer makes them. Name the features: on.")
    keeps_positions = len(tensors[output.name].known_dims or ()) == len(tensors[x.name].known_dims or ())
    pools = any(node.op_type.startswith("Global") for node in tail)
    return _before(layer, x, "none" if keeps_positions and not pools else "mean")


def _is_fixed(value: ir.Value) -> bool:
    node = (value := behind(value, COPIES)).producer()
    return value.is_initializer() or (node is not None and node.op_type == "Constant")


def traced(model: ir.Model, output: str | None) -> tuple[Builder, dict[str | None, Tensor]]:
    """An output and all that it needs, with inferred types and sizes, by name."""
    modern = modernized(model)
    op = Builder("features", modern.opset_imports[""])
    inputs = [value for value in modern.graph.inputs if not value.is_initializer()]
    replay = Replay(op, {v: op.input(v.name or "", v.dtype or FLOAT, declared_dims(v)) for v in inputs})
    needed = ancestors(value for value in modern.graph.outputs if value.name == output)
    replay.run(node for node in modern.graph if node in needed)
    return op, {value.name: tensor for value, tensor in replay.bound.items()}


def _dims(model: ir.Model, x: ir.Value) -> list[int | None]:
    """The sizes of the model's only output: inferred, with the declared ones where that fails. Also sets its type."""
    found = traced(model, x.name)[1][x.name]
    if not found.is_float or found.is_sequence:
        raise Error(f"head: {found} is no tensor of floats. Name another.")
    if found.known_dims is None:
        raise Error(f"head: the rank of {x.name!r} is unknown. Declare its shape in the model, or name another tensor.")
    x.dtype = found.dtype
    declared = x.shape if x.shape is not None and len(x.shape) == found.rank else found.dims
    return [next((d for d in pair if isinstance(d, int)), None) for pair in zip(found.dims, declared, strict=True)]


def _features(x: ir.Value, found: int | None, head: Head) -> int:
    features = found or head.features
    if features is None:
        raise Error(f"head: the number of features of {x.name!r} is not fixed. Give it as features, or another axis.")
    if head.features not in (None, features):
        raise Error(f"head: {x.name!r} has {features} features, not {head.features}. If they lie elsewhere, give axis.")
    if features * head.classes > _MOST_WEIGHTS:
        raise Error(f"head: {head.classes} classes of {features} features are too many for one tensor.")
    return features


def _mask(inputs: list[ir.Value], head: Head, rank: int, pooling: str) -> ir.Value | None:
    """The input that tells tokens from padding."""
    if pooling in ("first", "last") and rank != 3:
        raise Error(f"head: pooling {pooling} picks one position of a sequence, but the tensor has {rank} axes.")
    masks = {v.name or "": v for v in inputs if v.shape is not None and len(v.shape) == 2 and v.const_value is None}
    applies = rank == 3 and pooling in ("mean", "last")
    if head.mask in (None, "none"):
        return masks.get("attention_mask") if applies and head.mask is None else None
    if not applies:
        raise Error("head: a mask is for the pooling mean or last over a sequence.")
    if head.mask not in masks:
        raise Error(f"head: the model has no [batch, sequence] input {head.mask!r}. {suggestion(head.mask, masks)}")
    return masks[head.mask]


def _batch_dim(graph: ir.Graph) -> int | str | None:
    """Only a name is passed on: a fixed first size of an input need not be the tensor's."""
    first = next((v.shape[0] for v in graph.inputs if not v.is_initializer() and v.shape), None)
    return first.value if isinstance(first, ir.SymbolicDim) else None


def _pooled(op: Editor, x: ir.Value, rank: int, pooling: str, mask: ir.Value | None) -> ir.Value:
    """[batch, ..., features] becomes [batch, features]."""
    if pooling == "mean" and mask is None:
        return op.along("ReduceMean", x, list(range(1, rank - 1)), keepdims=0)
    if pooling == "last" and op.opset < 11:
        raise Error(f"head: pooling last needs opset 11, and the model has {op.opset}. Export it with a newer one.")
    if mask is None:
        return op.Gather(x, np.int64(0 if pooling == "first" else -1), axis=1)
    one = op.constant(np.float32(1))
    kept = op.Cast(op.Cast(mask, to=int(ir.DataType.BOOL)), to=int(FLOAT))
    if pooling == "last":
        remaining = op.CumSum(kept, np.int64(1), reverse=1)
        kept = op.Mul(kept, op.Cast(op.Equal(remaining, one), to=int(FLOAT)))
    total = op.along("ReduceSum", op.Mul(x, op.along("Unsqueeze", kept, [2])), [1], keepdims=0)
    return op.Div(total, op.Max(op.along("ReduceSum", kept, [1], keepdims=1), one))

"""An adapter in a graph: a branch beside each of its matmuls, which can be taken out again or merged."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import onnx_ir as ir

from ortclip.errors import Error
from ortclip.files import Array
from ortclip.finetune.matmul import KEEPING_A_MATRIX, TRANSPOSES, WeightMatMul, as_matmul
from ortclip.graph.dataflow import remove_unread
from ortclip.graph.editor import Editor
from ortclip.graph.replay import label
from ortclip.graph.tensor import FLOAT, qualified_name
from ortclip.graph.traits import SHAPE_READERS
from ortclip.iterables import grouped

_BRANCH = "/lora"
# The key under which the node that adds a branch to its matmul holds a `Mark`.
_MARK = "ortclip.lora"


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    # The names of the two factors.
    a: str
    b: str
    scale: float
    # Of the first of its matmuls.
    outputs_first: bool
    # As in `LinearLayer`.
    columns: tuple[int, int] | None = None
    module: str | None = None


@dataclass(frozen=True)
class Adapter:
    mark: Mark
    matmuls: Sequence[WeightMatMul]
    # [rank, inputs] and [outputs, rank].
    a: Array
    b: Array


def attach(op: Editor, adapter: Adapter, dropout: float = 0.0, *, for_good: bool = False) -> Mark:
    """Returns the mark with the names that the factors got. An adapter that stays `for_good` has its scale in B."""
    mark = msgspec.structs.replace(adapter.mark, scale=1.0) if for_good else adapter.mark
    a = op.initializer(mark.a, adapter.a)
    b = op.initializer(mark.b, adapter.b * np.float32(adapter.mark.scale / mark.scale))
    mark = msgspec.structs.replace(mark, a=a.name, b=b.name)
    # An earlier branch may have come between a matmul and its input.
    for matmul in (as_matmul(found.node) or found for found in adapter.matmuls):
        with op.after(matmul.node, f"{label(matmul.node)}{_BRANCH}"):
            total = op.Add(base := matmul.node.outputs[0], _branch(op, matmul, a, b, mark, dropout))
        op.interpose(base, total)
        if not for_good:
            total.producer().metadata_props[_MARK] = msgspec.json.encode(mark).decode()  # type: ignore[union-attr]
    return mark


def _branch(op: Editor, matmul: WeightMatMul, a: ir.Value, b: ir.Value, mark: Mark, dropout: float) -> ir.Value:
    node, x = matmul.node, matmul.x
    # A shared weight may be read the other way round than the first matmul reads it.
    backwards = matmul.outputs_first != mark.outputs_first
    if node.attributes.get_int(TRANSPOSES[1 - matmul.side]):
        x = op.Transpose(x, perm=[1, 0])
    if dropout:
        x = op.Dropout(x, np.float32(dropout), np.bool_(True))
    if (scale := mark.scale * node.attributes.get_float("alpha", 1.0)) != 1:
        b = op.Mul(b, np.float32(scale))
    if mark.columns:
        b = op.Pad(b, [mark.columns[0], 0, matmul.sizes[1] - mark.columns[1], 0])
    for factor in (b, a) if backwards else (a, b):
        if (matmul.side == 1) != backwards:
            factor = op.Transpose(factor, perm=[1, 0])
        if matmul.dtype != FLOAT:
            factor = op.Cast(factor, to=int(matmul.dtype))
        x = op.MatMul(x, factor) if matmul.side == 1 else op.MatMul(factor, x)
    return x


def detach(model: ir.Model) -> list[Adapter]:
    """Takes the branches out, in place, which restores the graph as it was before it was adapted."""
    adds = [node for node in model.graph.all_nodes() if _MARK in node.metadata_props]
    if not adds:
        return []
    adapted, factors = defaultdict[Mark, list[ir.Node]](list), {}
    for add in adds:
        base: ir.Node | None = add
        while base is not None and _MARK in base.metadata_props:
            base = base.inputs[0].producer() if base.inputs and base.inputs[0] else None
        try:
            mark = msgspec.json.decode(add.metadata_props[_MARK], type=Mark)
            factors[mark] = [model.graph.initializers[name].const_value.numpy() for name in (mark.a, mark.b)]  # type: ignore[union-attr]
        except (msgspec.DecodeError, KeyError):
            base = None
        if base is None or as_matmul(base) is None:
            raise Error(f"The step's copy of the original model is damaged at the adapter {label(add)!r}.")
        adapted[mark].append(base)
    op = Editor(model)
    for add in adds:
        op.substitute(total := add.outputs[0], add.inputs[0] or total)
        remove_unread(total)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Constant" and f"{_BRANCH}/" in (node.name or ""):
            remove_unread(node.outputs[0])  # the switch of a Dropout, which inference mode has already cut off
    return [Adapter(mark, list(filter(None, map(as_matmul, nodes))), *factors[mark]) for mark, nodes in adapted.items()]


def merge_adapters(model: ir.Model) -> ir.Model:
    """Folds each adapter into its weight, in place. One on a quantized weight stays a branch."""
    by_weight = grouped(detach(model), lambda adapter: adapter.matmuls[0].weight)
    if not by_weight:
        return model
    op = Editor(model)
    for weight, adapters in by_weight.items():
        matmuls = list({matmul.node: matmul for adapter in adapters for matmul in adapter.matmuls}.values())
        if any(matmul.is_quantized for matmul in matmuls):
            for adapter in adapters:
                attach(op, adapter, for_good=True)
        elif is_read_elsewhere(weight, matmuls):
            copy = op.initializer(f"{weight.name}.merged", _merged(weight, adapters))
            for matmul in matmuls:
                _redirect(op, replace(matmul, weight=copy))
        else:
            weight.const_value = _merged(weight, adapters)
    return model


def is_read_elsewhere(weight: ir.Value, matmuls: Sequence[WeightMatMul]) -> bool:
    adapted = {(matmul.node, matmul.side) for matmul in matmuls}
    return any(use not in adapted for use in _final_uses(weight))


def _final_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int] | None]:
    """The uses of the value, past casts and transposes. None stands for an output of the graph."""
    if value.is_graph_output():
        yield None
    for node, index in value.uses():
        if qualified_name(node) in KEEPING_A_MATRIX:
            yield from _final_uses(node.outputs[0])
        elif qualified_name(node) not in SHAPE_READERS:
            yield node, index


def _merged(weight: ir.Value, adapters: Sequence[Adapter]) -> ir.TensorProtocol:
    """The weight plus its adapters, computed when it is written, so that only one is in memory at a time."""
    base = weight.const_value
    assert base is not None

    def compute() -> ir.TensorProtocol:
        exact = base.numpy().astype(np.float64)
        for adapter in adapters:
            mark = adapter.mark
            rows = (exact if mark.outputs_first else exact.T)[slice(*mark.columns or [None])]
            rows += mark.scale * adapter.b.astype(np.float64) @ adapter.a.astype(np.float64)
        with np.errstate(over="ignore"):
            rounded = exact.astype(base.dtype.numpy(), order="C")
        if (np.isfinite(rounded) != np.isfinite(exact)).any():
            raise Error(f"{weight.name!r} with its adapter has outgrown the model's type, {base.dtype.name.lower()}.")
        return ir.Tensor(rounded, base.dtype)

    return ir.LazyTensor(compute, base.dtype, ir.Shape(base.shape.numpy()), name=weight.name)


def _redirect(op: Editor, matmul: WeightMatMul) -> None:
    """Makes the matmul read its weight through views of its own."""
    old, value = matmul.node.inputs[matmul.side], matmul.weight
    with op.before(matmul.node, label(matmul.node)):
        for view in matmul.views:
            (value,) = op.emit(view.op_type, [value], view.attributes)
    matmul.node.replace_input_with(matmul.side, value)
    if old is not None:
        remove_unread(old)

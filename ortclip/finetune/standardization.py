"""Standardizes an input while the model trains. The export folds that into the first layer, and takes raw values."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from ortclip.files import Array
from ortclip.finetune.matmul import WeightMatMul, as_matmul
from ortclip.graph.dataflow import remove_unread
from ortclip.graph.editor import Editor, redirect
from ortclip.graph.tensor import FLOAT
from ortclip.graph.traits import MATMULS, RESHAPES, SHAPE_READERS, behind, constant_of

# Marks the division, whose operands lead to the rest.
_MARK = "ortclip.standardization"
# A layer whose results are larger was not made for such inputs.
_MOST_AT_EASE = 10


def linear_layer(output: ir.Value | None) -> tuple[ir.Value, ...]:
    """The weight and the bias of the linear layer that makes this value, if it has both to itself."""
    if output is None or (node := behind(output, RESHAPES).producer()) is None:
        return ()
    pairs: list[tuple[ir.Node | None, ir.Value | None]]
    if node.op_type == "Gemm" and len(node.inputs) == 3 and node.attributes.get_float("beta", 1) == 1:
        pairs = [(node, node.inputs[2])]
    else:
        sides = (node.inputs, node.inputs[::-1]) if node.op_type == "Add" else ()
        pairs = [(x.producer(), bias) for x, bias in sides if x is not None]
    for maker, bias in pairs:
        matmul = maker and as_matmul(maker)
        if not matmul or matmul.is_quantized or bias is None or not bias.is_initializer():
            continue
        if (maker is node or len(matmul.node.inputs) == 2) and len(matmul.weight.uses()) == len(bias.uses()) == 1:
            return matmul.weight, bias
    return ()


def first_layer(x: ir.Value, trainable: Container[str] | None = None) -> WeightMatMul | None:
    """The matmul that is the only reader of `x`, but for copies, if it has its weight to itself."""
    readers = [node for node in x.consumers() if node.op_type not in SHAPE_READERS]
    if len(readers) == 1 and readers[0].op_type in ("Identity", "Cast", "Flatten"):
        return first_layer(readers[0].outputs[0], trainable)
    if len(readers) != 1 or not (matmul := as_matmul(readers[0])) or matmul.is_quantized or matmul.side != 1:
        return None
    is_plain = matmul.node.attributes.get_float("alpha", 1) == 1 and not matmul.node.attributes.get_int("transA")
    is_wide = x.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE, None) and matmul.dtype.bitwidth >= 32
    trains = trainable is None or matmul.weight.name in trainable
    return matmul if is_plain and is_wide and trains and len(matmul.weight.uses()) == 1 else None


def is_taken_raw(x: ir.Value) -> bool:
    """Whether only linear layers get its values, perhaps joined with others. So the model has no scaler of its own."""
    readers = [node for node in x.consumers() if node.op_type not in SHAPE_READERS]
    passes_on = (
        node.op_type in MATMULS or (node.op_type in (*RESHAPES, "Concat") and is_taken_raw(node.outputs[0]))
        for node in readers
    )
    return x.dtype in (FLOAT, None) and bool(readers) and all(passes_on)


def is_at_ease(x: ir.Value, rows: Array) -> bool:
    """Whether the first layer's results for these rows are of a usual size."""
    weight, bias = _numbers(first_layer(x))
    return bool(np.sqrt(np.mean((rows @ weight + (0 if bias is None else bias)) ** 2)) < _MOST_AT_EASE)


def add_standardization(
    model: ir.Model, x: ir.Value, mean: Array, spread: Array, trainable: Container[str], *, keeps_results: bool
) -> Array:
    """With `keeps_results`, the layer changes to make up for it. Returns the mean, or 0 if it has no bias to do so."""
    layer, edit = first_layer(x), Editor(model)
    takes_mean = layer is not None and (own := _bias(layer)) is not None and own.name in trainable
    if keeps_results and layer is not None:
        weight, bias = _numbers(layer)
        mean = mean if takes_mean else 0 * mean
        _store(layer, weight * spread[:, None], None if bias is None else bias + mean @ weight)
    x, dtype = (x, FLOAT) if layer is None else (layer.x, layer.dtype)
    uses = list(x.uses()) if layer is None else [(layer.node, 0)]
    with edit.before(model.graph[0] if layer is None else layer.node, "standardization"):
        centred, divisor = edit.Sub(x, mean.astype(dtype.numpy())), edit.constant(spread.astype(dtype.numpy()))
        with edit.marking({_MARK: ""} if takes_mean or (layer is not None and not mean.any()) else {}):
            redirect(uses, edit.Div(centred, divisor))
    return mean


def fold_standardization(model: ir.Model) -> ir.Model:
    """Where there is no one first layer, or it trains no bias to take the mean in, the two nodes stay."""
    for division in [node for node in model.graph if _MARK in node.metadata_props]:
        del division.metadata_props[_MARK]
        (centred, spread), layer = division.inputs, first_layer(division.outputs[0])
        subtraction = None if centred is None else centred.producer()
        assert subtraction is not None and layer is not None
        (x, mean), (weight, bias) = subtraction.inputs, _numbers(layer)
        means, spreads = (np.asarray(value and constant_of(value), np.float64) for value in (mean, spread))
        assert x is not None and (bias is not None or not means.any())
        weight = weight / spreads[:, None]
        _store(layer, weight, None if bias is None else bias - means @ weight)
        redirect([(layer.node, 0)], x)
        remove_unread(division.outputs[0])
    return model


def _bias(layer: WeightMatMul) -> ir.Value | None:
    result = layer.node.outputs[0]
    ends = [result, *(node.outputs[0] for node in result.consumers() if len(result.uses()) == 1)]
    found = next((own[1] for own in map(linear_layer, ends) if own[:1] == (layer.weight,)), None)
    return found if found is not None and found.const_value and found.const_value.size == layer.sizes[1] else None


def _numbers(layer: WeightMatMul | None) -> tuple[Array, Array | None]:
    """The weight as [inputs, outputs], and the bias, in float64."""
    assert layer is not None
    weight, bias = (constant_of(x, defaults=True) for x in (layer.weight, _bias(layer)))
    assert weight is not None
    weight, bias = weight.astype(np.float64), None if bias is None else bias.astype(np.float64)
    return weight.T if layer.outputs_first else weight, bias


def _store(layer: WeightMatMul, weight: Array, bias: Array | None) -> None:
    for value, array in ((layer.weight, weight.T if layer.outputs_first else weight), (_bias(layer), bias)):
        if value is not None and value.dtype is not None and array is not None:
            value.const_value = ir.tensor(np.ascontiguousarray(array, value.dtype.numpy()), name=value.name)

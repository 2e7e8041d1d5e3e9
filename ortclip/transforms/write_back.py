"""Puts trained weights into each file that holds them, such as the cached and the merged decoder.

Exporters number weights anew in each file, so a copy is known by its untrained values. Where equal tensors have
trained apart, as the zero biases of a fresh model do, names decide.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error
from ortclip.files import Array
from ortclip.format.signature import METADATA_KEY
from ortclip.frontends.encoder_decoder import HOME, MERGED_SUFFIX, digest
from ortclip.frontends.parameters import why_constant
from ortclip.frontends.repair import evidence
from ortclip.frontends.repair.metadata import Inventory
from ortclip.graph.editor import Editor, Use, bypass, redirect
from ortclip.graph.io import load_model
from ortclip.graph.tensor import FLOAT_TYPES
from ortclip.iterables import grouped

# Trained tensors, each with the readers that get it.
_Groups = list[tuple[Array, list[Use]]]


class Mismatch(Error):
    """A file cannot take the trained weights."""


@dataclass
class _Reading:
    """One node's reading of a weight, under the names of the file that the node comes from."""

    file: str | None
    node: str | None
    index: int
    weight: str
    trained: Array


class TrainedWeights:
    def __init__(self, untrained: ir.Model, trained: ir.Model) -> None:
        """Both are the model that the step was made from."""
        now = {(node.name, index): data for _, data, uses in _weights(trained) for node, index in uses}
        before = {(node.name, index) for _, _, uses in _weights(untrained) for node, index in uses}
        if before != now.keys() or _operators(untrained) != _operators(trained):
            raise Mismatch("the tuned model has other layers")
        elements = cache(lambda node, index: now[node, index].numpy())
        first = {id(data): place for place, data in now.items()}
        self._readings: defaultdict[object, list[_Reading]] = defaultdict(list)
        for value, data, uses in _weights(untrained):
            readings, weight = self._readings[digest(data.numpy())], _own_name(value)
            for node, index in uses:
                file, name = node.meta.get(HOME, (None, node.name))
                readings.append(_Reading(file, name, index, weight, elements(*first[id(now[node.name, index])])))

    def written_into(self, path: Path, *, may_have_more: bool = False) -> ir.Model:
        """The file's model with the trained weights. Raises `Mismatch` rather than leave one as it was."""
        model = load_model(path)
        if METADATA_KEY in model.metadata_props:
            raise Mismatch(f"{path.name} is a training step")
        editor, inventory = Editor(model), Inventory(model.graph)
        changes = {}
        for value, data, uses in _weights(model):
            if (groups := self._for_readers(path.name, value, data.numpy(), uses)) is not None:
                changes[value] = groups
            elif uses and not may_have_more and _is_learnt(value, model, inventory):
                raise Mismatch(f"the weight {value.name!r} of {path.name} is not one of the trained model's")
        for value, groups in changes.items():
            _assign(editor, value, groups)
        return model

    def _for_readers(self, file: str, value: ir.Value, old: Array, uses: list[Use]) -> _Groups | None:
        """None if the model had no such tensor, nor its transpose."""
        for turn in (np.asarray, np.transpose)[: 1 + (old.ndim == 2)]:
            if readings := self._readings.get(digest(turn(old))):
                found = [(_chosen(readings, file, value, use, turn(old)), use) for use in uses]
                groups = grouped(found, lambda pair: id(pair[0])).values()
                return [(turn(pairs[0][0]), [use for _, use in pairs]) for pairs in groups]
        return None


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    """An initializer's or a Constant's tensor, also through the Identity by which TorchScript merges equal ones."""
    node = value.producer()
    if node is None:
        return value.const_value
    if node.op_type == "Identity" and (kept := node.inputs[0]) is not None and kept.is_initializer():
        return None if value.is_graph_output() else kept.const_value
    return node.attributes.get_tensor("value") if node.op_type == "Constant" and not value.is_graph_output() else None


def _weights(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol, list[Use]]]:
    """Floats and quantized matrices, each with its readers. The initializers come first."""
    initializers = [value for graph in model.graphs() for value in graph.initializers.values()]
    for value in (*initializers, *(value for node in model.graph.all_nodes() for value in node.outputs)):
        if (data := _stored(value)) is not None and (data.dtype in FLOAT_TYPES or _is_quantized(data)):
            yield value, data, [use for use in value.uses() if _stored(use.node.outputs[0]) is None]


def _is_quantized(data: ir.TensorProtocol) -> bool:
    return data.dtype not in (ir.DataType.STRING, ir.DataType.BOOL) and data.dtype.bitwidth <= 8 < data.size


def _operators(model: ir.Model) -> set[tuple[str | None, str]]:
    return {(node.name, node.op_type) for node in model.graph.all_nodes() if _stored(node.outputs[0]) is None}


def _own_name(value: ir.Value) -> str:
    return MERGED_SUFFIX.sub("", value.meta.get(HOME, (None, value.name))[1] or "")


def _is_learnt(value: ir.Value, model: ir.Model, inventory: Inventory) -> bool:
    if not value.is_initializer():
        return evidence.is_multiplied(value) or evidence.is_looked_up(value)
    return value.dtype not in FLOAT_TYPES or not why_constant(value, model, inventory)


def _chosen(readings: list[_Reading], file: str, value: ir.Value, use: Use, old: Array) -> Array:
    """What one reader gets, of the tensors that began as `old`."""
    node, index = use
    is_distinctive = bool((old != old.flat[:1]).any())
    if is_distinctive and len({id(x.trained) for x in readings}) == 1:
        return readings[0].trained
    half = [x for x in readings if x.file is None or x.file.startswith("encoder") == file.startswith("encoder")]
    by_weight = [x for x in half if x.weight == _own_name(value) and not evidence.is_generated(x.weight)]
    # A numbered node's name means nothing in another graph.
    is_scoped, is_main = (node.name or "").startswith("/"), getattr(node.graph, "name", "") != "then_branch"
    by_node = [
        x for x in half if (x.node, x.index) == (node.name, index) and (is_scoped or (is_main and x.file == file))
    ]
    for chosen in (by_weight, by_node):
        if len({id(x.trained) for x in chosen}) == 1:
            return chosen[0].trained
    if all(np.array_equal(x.trained, old) for x in readings):
        return readings[0].trained
    raise Mismatch(f"the weight {value.name!r} of {file} equals several others, and no name tells which it is")


def _assign(editor: Editor, value: ir.Value, groups: _Groups) -> None:
    """Readers that shared a tensor get their own where theirs has moved apart."""
    for array, uses in groups[1:]:
        redirect(uses, editor.initializer(value.name or "", array))
    if not groups or (data := _stored(value)) is None or np.array_equal(data.numpy(), groups[0][0]):
        return
    tensor = ir.Tensor(groups[0][0], data.dtype, name=value.name)
    if (node := value.producer()) is None:
        value.const_value = tensor
    elif node.graph is not None:
        node.graph.register_initializer(own := ir.val(value.name, data.dtype, tensor.shape, const_value=tensor))
        bypass(node, own)
        editor.model.ir_version = max(editor.model.ir_version, 4)

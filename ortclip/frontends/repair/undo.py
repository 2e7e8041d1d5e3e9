"""Takes the repairs out again: the model gets back the nodes, names and layouts of its file, with the new numbers."""

import base64
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ortclip.format.signature import TRAINING_KEY
from ortclip.frontends.repair.history import ADDED, StoredTensor, nested_graphs, take_changes
from ortclip.graph.dataflow import reads, remove_unread
from ortclip.graph.editor import Editor, Use, redirect
from ortclip.graph.io import aliased
from ortclip.iterables import postorder

# Under this key of a restored value's `meta`: the names of the initializers that its elements come from.
SOURCES = "ortclip.sources"
# The input that each of these passes on, where a repair has added it for training.
_PASSED_ON = {"Dropout": 0, "Identity": 0, "Where": 2}


@dataclass
class _Restored:
    """What some of the readers of one stored tensor need now."""

    stored: StoredTensor
    data: ir.TensorProtocol
    # Its name if it has moved apart from the others.
    wish: str
    sources: set[str]
    uses: list[Use] = field(default_factory=list)


def undo_repairs(model: ir.Model) -> None:
    """Tensors that the file had merged stay apart if they differ by now, and a restored bias stays unless it is 0."""
    wanted, unlinked = _unlink(model)
    for value in unlinked:
        remove_unread(value)
    _remove_added_nodes(model.graph)

    apart: list[_Restored] = []
    nodes: list[tuple[int, ir.Graph, ir.Node]] = []
    # An Identity comes after the tensor that it copies.
    for (graph, _), tensors in sorted(wanted.items(), key=lambda item: item[1][0].stored.copy_of is not None):
        held = graph.initializers.get(tensors[0].stored.name)
        for tensor in sorted(tensors, key=lambda tensor: tensor.stored.name not in tensor.sources):
            if held is None:
                held = _as_stored(tensor, graph, nodes)
            elif not held.uses():  # it has stayed for being an input
                held.const_value, held.shape = tensor.data, ir.Shape(tensor.stored.dims)
            elif not _are_equal(held.const_value, tensor.data):
                apart.append(tensor)
                continue
            held.meta[SOURCES] = held.meta.get(SOURCES, set()) | tensor.sources
            redirect(tensor.uses, held)
    _put_back(nodes)
    _keep_apart(model, apart)


def _remove_added_nodes(graph: ir.Graph) -> None:
    for node in reversed([node for node in graph.all_nodes() if ADDED in node.metadata_props]):
        del node.metadata_props[ADDED]
        is_for_training = node.metadata_props.pop(TRAINING_KEY, None) is not None
        if is_for_training and node.graph is not None and node.op_type in _PASSED_ON:
            node.outputs[0].replace_all_uses_with(node.inputs[_PASSED_ON[node.op_type]])  # type: ignore[arg-type]
        remove_unread(node.outputs[0])


def _unlink(model: ir.Model) -> tuple[dict[tuple[ir.Graph, str], list[_Restored]], list[ir.Value]]:
    """Empties each input that a repair changed. Returns what belongs there by graph and name, and what was there."""
    found: defaultdict[tuple[ir.Graph, str], dict[ir.Value, _Restored]] = defaultdict(dict)
    unlinked = []
    for graphs in list(nested_graphs(model.graph)):
        for node in graphs[-1]:
            for index, stored in take_changes(node).items():
                if index >= len(node.inputs) or (value := node.inputs[index]) is None:
                    continue
                if stored is not None:
                    tensors = found[graphs[stored.depth], stored.name]
                    if value not in tensors:
                        tensors[value] = _folded(value, stored, model.opset_imports[""])
                    tensors[value].uses.append((node, index))
                    node.replace_input_with(index, None)
                elif node.op_type == "Dropout" or (value.const_value and not value.const_value.numpy().any()):
                    node.resize_inputs(index)
                unlinked.append(value)
    return {place: list(tensors.values()) for place, tensors in found.items()}, unlinked


def _folded(value: ir.Value, stored: StoredTensor, opset: int) -> _Restored:
    """The elements are computed when they are written, so that a large model is never in memory twice."""
    if value.const_value is not None:
        return _Restored(stored, aliased(value.const_value), value.name or "", {value.name or ""})
    nodes = list(postorder(filter(None, [value.producer()]), ir.Node.predecessors))
    initializers = [x for node in nodes for x in reads(node) if x.is_initializer()]
    leaves = {x.name or "": x.const_value for x in initializers if x.const_value is not None}
    dtype = next(x.dtype for x in leaves.values() if x.dtype.is_floating_point())
    # A copy, which outlives the nodes' links.
    formula = onnx.GraphProto(node=map(ir.serde.serialize_node, nodes))

    def compute() -> ir.TensorProtocol:
        feeds = {name: x.numpy() for name, x in leaves.items()}
        [found] = ReferenceEvaluator(formula, opsets={"": opset}).run(formula.node[-1].output, feeds)
        result = np.asarray(found, dtype.numpy(), order="C")
        if stored.exact is not None:
            exact = np.frombuffer(base64.b64decode(stored.exact), result.dtype).reshape(result.shape)
            result = np.where(result == np.exp(np.log(exact)), exact, result)
        return ir.Tensor(result, dtype)

    data = ir.LazyTensor(compute, dtype, ir.Shape(stored.dims))
    return _Restored(stored, data, stored.name, set(leaves))


def _as_stored(tensor: _Restored, graph: ir.Graph, nodes: list[tuple[int, ir.Graph, ir.Node]]) -> ir.Value:
    """An initializer of `graph`, or the result of a node, which is added to `nodes`."""
    stored = tensor.stored
    value = ir.val(stored.name, tensor.data.dtype, stored.dims, const_value=tensor.data, metadata_props=stored.metadata)
    copied = graph.initializers.get(stored.copy_of or "")
    if stored.node is None or (stored.copy_of and not (copied and _are_equal(copied.const_value, tensor.data))):
        graph.register_initializer(value)
    else:
        name, place = stored.node
        inputs, attributes = ([copied], {}) if copied else ([], {"value": tensor.data})
        node = ir.node("Identity" if copied else "Constant", inputs, attributes, outputs=[value], name=name)
        nodes.append((place, graph, node))
    return value


def _put_back(nodes: list[tuple[int, ir.Graph, ir.Node]]) -> None:
    for graph in dict.fromkeys(graph for _, graph, _ in nodes):
        others, own = list(graph), sorted((entry for entry in nodes if entry[1] is graph), key=lambda entry: entry[0])
        for earlier, (place, _, node) in enumerate(own):
            graph.insert_before(others[min(place - earlier, len(others) - 1)], node)
        graph.sort()  # a new head may have cut nodes off, and moved the places


def _keep_apart(model: ir.Model, tensors: list[_Restored]) -> None:
    editor = Editor(model)
    for tensor in tensors:
        value = editor.initializer(tensor.wish, tensor.data)
        value.meta[SOURCES] = tensor.sources
        if tensor.wish == tensor.stored.name:
            value.metadata_props.update(tensor.stored.metadata)
        redirect(tensor.uses, value)


def _are_equal(first: ir.TensorProtocol | None, second: ir.TensorProtocol) -> bool:
    return first is not None and first.shape == second.shape and first.tobytes() == second.tobytes()

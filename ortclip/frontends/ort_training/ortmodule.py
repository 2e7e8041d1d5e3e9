"""The graphs that ORTModule saves with `DebugOptions(save_onnx=True)`. They hold neither weights nor a loss."""

from collections.abc import Mapping

import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.files import Array
from ortclip.frontends.ort_training.operators import standardized
from ortclip.frontends.parameters import find_constants, float_initializers
from ortclip.frontends.source import Source
from ortclip.frontends.weights import bind_weights
from ortclip.graph.editor import Editor
from ortclip.graph.extract import keep_only
from ortclip.graph.io import FILES, files_of

_PREFIX = "_original_module."
_FOUND = "Found a graph saved by ORTModule. Its backward pass is built from standard operators."


def is_ortmodule_graph(model: ir.Model) -> bool:
    return bool(_parameters(model)) or any(node.op_type in ("YieldOp", "PythonOp") for node in model.graph)


def read_ortmodule_graph(model: ir.Model, weights: Mapping[str, Array]) -> Source:
    """`weights` is the module's state_dict. Parameters get back the names that they have there."""
    graph, with_gradient = model.graph, None
    if (handover := next((node for node in graph if node.op_type == "YieldOp"), None)) is not None:
        with_gradient = {(value.name or "").removeprefix(_PREFIX).removesuffix("_grad") for value in graph.outputs}
        keep_only(model, _outputs(Editor(model), handover))
    files, model = files_of(model), standardized(model)
    model.meta[FILES] = files

    known = {name.removeprefix(_PREFIX): array for name, array in weights.items()}
    taken, values = set(ir.convenience.create_value_mapping(model.graph)), {}
    # Older releases put no prefix on parameters.
    named = {*known, *(with_gradient or ())}
    parameters = _parameters(model) or {x.name or "": x for x in model.graph.inputs if x.name in named}
    if missing := [name for name, value in parameters.items() if name not in known and value.uses()]:
        problem = "weights: has no value for" if weights else "ORTModule saves its graphs without weights, such as"
        raise Error(
            f"{problem} {listing(missing)}. "
            "Save the module's whole state_dict as a safetensors or .npz file, and give it as weights."
        )
    for name, value in parameters.items():
        if name not in known:
            model.graph.inputs.remove(value)
            continue
        value.name = value.name if name in taken else name
        values[value.name or ""] = known[name]
    if values:
        bind_weights(model, values)

    # Only the graphs with a backward pass tell parameters from buffers.
    trainable = {name for name in values if name.removeprefix(_PREFIX) in (with_gradient or ())}
    constants = {name: why for name, why in find_constants(model).items() if name not in trainable}
    others = float_initializers(model).keys() - (values if with_gradient is None else trainable)
    frozen = dict.fromkeys(others, "ORTModule computed no gradient for it")
    return Source(model, constants, notes=[_FOUND], frozen=frozen, biased_variance=True)


def _parameters(model: ir.Model) -> dict[str, ir.Value]:
    """Parameters and buffers, by their names in the module."""
    inputs = {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}
    return {name.removeprefix(_PREFIX): value for name, value in inputs.items() if name.startswith(_PREFIX)}


def _outputs(op: Editor, handover: ir.Node) -> list[ir.Value]:
    """What YieldOp hands to PyTorch, under the names that the module's other graphs use."""
    outputs = []
    for index, value in enumerate(filter(None, handover.inputs)):
        if not (value.name or "").startswith("output-"):
            with op.before(handover):
                copy = op.Identity(value)
            copy.name, copy.type, copy.shape = f"output-{index}", value.type, value.shape
            value = copy
        outputs.append(value)
    return outputs

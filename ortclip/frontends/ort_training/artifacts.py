"""What `generate_artifacts` writes: a training model, with its checkpoint and its optimizer model beside it."""

import base64
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.files import Array, PathLike, as_path
from ortclip.frontends.ort_training.appended_loss import detach_loss
from ortclip.frontends.ort_training.checkpoint import Checkpoint, read_checkpoint
from ortclip.frontends.ort_training.folder import beside
from ortclip.frontends.ort_training.operators import standardized
from ortclip.frontends.ort_training.optimizer import as_written, optimizer_state, read_optimizer
from ortclip.frontends.ort_training.own_backward import with_gradients_as_outputs
from ortclip.frontends.parameters import find_constants, float_initializers
from ortclip.frontends.source import Source
from ortclip.frontends.weights import bind_weights
from ortclip.graph.extract import keep_only
from ortclip.graph.io import FILES, files_of, load_model, to_proto

ACCUMULATOR = "InPlaceAccumulatorV2"
BUFFER = "_grad.accumulation.buffer"
# The metadata in which ortclip's own training models keep the forward pass that they were made from.
_FORWARD = "ortclip.forward"
_FOUND = "Found a training model from onnxruntime-training's generate_artifacts."
_REBUILT = "Its backward pass is built again from standard operators, so the step runs on stock onnxruntime."
_KEPT = "Its own gradient operators stay, so the step runs only on onnxruntime-training."


def is_training_model(model: ir.Model) -> bool:
    return any(node.op_type == ACCUMULATOR for node in model.graph)


def read_artifacts(
    model: ir.Model, path: Path | None, checkpoint: PathLike | None, weights: Mapping[str, Array], keep_backward: bool
) -> Source:
    """`weights` replace the checkpoint's. `path` is None for a model that was given in memory."""
    graph, trainable = model.graph, list(_gradients(model, path))
    keep_backward &= _FORWARD not in model.metadata_props  # that backward pass is ortclip's either way
    saved = _checkpoint(path, checkpoint, needed=not weights)
    values = _values(model, saved, weights, trainable)
    bind_weights(model, values)
    shapes = {name: graph.initializers[name].shape for name in trainable}
    state = {} if saved is None else optimizer_state(saved, shapes)
    defaults, optimizer_note = _optimizer(path, saved)
    notes = [f"{_FOUND} {_KEPT if keep_backward else _REBUILT}", *_describe(saved, weights), optimizer_note]
    files = [*files_of(model), *([saved.path] if saved else [])]
    files += [beside(path, name) for name in ("optimizer_model.onnx", "eval_model.onnx")] if path else []

    forward = forward_pass(model, path)
    if _FORWARD in model.metadata_props:
        bind_weights(forward, {x.name: values[x.name] for x in forward.graph.inputs if x.name in values})
    loss = detach_loss(forward, set(values))

    constants = {name: why for name, why in find_constants(forward).items() if name not in trainable}
    frozen = dict.fromkeys(float_initializers(forward).keys() - trainable, "not in requires_grad")
    source = Source(forward, constants, defaults=defaults | {"loss": loss}, frozen=frozen)
    if keep_backward:
        gradients, own_loss = _gradients(model, path), graph.outputs[0].name
        model = with_gradients_as_outputs(model, gradients)
        source = Source(
            model,
            dict.fromkeys(float_initializers(model).keys() - trainable, "the graph has no gradient for it"),
            {name: value.name or "" for name, value in gradients.items()},
            defaults | {"loss": own_loss},
            seed=f"{own_loss}_grad",
            forward=source,
        )
    source.model.meta[FILES] = files
    source.state, source.notes, source.biased_variance = state, notes, True
    return source


def forward_pass(model: ir.Model, path: Path | None) -> ir.Model:
    """A training model's forward pass, in standard operators. Its first output is the loss."""
    if _FORWARD in model.metadata_props:
        try:
            return load_model(onnx.load_from_string(base64.b64decode(model.metadata_props[_FORWARD])))
        except Exception as error:  # the decoders raise many kinds, and all mean the same here
            raise Error(f"{path or 'The model'}: its metadata is damaged. Generate the artifacts again.") from error
    forward = model.clone()
    results = [x for x in forward.graph.outputs if (node := x.producer()) is None or node.op_type != ACCUMULATOR]
    if not results or results[0] is not forward.graph.outputs[0]:
        raise Error(f"{path or 'The model'}: its first output is not a loss. Generate the artifacts again.")
    keep_only(forward, results)
    return standardized(forward)


def attach_forward_pass(model: ir.Model, forward: ir.Model) -> None:
    """Embeds the forward pass in a training model, whose own forward nodes are lowered and no longer the user's."""
    model.metadata_props[_FORWARD] = base64.b64encode(to_proto(forward).SerializeToString()).decode()


def batch_and_parameters(
    model: ir.Model, path: Path, saved: Checkpoint
) -> tuple[list[str], dict[str, ir.Value], list[str]]:
    """Sorts a training model's inputs, and names those that train. It refuses the checkpoint of another model."""
    trainable, inputs = list(_gradients(model, path)), {x.name or "": x for x in model.graph.inputs}
    known = _values(model, saved, {}, trainable) if saved.parameters else {*trainable, *saved.frozen}
    names = itertools.takewhile(lambda name: not name.endswith(BUFFER), inputs)
    batch = [name for name in names if name not in known and not inputs[name].is_initializer()]
    return batch, {name: x for name, x in inputs.items() if name in known}, trainable


def _gradients(model: ir.Model, path: Path | None) -> dict[str, ir.Value]:
    """The gradient of each trainable parameter."""
    inputs = {value.name for value in model.graph.inputs}
    gradients: dict[str, ir.Value] = {}
    for node in model.graph:
        if node.op_type == ACCUMULATOR:
            buffer, gradient, *_ = (*node.inputs, None, None)
            if _FORWARD in model.metadata_props and buffer is not None and not (buffer.name or "").endswith(BUFFER):
                continue  # it writes a running statistic
            name = "" if buffer is None else (buffer.name or "").removesuffix(BUFFER)
            if gradient is None or f"{name}{BUFFER}" not in inputs or name not in {*inputs, *model.graph.initializers}:
                raise Error(f"{path or 'The model'}: the node {node.name!r} accumulates no parameter's gradient.")
            gradients[name] = gradient
    return gradients


def _checkpoint(model: Path | None, given: PathLike | None, *, needed: bool) -> Checkpoint | None:
    if given is not None:
        return read_checkpoint(as_path(given))
    usual = None if model is None else beside(model, "checkpoint")
    if usual is not None and usual.exists():
        return read_checkpoint(usual)
    if needed:
        problem = "A training model holds no weights" if usual is None else f"{usual}: no such file"
        raise Error(f"{problem}. Give the model's checkpoint with the checkpoint option, or its weights with weights.")
    return None


def _values(
    model: ir.Model, saved: Checkpoint | None, weights: Mapping[str, Array], trainable: list[str]
) -> dict[str, Array]:
    """The value of every parameter."""
    inputs = {value.name or "": value for value in model.graph.inputs}
    stored = {} if saved is None else {name: x for name, x in saved.parameters.items() if name not in weights}
    values = {name: x for name, x in (stored | dict(weights)).items() if name in {*inputs, *model.graph.initializers}}
    if weights and not weights.keys() & values.keys():
        raise Error(f"weights: the graph has no parameter named {listing(weights)}.")
    # The inputs are the batch, then the parameters, frozen or not, then the accumulators' buffers.
    names = list(inputs)
    first = min((index for index, name in enumerate(names) if name in values or name in trainable), default=0)
    last = min(index for index, name in enumerate(names) if name.endswith(BUFFER))
    if missing := [name for name in dict.fromkeys((*names[first:last], *trainable)) if name not in values]:
        owner = "weights" if saved is None else saved.path
        nominal = " It is a nominal checkpoint, which has only names." if saved and not saved.parameters else ""
        raise Error(
            f"{owner}: has no value for the parameter {listing(missing)}.{nominal} "
            "Use a full checkpoint of this graph, or supply the rest with weights."
        )
    for name, array in stored.items():
        if saved is None or name not in inputs:
            continue
        if inputs[name].shape not in (None, array.shape) or inputs[name].dtype != ir.DataType.from_numpy(array.dtype):
            raise Error(
                f"{saved.path}: belongs to another model: {name!r} is {array.dtype}{list(array.shape)}, "
                f"but the graph needs {inputs[name].dtype}{inputs[name].shape}."
            )
        if name in trainable and not np.isfinite(array).all():
            raise Error(
                f"{saved.path}: {name!r} holds NaN or inf, so that run had diverged. Use an earlier checkpoint."
            )
    return values


def _optimizer(model: Path | None, saved: Checkpoint | None) -> tuple[dict[str, Any], str]:
    near = model or (saved.path if saved else None)
    file = None if near is None else beside(near, "optimizer_model.onnx")
    options, note = {}, "There is no optimizer_model.onnx beside it, so the optimizer and the clip are ortclip's."
    if file is not None and file.exists():
        options = read_optimizer(file)
        clip = "no clip" if options["max_norm"] is None else f"a clip at {options['max_norm']}"
        note = f"{file.name!r} gives the defaults: {options['optimizer']['name']}, and {clip}."
    if saved is not None and saved.progress is not None:
        options["optimizer"] = options.get("optimizer", {}) | {"lr": as_written(saved.progress.lr)}
    return options, note


def _describe(saved: Checkpoint | None, weights: Mapping[str, Array]) -> list[str]:
    if saved is None:
        return []
    notes = [f"The weights come from {saved.path.name!r}{', but for those in weights' if weights else ''}."]
    if (progress := saved.progress) is not None:
        notes.append(
            f"Training resumes after update {progress.updates}. The checkpoint's learning rate is "
            f"{as_written(progress.lr):g}; it does not record set_learning_rate or a scheduler, so give those again."
        )
    if saved.properties:
        notes.append(f"The checkpoint's properties: {saved.properties!r}.")
    return notes

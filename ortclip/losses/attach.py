"""Connects losses to a model's outputs, and adds the inputs that they need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from ortclip.errors import Error, first_line, suggestion
from ortclip.format.signature import IGNORED_LABEL
from ortclip.graph import shapes
from ortclip.graph.builder import Builder, declared_dims
from ortclip.graph.dims import Dims, product, symbol
from ortclip.graph.io import load_model
from ortclip.graph.meaning import LOGITS, PROBABILITIES, Meanings, source_of
from ortclip.graph.opset import modernized
from ortclip.graph.replay import Replay, origin
from ortclip.graph.tensor import FLOAT, HALF_TYPES, INT64, Tensor
from ortclip.graph.traits import VIEWS
from ortclip.losses.decoders import is_decoder
from ortclip.losses.formulas import FORMULAS, Total, class_axis
from ortclip.losses.logits import binary_logits, class_logits
from ortclip.losses.loss import BUILT_IN, Loss
from ortclip.losses.reading import Reading
from ortclip.losses.terms import Term, as_term, totals_in


@dataclass
class Attached:
    """A model's inputs and outputs while losses are added to it."""

    op: Builder
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    # Replays a user's function, with its inputs bound.
    replay: Callable[[Builder, dict[ir.Value, Tensor]], Replay]
    # The other tensors that the model computes, which a loss may name too.
    inner: Mapping[str, Tensor] = field(default_factory=dict)
    classes: dict[str, int | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Each built-in loss, with the output and the labels that it compares.
    compared: list[tuple[Loss, Tensor, Tensor]] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)

    @cached_property
    def meanings(self) -> Meanings:
        return Meanings(self.op)


def attach_losses(model: Attached, losses: Sequence[Loss]) -> list[Term]:
    """The means whose sum is the loss."""
    with model.op.scope("loss"):
        return [
            as_term(model.op, total, loss.weight)
            for loss in losses
            for total in _attach(model, _guessed(model, loss) if loss.name is None else loss)
        ]


def _guessed(model: Attached, loss: Loss) -> Loss:
    scalars = [name for name, x in model.outputs.items() if x.is_float and x.known_dims == ()]
    if scalars and loss == type(loss)(weight=loss.weight):
        name, why = "loss" if "loss" in scalars else scalars[0], "it is a scalar output"
        loss = replace(loss, output=name)
    else:
        name, why = _guess_for(model, loss, *_output(model, loss))
    model.notes.append(f"No loss was given, so {name!r} is a guess: {why}. Choose another with the loss option.")
    return replace(loss, name=name)


def _guess_for(model: Attached, loss: Loss, name: str, output: Tensor) -> tuple[str, str]:
    """A built-in loss, and why."""
    if loss.follows_graph and loss.class_axis is None:
        if model.meanings.kind(output) == PROBABILITIES and not model.meanings.are_exclusive(output):
            return "bce_with_logits", f"{name!r} holds independent probabilities"
        if loss.ignore_index == IGNORED_LABEL and is_decoder(model.op, model.inputs, output):
            return "causal_lm", f"{name!r} scores the model's own tokens under a causal mask"
    if output.rank > 1 and product(output.dims[1:]) != 1:
        classes = output.dims[class_axis(output, _with_class_axis(model, loss, output))]
        if classes != 1:
            return "cross_entropy", f"{name!r} has {classes} classes"
    return "mse", f"{name!r} has one value per row"


def _with_class_axis(model: Attached, loss: Loss, output: Tensor) -> Loss:
    if loss.class_axis is not None or not loss.follows_graph:
        return loss
    axis = model.meanings.channel_axis(output)
    is_batch = axis == 0 and not model.meanings.are_exclusive(output)
    return loss if is_batch else replace(loss, class_axis=axis)


def _kind(model: Attached, loss: Loss, output: Tensor) -> str:
    if loss.follows_graph:
        return loss.reads or model.meanings.kind(output)
    call = source_of(output, VIEWS).producer
    activation = "Sigmoid" if loss.name == "bce_with_logits" else "Softmax"
    return PROBABILITIES if call is not None and origin(call.node)[0] == activation else LOGITS


def _read(model: Attached, loss: Loss, name: str, output: Tensor) -> str:
    """What the output holds. The choice is kept, so that a batch can confirm it."""
    kind, is_unbounded = _kind(model, loss, output), model.meanings.is_unbounded(output)
    in_doubt = not (is_unbounded or loss.reads) if kind == LOGITS else kind != model.meanings.kind(output)
    axis = None if loss.name == "bce_with_logits" else class_axis(output, loss)
    model.readings.append(Reading(name, output, kind, axis, is_unbounded, in_doubt))
    return kind


def _attach(model: Attached, loss: Loss) -> list[Total]:
    if not isinstance(loss.name, str):
        return _scalar(model.op, _call_function(model, loss), f"The loss function {loss.title!r} returns")
    named = model.outputs.get(loss.name)
    if named is not None and (
        loss.name not in BUILT_IN or (named.known_dims == () and loss.output in (None, loss.name))
    ):
        model.notes.append(f"Loss: the model's output {loss.name!r}.")
        return _scalar(model.op, named, f"The output {loss.name!r} is")
    if loss.name not in BUILT_IN:
        known = [*BUILT_IN, *model.outputs]
        raise Error(f"loss: {loss.name!r} is neither built in nor an output. {suggestion(loss.name, known)}")
    return [_built_in(model, loss)]


def _scalar(op: Builder, loss: Tensor, subject: str) -> list[Total]:
    if not loss.is_float or any(isinstance(dim, int) and dim != 1 for dim in loss.known_dims or ()):
        raise Error(f"{subject} {loss}, but a loss is one float. Reduce it, or use a built-in loss.")
    if any(not isinstance(dim, int) and dim.name for dim in loss.known_dims or ()):
        raise Error(f"{subject} {loss}, with a value for each row. Reduce it to one, or use a built-in loss.")
    return totals_in(op, loss)


def _output(model: Attached, loss: Loss) -> tuple[str, Tensor]:
    floats = [name for name, x in model.outputs.items() if x.is_float and not x.is_sequence]
    name = loss.output or next((n for n in floats if model.outputs[n].known_dims != ()), next(iter(floats), None))
    known = {n: x for n, x in {**model.outputs, **model.inner}.items() if x.is_float and not x.is_sequence}
    if name not in known:
        raise Error(f"The loss needs the float output {name!r}, which the model lacks. {suggestion(name, known)}")
    return name, known[name]


def _built_in(model: Attached, loss: Loss) -> Total:
    op, (name, output) = model.op, _output(model, loss)
    if "class_axis" in BUILT_IN[loss.name]:
        usual, loss = class_axis(output, loss), _with_class_axis(model, loss, output)
        if class_axis(output, loss) != usual:
            model.notes.append(f"The classes of {name!r} lie along axis {loss.class_axis}. If not, set class_axis.")
    if "reads" in BUILT_IN[loss.name] and (kind := _read(model, loss, name, output)) != LOGITS:
        model.notes.append(f"{name!r} holds {kind.replace('_', '-')}, so the loss reads the logits behind them.")
        output = (binary_logits if loss.name == "bce_with_logits" else class_logits)(op, output, kind)
    if loss.name in ("cross_entropy", "causal_lm"):
        axis = class_axis(output, loss)
        classes = output.dims[axis]
        if classes == 1 or (loss.name == "causal_lm" and output.rank < 2):
            raise Error(f"{loss.name} cannot read {output}. For one logit per row, use bce_with_logits.")
        labels = _labels(model, loss.labels, INT64, output.dims[:axis] + output.dims[axis + 1 :])
        model.classes[loss.labels] = classes if isinstance(classes, int) else None
        cast = _fitting(op, op.cast(labels, INT64), output, axis)
        if loss.ignore_index != IGNORED_LABEL:
            cast = op.Where(op.Equal(cast, loss.ignore_index), IGNORED_LABEL, cast)
    else:
        labels = _labels(model, loss.labels, FLOAT, output.dims)
        cast = _fitting(op, op.cast(labels, output.dtype), output)
        # Reshaping fails on a wrong count, where [N] against [N, 1] would broadcast in silence.
        cast = op.assume(op.Reshape(cast, shapes.shape(op, output)), output.dims)
    model.notes.append(f"Loss: {loss.name} of {name!r} against the input {labels}.")
    model.compared.append((loss, output, cast))
    return FORMULAS[loss.name](op, output, cast, loss)


def _labels(model: Attached, name: str, dtype: ir.DataType, dims: Dims) -> Tensor:
    if name not in model.inputs:
        # Sizes that the model computes are checked when the step runs, not promised here.
        declared = [dim if isinstance(dim, int) or dim.name else symbol() for dim in dims]
        model.inputs[name] = model.op.input(name, dtype, declared)
    labels = model.inputs[name]
    if dtype == INT64 and labels.is_float:
        raise Error(f"Class labels are integers, but the input {labels} is not. Give the loss other labels.")
    return labels


def _fitting(op: Builder, labels: Tensor, output: Tensor, without: int | None = None) -> Tensor:
    """Fails if an axis of the labels is longer than the output's. With the right count, none is then shorter."""
    axes = [axis for axis in range(output.rank) if axis != without]
    if labels.known_dims is None or labels.rank != len(axes):
        return labels
    pairs = [(own, output.dims[axis]) for own, axis in zip(labels.dims, axes, strict=True)]
    if any(isinstance(own, int) and isinstance(wanted, int) and own != wanted for own, wanted in pairs):
        raise Error(f"The labels {labels} do not fit {output}. Give the loss other labels.")
    # Equal names are checked with the batch: for the rows, and for every axis of class labels.
    checked = (isinstance(own, int) or not axis or without is not None for axis, (own, _) in enumerate(pairs))
    if sum(own != wanted or not sure for (own, wanted), sure in zip(pairs, checked, strict=True)) < 2:
        return labels
    sizes = op.Min(op.Shape(labels), op.Gather(op.Shape(output), axes))
    return op.assume(op.named("labels_in_the_shape_of_the_output", op.Reshape(labels, sizes)), labels.dims)


def _call_function(model: Attached, loss: Loss) -> Tensor:
    """Arguments are bound by name to outputs and inputs. If none names an output, the first takes the first."""
    function = function_model(loss)
    arguments = [value.name or "" for value in function.graph.inputs]
    known = model.inputs | model.outputs
    if arguments and (loss.output or not model.outputs.keys() & arguments) and arguments[0] not in model.inputs:
        known[arguments[0]] = _output(model, loss)[1]
    for name, value in zip(arguments, function.graph.inputs, strict=True):
        if name not in known:
            known[name] = _function_labels(model, value, loss)
        tensor = known[name] = model.op.cast(known[name], FLOAT) if known[name].dtype in HALF_TYPES else known[name]
        value.type, value.shape = tensor.value.type, tensor.value.shape  # the true ones, whatever the annotations say
    for value in function.graph.outputs:
        value.type = value.shape = None
    graph = modernized(function).graph
    if len(graph.outputs) != 1:
        raise Error(f"The loss function {loss.title!r} returns {len(graph.outputs)} values, but a loss is one.")
    bindings = ", ".join(f"{name} = {known[name]}" for name in arguments)
    model.notes.append(f"Loss: {loss.title}({bindings}).")
    return model.replay(model.op, {value: known[value.name or ""] for value in graph.inputs}).inline(graph)[0]


def function_model(loss: Loss) -> ir.Model:
    try:
        model = load_model(loss.name.to_model_proto())
    except Exception as error:  # onnxscript has no one kind
        raise Error(f"The loss function {loss.title!r} cannot be converted: {first_line(error)}") from error
    # onnxscript leaves arguments such as `temperature: float = 0.05` as dangling references, which read as 0.
    declared = loss.name.to_function_proto().attribute_proto if hasattr(loss.name, "to_function_proto") else ()
    defaults = {a.name: ir.serde.deserialize_attribute(a) for a in declared}
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.ref_attr_name is not None:
                node.attributes[name] = ir.Attr(name, attribute.type, defaults[attribute.ref_attr_name].value)
    return model


def _function_labels(model: Attached, value: ir.Value, loss: Loss) -> Tensor:
    if value.dtype is None:
        raise Error(
            f"The argument {value.name!r} of {loss.title!r} is no output or input of the model, so it becomes a new "
            f'input and needs a type, such as INT64["batch"]. {suggestion(value.name, model.outputs)}'
        )
    dtype = FLOAT if value.dtype == ir.DataType.BFLOAT16 else value.dtype
    dims = declared_dims(value)
    if dims is None:  # FLOAT[...]: floats have the output's rank, and class labels one axis less
        dims = tuple(symbol() for _ in _output(model, loss)[1].dims[not dtype.is_floating_point() :])
    model.inputs[value.name or ""] = tensor = model.op.input(value.name or "", dtype, dims)
    return tensor

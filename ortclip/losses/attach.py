"""Connects losses to a model's outputs, and adds the inputs that they need."""

from collections.abc import Sequence

import onnx_ir as ir

from ortclip.errors import Error, first_line, suggestion
from ortclip.graph.builder import declared_dims
from ortclip.graph.dims import product, symbol
from ortclip.graph.io import load_model
from ortclip.graph.opset import modernized
from ortclip.graph.semantics import PROBABILITIES
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Tensor
from ortclip.losses.attached import LossContext, output_of
from ortclip.losses.base import BUILT_IN, OverClasses
from ortclip.losses.decoders import is_decoder
from ortclip.losses.loss import Loss
from ortclip.losses.terms import LossTerm, Total, as_term, totals_in


def attach_losses(model: LossContext, losses: Sequence[Loss]) -> list[LossTerm]:
    """The means whose sum is the loss."""
    with model.op.scope("loss"):
        return [
            as_term(model.op, total, loss.weight)
            for loss in losses
            for total in _attach(model, _guessed(model, loss) if loss.name is None else loss)
        ]


def _guessed(model: LossContext, loss: Loss) -> Loss:
    scalars = [name for name, x in model.outputs.items() if x.is_float and x.known_dims == ()]
    if scalars and loss.settings.keys() <= {"weight", "follows_graph"}:
        name, why = "loss" if "loss" in scalars else scalars[0], "it is a scalar output"
        loss = loss.changed(output=name)
    else:
        name, why = _guess_for(model, loss, *output_of(model, loss.output))
    model.notes.append(f"No loss was given, so {name!r} is a guess: {why}. Choose another with the loss option.")
    return loss.changed(name=name)


def _guess_for(model: LossContext, loss: Loss, name: str, output: Tensor) -> tuple[str, str]:
    """A built-in loss, and why."""
    given = OverClasses(**{key: x for key, x in loss.settings.items() if key in ("class_axis", "follows_graph")})
    if given.follows_graph and given.class_axis is None:
        if model.semantics.kind(output) == PROBABILITIES and not model.semantics.are_exclusive(output):
            return "bce_with_logits", f"{name!r} holds independent probabilities"
        if "ignore_index" not in loss.settings and is_decoder(model.op, model.inputs, output):
            return "causal_lm", f"{name!r} scores the model's own tokens under a causal mask"
    if output.rank > 1 and product(output.dims[1:]) != 1:
        classes = output.dims[given.axis(model, output)]
        if classes != 1:
            return "cross_entropy", f"{name!r} has {classes} classes"
    return "mse", f"{name!r} has one value per row"


def _attach(model: LossContext, loss: Loss) -> list[Total]:
    if not isinstance(loss.name, str):
        return _scalar(model, _call_function(model, loss), f"The loss function {loss.title!r} returns")
    named = model.outputs.get(loss.name)
    if named is not None and (
        loss.name not in BUILT_IN or (named.known_dims == () and loss.output in (None, loss.name))
    ):
        model.notes.append(f"Loss: the model's output {loss.name!r}.")
        return _scalar(model, named, f"The output {loss.name!r} is")
    if loss.name not in BUILT_IN:
        known = [*BUILT_IN, *model.outputs]
        raise Error(f"loss: {loss.name!r} is neither built in nor an output. {suggestion(loss.name, known)}")
    return [BUILT_IN[loss.name](**loss.settings).attach(model, *output_of(model, loss.output))]


def _scalar(model: LossContext, loss: Tensor, subject: str) -> list[Total]:
    if not loss.is_float or any(isinstance(dim, int) and dim != 1 for dim in loss.known_dims or ()):
        raise Error(f"{subject} {loss}, but a loss is one float. Reduce it, or use a built-in loss.")
    if any(not isinstance(dim, int) and dim.name for dim in loss.known_dims or ()):
        raise Error(f"{subject} {loss}, with a value for each row. Reduce it to one, or use a built-in loss.")
    return model.parts.get(loss) or totals_in(model.op, loss)


def _call_function(model: LossContext, loss: Loss) -> Tensor:
    """Arguments are bound by name to outputs and inputs. If none names an output, the first takes the first."""
    function = function_model(loss)
    arguments = [value.name or "" for value in function.graph.inputs]
    known = model.inputs | model.outputs
    if arguments and (loss.output or not model.outputs.keys() & arguments) and arguments[0] not in model.inputs:
        known[arguments[0]] = output_of(model, loss.output)[1]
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


def _function_labels(model: LossContext, value: ir.Value, loss: Loss) -> Tensor:
    if value.dtype is None:
        raise Error(
            f"The argument {value.name!r} of {loss.title!r} is no output or input of the model, so it becomes a new "
            f'input and needs a type, such as INT64["batch"]. {suggestion(value.name, model.outputs)}'
        )
    dtype = FLOAT if value.dtype == ir.DataType.BFLOAT16 else value.dtype
    dims = declared_dims(value)
    if dims is None:  # FLOAT[...]: floats have the output's rank, and class labels one axis less
        dims = tuple(symbol() for _ in output_of(model, loss.output)[1].dims[not dtype.is_floating_point() :])
    model.inputs[value.name or ""] = tensor = model.op.input(value.name or "", dtype, dims)
    return tensor

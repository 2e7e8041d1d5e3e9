"""Graphs that come with their own backward pass: which outputs are gradients, and where the seed enters."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from ortclip.errors import Error, listing, suggestion
from ortclip.frontends.parameters import float_initializers
from ortclip.graph.homogeneity import Degrees
from ortclip.graph.tensor import FLOAT_TYPES
from ortclip.graph.traits import constant_of

SUFFIXES = ("_grad", ".grad")
_SEED_NAMES = ("seed", "grad_seed", "grad_output", "dloss")


def find_gradients(model: ir.Model, given: Mapping[str, str] | None) -> dict[str, str]:
    """The output that holds each parameter's gradient. Empty for a plain model."""
    outputs = [value.name or "" for value in model.graph.outputs]
    parameters = float_initializers(model)
    inputs = [value.name or "" for value in model.graph.inputs if value.name not in parameters]
    found = {p: p + suffix for p in (*parameters, *inputs) for suffix in SUFFIXES if p + suffix in outputs}
    for parameter, output in (given or {}).items():
        if parameter not in parameters and parameter not in inputs:
            raise Error(f"gradients: the graph has no parameter {parameter!r}. {suggestion(parameter, parameters)}")
        if output not in outputs:
            raise Error(f"gradients: the graph has no output {output!r}. {suggestion(output, outputs)}")
    # The gradient of a batch input is no reason to train it, but a graph with only such gradients lacks its weights.
    valueless = [name for name in given or found if name not in parameters]
    if valueless and (given or len(valueless) == len(found)):
        raise Error(f"The parameters {listing(valueless)} are inputs without values. Supply them with weights.")
    return dict(given) if given else {name: output for name, output in found.items() if name in parameters}


def find_seed(graph: ir.Graph, gradients: list[str], loss: str | None, given: str | None) -> ir.Value | None:
    """A value that every gradient is proportional to, and that the loss ignores.

    That is proved from the graph: scaling anything else would bend the gradients in silence.
    """
    values = ir.convenience.create_value_mapping(graph)
    if given is not None and given not in values:
        raise Error(f"seed: the graph has no value {given!r}. {suggestion(given, values)}")
    for seed in [values[given]] if given is not None else _candidates(graph, values, loss):
        degrees = Degrees(graph, {seed: 1.0})
        bent = [name for name in gradients if not degrees.fits(values[name], 1)]
        if loss is not None and not degrees.fits(values[loss], 0):
            bent.append(loss)
        if not bent:
            return seed
        if given is not None:
            raise Error(
                f"seed: {given!r} cannot carry the loss scale. Every gradient must be proportional to it and the loss "
                f"must not depend on it, which cannot be shown for {listing(bent)}. Set loss_scale to none."
            )
    return None


def _candidates(graph: ir.Graph, values: Mapping[str, ir.Value], loss: str | None) -> Iterator[ir.Value]:
    names = (*(f"{loss or 'loss'}{suffix}" for suffix in SUFFIXES), *_SEED_NAMES)
    yield from (values[name] for name in names if name in values)
    for value in (*graph.initializers.values(), *(output for node in graph for output in node.outputs)):
        if _is_one(value) and value.uses():
            yield value


def _is_one(value: ir.Value) -> bool:
    """Whether the value is a single float, or a ConstantOfShape, that holds 1."""
    node, data = value.producer(), constant_of(value, 1, defaults=True)
    if node is not None and node.op_type == "ConstantOfShape" and "value" in node.attributes:
        data = node.attributes["value"].as_tensor().numpy()
    return data is not None and ir.DataType.from_numpy(data.dtype) in FLOAT_TYPES and data.ravel().tolist() == [1]

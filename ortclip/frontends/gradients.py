"""Graphs that come with their own backward pass: which outputs are gradients, and where the seed enters."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto

import onnx_ir as ir

from ortclip.errors import Error, listing, suggestion
from ortclip.frontends.parameters import float_initializers
from ortclip.graph.flow import reads
from ortclip.graph.tensor import FLOAT_TYPES, qualified_name
from ortclip.graph.traits import SHAPE_READERS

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
        dependence = _dependence_on(seed, graph)
        bent = [name for name in gradients if dependence.get(values[name]) not in (_Is.LINEAR, _Is.ZERO)]
        if loss is not None and dependence.get(values[loss]) in (_Is.LINEAR, _Is.OTHER):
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
        if _filled_with(value, 1) and value.uses():
            yield value


def _filled_with(value: ir.Value, number: float) -> bool:
    """Whether the value is a float scalar, or a ConstantOfShape, of this number."""
    node = value.producer()
    data: ir.TensorProtocol | None
    if node is not None and node.op_type == "ConstantOfShape":
        data = node.attributes.get_tensor("value") or ir.tensor([0.0], ir.DataType.FLOAT)
    elif node is None or node.op_type == "Constant":
        data = ir.convenience.get_const_tensor(value)
    else:
        return False
    # A larger initializer of zeros may be a parameter, which will not stay zero.
    fixed = data is not None and (node is not None or not len(data.shape) or number != 0)
    small = data is not None and (data.size == 1 or number == 0)
    return bool(fixed and small and data and data.dtype in FLOAT_TYPES and (data.numpy() == number).all())


class _Is(Enum):
    """How a value depends on the seed. Values that do not depend on it are left out."""

    ZERO = auto()
    LINEAR = auto()
    OTHER = auto()


# The inputs in which an operator is linear, all taken together. None stands for every input.
_LINEAR: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Add", "Sub", "Sum", "Mean", "Concat")),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), (0, 2)),
    "Where": (1, 2),
    **dict.fromkeys(
        (
            *("Identity", "Neg", "Div", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
            *("Expand", "Tile", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress", "Trilu"),
            *("ReduceSum", "ReduceMean", "CumSum", "AveragePool", "GlobalAveragePool", "MaxUnpool", "Col2Im"),
            *("Resize", "DepthToSpace", "SpaceToDepth", "Dropout"),
        ),
        (0,),
    ),
}
# Linear in either of the first two inputs. A third is added to the product.
_PRODUCTS = ("Mul", "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")


def _dependence_on(seed: ir.Value, graph: ir.Graph) -> dict[ir.Value, _Is]:
    known = {value: _Is.ZERO for value in graph.initializers.values() if _filled_with(value, 0)} | {seed: _Is.LINEAR}
    for node in graph:
        result = _Is.ZERO if _filled_with(node.outputs[0], 0) else _of_node(node, known)
        if result is not None:
            known.update({value: result for value in node.outputs if value is not seed})
    return known


def _of_node(node: ir.Node, known: Mapping[ir.Value, _Is]) -> _Is | None:
    operator = qualified_name(node)
    if operator in SHAPE_READERS:
        return None
    inputs = node.inputs[:1] if operator == "CastLike" else node.inputs
    kinds = [_Is.ZERO if value is None else known.get(value) for value in inputs]
    if operator in _PRODUCTS and len(kinds) > 1 and (operator != "Einsum" or len(kinds) == 2):
        factors = set(kinds[:2])
        product = _Is.ZERO if _Is.ZERO in factors else _Is.LINEAR if factors == {_Is.LINEAR, None} else _Is.OTHER
        return _of_sum([None if factors == {None} else product, *kinds[2:]])
    if operator in _LINEAR and _keeps_linearity(node):
        slots = _LINEAR[operator] or range(len(kinds))
        if all(kind in (None, _Is.ZERO) for index, kind in enumerate(kinds) if index not in slots):
            return _of_sum([kind for index, kind in enumerate(kinds) if index in slots])
    return _Is.OTHER if any(known.get(value) in (_Is.LINEAR, _Is.OTHER) for value in reads(node)) else None


def _keeps_linearity(node: ir.Node) -> bool:
    to_integer = node.op_type == "Cast" and node.attributes.get_int("to") not in FLOAT_TYPES
    return not to_integer and node.attributes.get_string("reduction", "add") in ("add", "none")


def _of_sum(terms: list[_Is | None]) -> _Is | None:
    kinds = set(terms) - {_Is.ZERO}
    return _Is.OTHER if len(kinds) > 1 else next(iter(kinds), _Is.ZERO)

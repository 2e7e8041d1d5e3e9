"""What a norm in the update is taken over."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ortclip.graph.traits import COMPARISONS, COPIES, SHAPE_READERS, VIEWS, behind, constant_of, scalar_of


class Terms(NamedTuple):
    """A value whose L2 norm, or if `squared` whose sum, is that of these tensors joined. None: it is neither."""

    counts: Counter[ir.Value]
    squared: bool | None


def norm_terms(nodes: Iterable[ir.Node], sources: Mapping[ir.Value, str]) -> dict[ir.Value, Terms]:
    """`sources` gives the parameter of each gradient, and of each sum of earlier gradients."""
    found = {value: Terms(Counter([value]), False) for value in sources}
    for node in nodes:
        data = node.inputs[1:] if node.op_type == "Where" else node.inputs
        terms = [found[value] for value in data if value is not None and value in found]
        if not terms or node.op_type in SHAPE_READERS | COMPARISONS or clamped_maximum(node) is not None:
            continue
        if len(terms) == 1 or len(set(data)) == 1 == (node.op_type == "Mul"):
            counts = terms[0].counts
        else:
            counts = Counter()
            for term in terms:
                counts.update(term.counts)
        squared = _form(node, [term.squared for term in terms], len({sources[value] for value in counts}))
        found.update(dict.fromkeys(node.outputs, Terms(counts, squared)))
    return found


def clamped_maximum(node: ir.Node) -> ir.Value | None:
    """The largest magnitude of a tensor, if the node keeps it between constants.

    A norm divides by this to stay in range, and multiplies by it afterwards, so the constants cancel.
    """
    if node.op_type not in ("Where", "Min", "Max", "Clip"):
        return None
    free = [x for x in node.inputs[node.op_type == "Where" :] if x is not None and scalar_of(x) is None]
    if len(free) != 1 or (producer := free[0].producer()) is None:
        return None
    return free[0] if producer.op_type == "ReduceMax" else clamped_maximum(producer)


def _is_ones(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is not None and node.op_type == "ConstantOfShape":
        return "value" in node.attributes and bool((node.attributes["value"].as_tensor().numpy() == 1).all())
    data = constant_of(value and behind(value, COPIES | {"Expand"}))
    return data is not None and bool((data == 1).all())


def _form(node: ir.Node, forms: Sequence[bool | None], parameters: int) -> bool | None:
    name, form = node.op_type, forms[0]
    if form is None or len(set(forms)) > 1:
        return None
    if name in VIEWS | {"Concat", "Abs"} or (name == "Where" and len(forms) == 1):
        return form
    if name in ("Mul", "Div") and len(forms) == 1:  # by the loss scale or a count, which are no constants
        return form if all(scalar_of(value) in (None, 1) for value in node.inputs) else None
    if name in ("Add", "Sum") and len(forms) == len(node.inputs):
        return form if form or parameters == 1 else None
    if form and name == "MatMul":  # a sum, for providers that reduce no doubles
        return any(map(_is_ones, node.inputs)) or None
    if form:
        return {"ReduceSum": True, "Sqrt": False}.get(name)
    if (name == "Mul" and node.inputs[0] is node.inputs[1]) or (name == "Pow" and scalar_of(node.inputs[1]) == 2):
        return True
    return {"ReduceSumSquare": True, "ReduceL2": False}.get(name)

"""Fixes a model's dynamic sizes, and folds the arithmetic on them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from ortclip import validate
from ortclip.errors import Error, suggestion
from ortclip.graph.builder import Builder
from ortclip.graph.dataflow import subgraphs

# A size by the name of a dynamic axis, or a whole shape by the name of an input.
Shapes: TypeAlias = Mapping[str, int | Sequence[int]]


def check_shapes(shapes: Any) -> None:
    validate.instance("shapes", shapes, Mapping)
    for name, given in shapes.items():
        for size in given if isinstance(given, list | tuple) else [given]:
            validate.integer(f"The size of {name!r} in shapes", size, least=1)


def with_sizes(model: ir.Model, shapes: Shapes | None) -> ir.Model:
    """A copy whose inputs have these sizes. A shape also fixes the named axes in it, wherever else they occur."""
    if not shapes:
        return model
    model = model.clone()
    inputs = {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}
    axes = dict.fromkeys(name for value in inputs.values() for dim in value.shape or () if (name := _name(dim)))
    sizes: dict[str, int] = {}
    for name, given in shapes.items():
        if name in axes and not isinstance(given, Sequence):
            pairs: list[tuple[Any, int]] = [(ir.SymbolicDim(name), int(given))]
        elif name in inputs:
            value, whole = inputs[name], [int(size) for size in (given if isinstance(given, Sequence) else [given])]
            declared = [None] * len(whole) if value.shape is None else list(value.shape)
            pairs = list(zip(declared, whole, strict=False))
            if len(declared) != len(whole) or any(isinstance(dim, int) and 0 <= dim != size for dim, size in pairs):
                raise Error(f"shapes: {whole} does not fit the input {name!r}, which is {value.shape}.")
            value.shape = ir.Shape(whole)
        elif name in axes:
            raise Error(f"shapes: {name!r} is one axis, so it takes one size, not {given!r}.")
        else:
            raise Error(
                f"shapes: the model has no dynamic size or input {name!r}. {suggestion(name, [*axes, *inputs])}"
            )
        for dim, size in pairs:
            if (axis := _name(dim)) and sizes.setdefault(axis, size) != size:
                raise Error(f"shapes: {axis!r} cannot be both {sizes[axis]} and {size}.")
    for value in inputs.values():
        if value.shape is not None:
            value.shape = ir.Shape([sizes.get(_name(dim), dim) for dim in value.shape])
    return model


def _name(dim: int | ir.SymbolicDim | None) -> str:
    name = dim.value if isinstance(dim, ir.SymbolicDim) else None
    return "" if name in (None, "?", "None", "-1") else str(name)


def require_fixed_sizes(model: ir.Model, needed_by: str) -> None:
    for value in model.graph.inputs:
        if value.shape is None or not value.shape.is_static():
            names = [_name(dim) for dim in value.shape or () if not isinstance(dim, int)]
            flags = [f"{name}=N" for name in names] if names and all(names) else [f"{value.name}=N,N,..."]
            raise Error(
                f"{needed_by} needs fixed sizes, but the input {value.name!r} is {value.shape or 'of any shape'}. "
                f"Transform the model with --shape {' --shape '.join(flags)} (in Python, shapes=)."
            )


def fold_sizes(op: Builder) -> None:
    """Replaces the integers and flags that the builder could work out by constants. Dead nodes stay behind."""
    for call in list(op.calls):
        x = call.outputs[0]
        known = x.constant is not None and not x.is_float and call.operator != "Constant"
        if known and not x.value.is_graph_output() and not any(subgraphs(call.node)):
            x.value.replace_all_uses_with(op.constant(x.constant).value)
    op.graph.sort()

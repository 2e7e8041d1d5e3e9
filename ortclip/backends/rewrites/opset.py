"""Takes a step to an older opset. ONNX's own converter cannot lower Gelu, and mostly goes upwards."""

import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ortclip.autodiff.registry import default_attributes
from ortclip.graph.builder import Builder
from ortclip.graph.inference import find_schema
from ortclip.graph.splice import Rewrite, rewrite
from ortclip.graph.tensor import Tensor, Unsupported

# The opset that brought each of these values.
_NEW_VALUES = {("Pad", "wrap"): 19, ("Resize", "half_pixel_symmetric"): 19}
# The opset at which the same name began to mean something else.
_NEW_MEANINGS = {"DFT": 20, "GroupNormalization": 21}
_OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@rewrite("Gelu")
def gelu(op: Builder, node: ir.Node, x: Tensor) -> Tensor:
    if node.attributes.get_string("approximate") == "tanh":
        return 0.5 * x * (1 + op.Tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + op.Erf(x / math.sqrt(2)))


@rewrite("GridSample", when=lambda node: node.attributes.get_string("mode") in _OLD_GRID_MODES)
def grid_sample(op: Builder, node: ir.Node, x: Tensor, grid: Tensor) -> Tensor:
    if x.rank != 4:
        raise Unsupported("before opset 20 it samples only images")
    return op.GridSample(x, grid, **{**node.attributes, "mode": _OLD_GRID_MODES[node.attributes["mode"].value]})


def lowering(newer: int, older: int) -> list[Rewrite]:
    """The rewrites after which every node means at `older` what it meant at `newer`, or is refused."""

    def surplus(node: ir.Node) -> list[str]:
        schema = None if node.domain else find_schema(node.op_type, older)
        return [name for name in node.attributes if schema is not None and name not in schema.attributes]

    def without_defaults(op: Builder, node: ir.Node, *inputs: Tensor | None) -> Sequence[Tensor]:
        for name in surplus(node):
            value, default = node.attributes[name].value, default_attributes(node.op_type, newer)[name]
            if not (set(value) <= {1} if name == "dilations" else default is not None and value == default.value):
                raise Unsupported(f"its attribute {name} needs an opset above {older}")
        kept = {name: attribute for name, attribute in node.attributes.items() if name not in surplus(node)}
        return op.emit(node.op_type, inputs, kept, len(node.outputs))

    changed_at_20 = [gelu, grid_sample] if older < 20 <= newer else []
    return [*changed_at_20, Rewrite(lambda node: bool(surplus(node)), without_defaults)]


def check_exists(node: ir.Node, newer: int, older: int) -> None:
    if node.domain or find_schema(node.op_type, newer) is None:
        return
    schema = find_schema(node.op_type, older)
    texts = (a.value for a in node.attributes.values() if a.type == ir.AttributeType.STRING)
    since = max([_NEW_MEANINGS.get(node.op_type, 0), *(_NEW_VALUES.get((node.op_type, text), 0) for text in texts)])
    if schema is None or older < since <= newer or len(node.inputs) > schema.max_input:
        raise Unsupported(f"it needs an opset above {older}")
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    pairs = *zip(node.inputs, schema.inputs, strict=False), *zip(node.outputs, schema.outputs, strict=False)
    for value, formal in pairs:
        if value is not None and isinstance(value.type, ir.TensorType):
            kind = value.type.dtype.name.lower()
            if f"tensor({kind})" not in allowed.get(formal.type_str, [formal.type_str]):
                raise Unsupported(f"in {kind} it needs an opset above {older}")


def relabel(model: ir.Model, opset: int) -> None:
    holders: Iterable[ir.Model | ir.Function] = (model, *model.functions.values())
    for holder in holders:
        holder.opset_imports[""] = opset
    model.ir_version = min(model.ir_version, 10)

"""Reads the records that PyTorch's dynamo exporter leaves in a model. They are text, and are never evaluated."""

import functools
import re
from dataclasses import dataclass

import onnx_ir as ir

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_PLACEHOLDER = "pkg.torch.onnx.original_node_name"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL = "pkg.torch.onnx.fx_node"
_STACK = "pkg.torch.onnx.stack_trace"
_SCOPES = "pkg.torch.onnx.name_scopes"

_ENTRY = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']+)'", re.MULTILINE)
_CALL_PARTS = re.compile(r"%(\w+) : [^=]*=[^=]*= call_function\[target=(?:torch\.ops\.\w+\.)?(\w+)[^\]]*\]\(args = \(")
_MUTATION = re.compile(r"^\w+: (?:BUFFER|PARAMETER)_MUTATION target='([^']+)'", re.MULTILINE)
_QUOTED = re.compile(r"'([^']*)'")

BIASED = ("Gemm", "Conv", "ConvTranspose")
_SAME = {index: index for index in range(5)}
_SCALE_AND_SHIFT = {"Mul": {0: 2, 1: 2}, "Add": {0: 3, 1: 3}}
# For the PyTorch operators that match: which argument each input of each of their nodes is.
_ARGUMENTS: dict[str, dict[str, dict[int, int]]] = {
    "linear": {"MatMul": _SAME, "Gemm": _SAME, "Transpose": {0: 1}, "Add": {1: 2}},
    "addmm": {"Gemm": {0: 1, 1: 2, 2: 0}},
    "conv.*": {"Conv": _SAME, "ConvTranspose": _SAME},
    "(native_)?layer_norm": {"LayerNormalization": {0: 0, 1: 2, 2: 3}},
    "rms_norm": {"RMSNormalization": {0: 0, 1: 2}, "Mul": {1: 2}},
    "group_norm": {"GroupNormalization": {1: 2, 2: 3}, "InstanceNormalization": {1: 1, 2: 1}, **_SCALE_AND_SHIFT},
    "instance_norm": {"InstanceNormalization": _SAME},
    ".*batch_norm.*": {"BatchNormalization": _SAME, **{operator: {2: 2} for operator in BIASED}},
    "embedding": {"Gather": {0: 0}},
    "matmul|b?mm": {"MatMul": _SAME},
    "expand": {"Expand": {0: 0}},
    **{operator.lower(): {operator: _SAME} for operator in ("Add", "Sub", "Mul", "Div", "Pow", "Where", "PRelu")},
}
_OPERATORS = {re.compile(pattern): table for pattern, table in _ARGUMENTS.items()}


@dataclass(frozen=True)
class FxCall:
    """The PyTorch operator that a node is part of. A tensor among the arguments is written `%name`."""

    name: str
    operator: str
    arguments: tuple[str, ...]
    module: str

    def argument(self, position: int) -> str:
        return self.arguments[position] if position < len(self.arguments) else "None"

    @property
    def tensors(self) -> list[str]:
        return re.findall(r"%\w+", " ".join(self.arguments))


def read_call(node: ir.Node) -> FxCall | None:
    text = node.metadata_props.get(_CALL, "")
    if (match := _CALL_PARTS.match(text)) is None:
        return None
    arguments, depth = [""], 0
    for character in text[match.end() :]:
        depth += (character in "([") - (character in ")]")
        if depth < 0:
            break
        if character == "," and not depth:
            arguments.append("")
        else:
            arguments[-1] += character
    if depth >= 0:  # cut short, so a missing argument would pass for None
        return None
    scopes = _QUOTED.findall(node.metadata_props.get(_SCOPES, ""))
    return FxCall(match[1], match[2], tuple(a.strip() for a in arguments if a.strip()), "".join(scopes[-2:-1]))


def argument_of(node: ir.Node, index: int, call: FxCall) -> str | None:
    """Which of the call's arguments an input of one of its nodes is. None if the table does not say."""
    if (call.operator, node.op_type) == ("cat", "Concat") and len(call.tensors) == len(node.inputs):
        return call.tensors[index]
    table = next((table for pattern, table in _OPERATORS.items() if pattern.fullmatch(call.operator)), {})
    position = table.get(node.op_type, {}).get(index)
    return None if position is None else call.argument(position)


def is_replayed(node: ir.Node) -> bool:
    """Whether the node lay in a `no_grad` or `autocast` block. The exporter traces those again, from its own code."""
    return node.metadata_props.get(_STACK, "").startswith('File "<eval_with_key>')


def stem(name: str) -> str:
    """`mul` for the value `mul_2`, or for the argument `%mul_2`."""
    return re.sub(r"(_\d+)+$", "", name.removeprefix("%"))


class Inventory:
    """The parameters and buffers of the module that was exported, in the module's order."""

    def __init__(self, graph: ir.Graph) -> None:
        entries = _ENTRY.findall(graph.metadata_props.get(_SIGNATURE, ""))
        self._graph, self.is_complete = graph, bool(entries)
        # What the forward pass writes to.
        self.mutated: list[str] = _MUTATION.findall(graph.metadata_props.get(_SIGNATURE, ""))
        # Tools that drop the graph's metadata may keep the tags on the values.
        entries += [
            (value.metadata_props.get(_PLACEHOLDER, name), value.metadata_props[_KIND], name)
            for name, value in graph.initializers.items()
            if _KIND in value.metadata_props
        ]
        self.by_argument: dict[str, str] = {f"%{placeholder}": name for placeholder, _, name in entries}
        self.position: dict[str, int] = {name: i for i, name in enumerate(dict.fromkeys(e[2] for e in entries))}
        self.parameters: set[str] = {name for _, kind, name in entries if kind == "PARAMETER"}

    @functools.cached_property
    def computed(self) -> set[str | None]:
        return {value.name for node in self._graph.all_nodes() for value in node.outputs}

    def sources(self, value: ir.Value) -> list[str]:
        """The parameters that an initializer is or was folded from; failing that, the buffers."""
        names = [value.name] if value.name in self.position else folded_from(value)
        known = sorted((name for name in names if name in self.position), key=self.position.__getitem__)
        return [name for name in known if name in self.parameters] or known

    def why_constant(self, value: ir.Value) -> str | None:
        """Why the tensor does not train. None for a parameter, and for one that the records do not cover."""
        if sources := self.sources(value):
            return None if sources[0] in self.parameters else "a buffer"
        return "a constant" if self.is_complete and folded_from(value) else None


def folded_from(value: ir.Value) -> list[str]:
    return _QUOTED.findall(value.metadata_props.get(_FOLDED_FROM, ""))

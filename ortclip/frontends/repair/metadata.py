"""Reads the records that PyTorch's dynamo exporter leaves in a model. They are text, and are never evaluated."""

import re
from dataclasses import dataclass

import onnx_ir as ir

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_PLACEHOLDER = "pkg.torch.onnx.original_node_name"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL = "pkg.torch.onnx.fx_node"
_SCOPES = "pkg.torch.onnx.name_scopes"

_ENTRY = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']+)'", re.MULTILINE)
_CALL_PARTS = re.compile(r"%(\w+) : [^=]*=[^=]*= call_function\[target=(?:torch\.ops\.\w+\.)?(\w+)[^\]]*\]\(args = \(")
_QUOTED = re.compile(r"'([^']*)'")


@dataclass(frozen=True)
class Call:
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


def read_call(node: ir.Node) -> Call | None:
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
    return Call(match[1], match[2], tuple(a.strip() for a in arguments if a.strip()), "".join(scopes[-2:-1]))


class Inventory:
    """The parameters and buffers of the module that was exported, in the module's order."""

    def __init__(self, graph: ir.Graph) -> None:
        entries = _ENTRY.findall(graph.metadata_props.get(_SIGNATURE, ""))
        self.is_complete = bool(entries)
        # Tools that drop the graph's metadata may keep the tags on the values.
        entries += [
            (value.metadata_props.get(_PLACEHOLDER, name), value.metadata_props[_KIND], name)
            for name, value in graph.initializers.items()
            if _KIND in value.metadata_props
        ]
        self.by_argument: dict[str, str] = {f"%{placeholder}": name for placeholder, _, name in entries}
        self.position: dict[str, int] = {name: i for i, name in enumerate(dict.fromkeys(e[2] for e in entries))}
        self.parameters: set[str] = {name for _, kind, name in entries if kind == "PARAMETER"}

    def sources(self, value: ir.Value) -> list[str]:
        """The parameters that an initializer is or was folded from; failing that, the buffers."""
        names = [value.name] if value.name in self.position else folded_from(value)
        known = sorted((name for name in names if name in self.position), key=self.position.__getitem__)
        return [name for name in known if name in self.parameters] or known

    def why_constant(self, value: ir.Value) -> str | None:
        """None both for a parameter and for a tensor that the records do not cover."""
        if sources := self.sources(value):
            return None if sources[0] in self.parameters else "a buffer"
        return "a constant" if self.is_complete and folded_from(value) else None


def folded_from(value: ir.Value) -> list[str]:
    return _QUOTED.findall(value.metadata_props.get(_FOLDED_FROM, ""))

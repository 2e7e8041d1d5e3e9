"""What differs between two models, two sets of tensors, or two tables of settings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from ortclip.frontends.repair.evidence import is_generated, readers
from ortclip.frontends.repair.metadata import read_call
from ortclip.frontends.repair.scopes import module_of
from ortclip.inspection.diff.edits import Alignment, Edit, align, differing
from ortclip.inspection.diff.vertices import Vertex, attribute_value, type_text, vertices
from ortclip.inspection.tensors import Data, distance


@dataclass(frozen=True)
class Change:
    """One difference. docs/diff.md describes the fields."""

    action: str
    subject: str
    name: str
    operator: str | None = None
    scope: str | None = None
    stage: str | None = None
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    largest: float | None = None
    relative: float | None = None
    layer: str | None = None


def described(change: Change, details: Mapping[str, tuple[Any, Any]]) -> Change:
    """Fills in the details as JSON, and how far a tensor among them moved."""
    shown = {}
    for name, (old, new) in details.items():
        if isinstance(old, Data) and isinstance(new, Data) and (moved := distance(old, new)):
            change = replace(change, largest=moved.largest, relative=moved.relative)
        shown[name] = {side: x.shown() if isinstance(x, Data) else x for side, x in (("a", old), ("b", new))}
    return replace(change, details=shown)


def change_of(edit: Edit, function: str | None = None) -> Change:
    vertex, details = edit.vertex, edit.details
    if not details:
        present: dict[str, Any] = {}
        if vertex.kind == "node":
            present = {
                "reads": [s.values[i].name for slot, (s, i) in vertex.sources.items() if isinstance(slot, int)],
                "feeds": list(dict.fromkeys(reader.name for reader, _ in vertex.readers)),
            }
        elif vertex.values:
            present = {"type": vertex.fields["value"].form if vertex.kind == "weight" else type_text(vertex.values[0])}
        details = {name: (None, x) if edit.action == "added" else (x, None) for name, x in present.items()}
    scope = "/".join(filter(None, (function, vertex.scope))) or None
    operator = vertex.operator if vertex.kind == "node" else None
    layer = _layer(vertex) if vertex.kind == "weight" or operator == "Constant" else None
    return described(Change(edit.action, vertex.kind, vertex.name, operator, scope, layer=layer), details)


def named_layer(weight: str) -> str | None:
    return None if is_generated(weight) else weight.rpartition(".")[0] or None


def _layer(weight: Vertex) -> str | None:
    """The module that a weight's own name, or else its first reader, tells."""
    if layer := named_layer(weight.name):
        return layer
    node = next((node for node, _ in readers(weight.values[0])), None)
    if node is None:
        return None
    return (call.module if (call := read_call(node)) else module_of(node)) or None


def compare_models(a: ir.Model, b: ir.Model, *, ports: str = "auto") -> tuple[Alignment, list[Change]]:
    """How the main graphs line up, and the changes outside them."""
    opsets = [{domain or "ai.onnx": version for domain, version in m.opset_imports.items()} for m in (a, b)]
    aliases, changes = _compare_functions(a, b)
    graphs = vertices(a.graph, _opset(a), aliases), vertices(b.graph, _opset(b))
    return align(*graphs, ports=ports), [*compare_tables("opset", opsets[0], opsets[1], "version"), *changes]


def compare_tables(subject: str, a: Mapping[str, Any], b: Mapping[str, Any], what: str = "value") -> Iterator[Change]:
    for name in {**a, **b}:
        action = "added" if name not in a else "removed" if name not in b else "changed"
        details = differing({what: a.get(name)}, {what: b.get(name)})
        if details:
            yield described(Change(action, subject, name), details)


def flattened(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings as {"optimizer.lr": 0.001, "groups.0.params": [...]}."""
    if isinstance(settings, list) and settings and all(isinstance(item, dict) for item in settings):
        settings = dict(enumerate(settings))
    if not isinstance(settings, dict):
        return {} if settings == [] else {prefix.removesuffix("."): settings}
    return {key: x for name, item in settings.items() for key, x in flattened(item, f"{prefix}{name}.").items()}


def function_name(function: ir.Function) -> str:
    prefix = f"{function.domain}::" if function.domain else ""
    return prefix + function.name + (f":{function.overload}" if function.overload else "")


def _opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 1)


def _compare_functions(a: ir.Model, b: ir.Model) -> tuple[dict[str, str], list[Change]]:
    """The new name of each function that was only renamed, and the changes to the others."""
    left, right = ({function_name(f): f for f in model.functions.values()} for model in (a, b))
    aliases: dict[str, str] = {}

    def changes(old: str, new: str) -> list[Change]:
        f, g = left[old], right[new]
        graphs = vertices(f.graph, _opset(a), aliases), vertices(g.graph, _opset(b))
        for vertex in (*graphs[0], *graphs[1]):
            vertex.fields = {} if vertex.is_interface else vertex.fields  # a function's types are only hints
        found = [change_of(edit, new) for edit in align(*graphs, ports="position").edits]
        defaults = differing(*({name: attribute_value(x) for name, x in h.attributes.items()} for h in (f, g)))
        return found + ([described(Change("changed", "function", new), defaults)] if defaults else [])

    known = -1
    while known < len(aliases):  # a function that calls a renamed one is recognised in the next round
        known = len(aliases)
        for old in [name for name in left if name not in right and name not in aliases]:
            free = (name for name in right if name not in left and name not in aliases.values())
            if twin := next((n for n in free if len(right[n]) == len(left[old]) and not changes(old, n)), None):
                aliases[old] = twin
    found = [Change("removed", "function", name) for name in left if name not in right and name not in aliases]
    found += [Change("added", "function", name) for name in right if name not in left and name not in aliases.values()]
    return aliases, found + [change for name in left if name in right for change in changes(name, name)]

"""What the page draws: both graphs laid over each other, with each change at its place."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ortclip.format.signature import NEXT
from ortclip.frontends.repair.metadata import read_call
from ortclip.frontends.repair.undo import SOURCES
from ortclip.fusion.regions import is_update
from ortclip.inspection.diff.changes import Change
from ortclip.inspection.diff.differences import Differences
from ortclip.inspection.diff.edits import Alignment
from ortclip.inspection.diff.forward import model_stages
from ortclip.inspection.diff.report import Report
from ortclip.inspection.diff.vertices import Vertex, type_text, vertices
from ortclip.inspection.step_stages import STAGES, layer_of, stage_of
from ortclip.inspection.subject import Subject
from ortclip.inspection.tensors import Data
from ortclip.iterables import grouped, postorder

# The stage, and the form, of the constants that all of a step reads. Arrows from them would hide the others.
SHARED_CONSTANT = "constant"


@dataclass(eq=False)
class Item:
    """A vertex of either graph, or a change that has none, such as a setting's."""

    title: str
    name: str
    kind: str
    # The folders that it is filed under. In a step, the first is its stage.
    path: Sequence[str]
    facts: list[str] = field(default_factory=list)
    # The names of the values that it gives.
    values: Sequence[str] = ()
    # The items that it reads, each with the status of the edge.
    reads: dict["Item", str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    # "same", or the action of its first change.
    status: str = "same"
    # Items with the same form share a box.
    form: Hashable = None


def graph_items(result: Differences, report: Report) -> list[Item]:
    """The items in the order of the data. Every change is on at least one."""
    steps, alignment = result.steps(), result.alignment
    calls = ((v.name, read_call(v.node)) for v in (*alignment.a, *alignment.b) if v.node)
    modules = {name: f"{call.module}/{name}" for name, call in calls if call and not name.startswith("/")}
    if result.kind == "model_and_step":
        graph = vertices(steps[0].model.graph, steps[0].model.opset_imports.get("", 1))
        alignment = Alignment(graph, graph, {vertex: vertex for vertex in graph})
    drawn = _overlay(alignment, modules, staged=bool(steps))
    items = list(drawn.values())
    for change, places in _places(result, report, drawn):
        if not places:
            path = _path_of(change, result.kind, modules)
            places = [Item(change.operator or change.subject, change.name, change.subject, path, form=change.operator)]
            items += places
        for item in places:
            item.changes.append(change)
            item.status = item.changes[0].action
    if result.kind == "model_and_step":
        inputs = {v.name for v in (*result.alignment.a, *result.alignment.b) if v.kind == "input"}
        inputs |= {*steps[0].step.parameters, *steps[0].step.statistics}
        for item in (item for item in drawn.values() if item.path[0] not in model_stages(steps[0])):
            item.changes += [Change(report.action_around, "node", item.name)] if item.kind == "node" else []
            if item.kind in ("node", "output") or (item.kind == "input" and item.name not in inputs):
                item.status = report.action_around
    if steps:
        _find_forms(drawn, steps)
    return items


def _folders(name: str, modules: Mapping[str, str]) -> list[str]:
    """`encoder`, `layer.0` for both the node `/encoder/layer/layer.0/Add` and the weight `encoder.layer.0.bias`."""
    name = re.sub(r"(?<![^/])([^/]+)/(?=\1\.\d)", "", modules.get(name, name))
    return re.findall(r"[^/.]+(?:\.\d+)*", name)[:-1]


def _overlay(alignment: Alignment, modules: Mapping[str, str], *, staged: bool) -> dict[Vertex, Item]:
    """An item for each vertex of the second graph, and for each that was removed from the first."""
    pairs = alignment.pairs
    old = {pairs.get(x, x): {pairs.get(s, s): "removed" for s, _ in x.sources.values()} for x in alignment.a}
    new = {y: {s: "same" if s in old.get(y, ()) else "added" for s, _ in y.sources.values()} for y in alignment.b}
    reads = {vertex: old.get(vertex, {}) | new.get(vertex, {}) for vertex in new | old}
    items = {}
    for v in postorder(sorted(reads, key=lambda vertex: not reads[vertex]), reads.__getitem__):
        fields = {name: x for name, x in v.fields.items() if v.node and name != "output count"}
        facts = [f"{name} = {x.shown() if isinstance(x, Data) else x}" for name, x in fields.items()]
        facts += [f"{value.name}: {type_text(value) or '?'}" for value in v.values]
        path = _folders(v.name, modules) if not staged else ["other"]
        if staged and v.node:
            path = [stage_of(v.node), *(() if is_update(v.namespace) else _folders(layer_of(v.node), modules))]
        constants = {slot: x for slot, (x, _) in v.sources.items() if x.namespace == SHARED_CONSTANT}
        facts += [f"input {slot} = {x.fields['value'].shown()}" for slot, x in constants.items() if "value" in x.fields]
        items[v] = Item(v.operator or v.kind, v.name, v.kind, path, facts, [x.name for x in v.values if x.name])
    for v, item in reversed(items.items()):
        item.reads = {items[source]: status for source, status in reads[v].items()}
        # Outputs are filed with their source, and weights and inputs with their first reader.
        item.path = next(iter(item.reads)).path if v.kind == "output" else item.path
        for source in (source for source in item.reads if source.kind in ("input", "weight")):
            source.path = item.path
    return items


def _places(result: Differences, report: Report, drawn: Mapping[Vertex, Item]) -> Iterator[tuple[Change, list[Item]]]:
    """Each change with its items. Names need not be unique, so a change of the graph is traced to its own edit."""
    alignment = result.alignment
    edits = grouped(reversed(alignment.edits), lambda e: (e.action, e.vertex.kind, e.vertex.name, e.vertex.scope))
    stored = grouped((item for item in drawn.values() if item.kind in ("input", "weight")), lambda item: item.name)
    if result.kind == "model_and_step":
        step = result.steps()[0]
        own = {x: layer_of(v.node) for v, x in drawn.items() if v.node and x.path[0] in model_stages(step)}
        layers = grouped(own, own.__getitem__)
        # From the vertices of either model to those of the one inside the step.
        copy = {v: v for v in (alignment.b if step is result.b else alignment.a)}
        copy |= alignment.pairs if step is result.b else {y: x for x, y in alignment.pairs.items()}
    for change in result.changes:
        found = edits[change.action, change.subject, change.name, change.scope or ""]
        vertex = found.pop().vertex if found else None
        if vertex is None:
            yield change, stored[change.name] if change.subject in ("weight", "state") and not change.scope else []
        elif result.kind != "model_and_step":
            yield change, [drawn[vertex]]
        elif (vertex := copy.get(vertex)) is None or vertex.kind == "output":
            yield change, []
        elif vertex.node:
            yield change, layers[vertex.name.lstrip("/")]
        else:
            names = sorted(vertex.values[0].meta.get(SOURCES, {vertex.name}))
            yield change, [item for name in names for item in stored[step.step.initializers.get(name, name)]]
    for change in report.forward:
        yield change, layers[change.name.lstrip("/")] if change.subject == "node" else []


def _path_of(change: Change, kind: str, modules: Mapping[str, str]) -> list[str]:
    if change.subject == "setting":
        return [next((stage for stage, keys in STAGES.items() if change.name.partition(".")[0] in keys), "other")]
    if kind == "model_and_step":
        return ["forward", *_folders(change.name, modules)]
    return ["other" if change.subject == "opset" else "functions"]


def _find_forms(drawn: Mapping[Vertex, Item], steps: Sequence[Subject]) -> None:
    """The update repeats its nodes for each parameter. Those that compute the same from like values get one form."""
    owners = {name for step in steps for name in (*step.step.parameters, *step.step.statistics)}
    forms: dict[Hashable, int] = {}
    found: dict[Item, int] = {}
    for vertex, item in drawn.items():
        key, stage = item.name.removesuffix(NEXT), item.path[0]
        owner = key if key in owners else key.split("/", 2)[-1]
        form: Hashable = (item.title, repr(vertex.fields), *map(found.get, item.reads))
        if item.kind != "node":
            form = item.kind, key.removesuffix(owner) if owner in owners else key
        elif not is_update(stage) and stage != "loss":
            form = stage
        found[item] = forms.setdefault(form, len(forms))
        item.form = stage if stage == SHARED_CONSTANT else found[item] if is_update(stage) else None

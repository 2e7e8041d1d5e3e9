"""A diff as one HTML file. Names from a model travel as JSON, and the script shows them as text only."""

import base64
import hashlib
import json
from collections import defaultdict
from dataclasses import asdict
from importlib import resources
from string import Template
from typing import Any

from ortclip.files import PathLike, check_writable, staged
from ortclip.inspection.diff.changes import Change, change_of
from ortclip.inspection.diff.diff_text import change_line, detail_text, forward_summary, tally
from ortclip.inspection.diff.differences import Differences
from ortclip.inspection.diff.edits import Alignment
from ortclip.inspection.diff.formula import stage_formulas
from ortclip.inspection.diff.vertices import Vertex, type_text, vertices
from ortclip.inspection.diff.views import Item, Views
from ortclip.inspection.parameter_rows import parameter_rows
from ortclip.inspection.step_stages import STAGES, layer_of, stage_of
from ortclip.inspection.subject import Subject
from ortclip.inspection.tensors import Data
from ortclip.inspection.wording import counted, one_line
from ortclip.iterables import grouped

_MOST_FORMULA_LINES = 400
_MOST_FIRST_CHANGES = 30


def write_page(result: Differences, path: PathLike) -> None:
    output = check_writable(path, *result.a.files, *result.b.files)
    folder = resources.files("ortclip.inspection.diff") / "assets"
    template, style, script = ((folder / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js"))
    # Without "<", nothing in the data can end its script element.
    data = json.dumps(page_data(result), separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    with staged(output) as stand_in:
        page = Template(template).substitute(style=style, script=script, data=data, digest=digest)
        stand_in.write_text(page, encoding="utf-8", newline="\n")


def page_data(result: Differences) -> dict[str, Any]:
    step = next(reversed(result.steps()), None) if result.kind != "checkpoints" else None
    changes = [*result.forward, *result.changes]
    items = _step_items(step, result.forward) if step and result.kind == "model_and_step" else _items(result.alignment)
    drawn = [number for number, item in enumerate(items) if item.kind == "node" or not step]
    order = {name: place for place, name in enumerate(STAGES)}
    if step:
        drawn.sort(key=lambda number: order.get(items[number].path[0], len(order)))
    views = Views(items, {stage.name: stage.summary for stage in result.stages})
    if drawn:
        views.add("stages" if step else "graph", drawn)
    for item in items:  # a step's inputs and outputs are shown beside the nodes that they touch
        for source in (items[number] for number, _ in item.reads):
            source.view, item.view = (
                x.view if x.view is not None else y.view for x, y in ((source, item), (item, source))
            )
    added = sum(stage.nodes for stage in result.stages if stage.name != "forward")
    summary = f"{counted(added, 'node')} added around the model" if result.kind == "model_and_step" else ""
    overview = [*forward_summary(result.forward), *map(change_line, result.changes[:_MOST_FIRST_CHANGES])]
    numbers = {(item.kind, item.name): number for number, item in enumerate(items)}
    return {
        "a": one_line(result.a.title),
        "b": one_line(result.b.title),
        "summary": ", ".join(filter(None, (summary, tally(changes)))) or "No differences",
        "overview": [one_line(line.strip()) for line in overview],
        "start": (None if step else views.add_changes()) or 0,
        "views": views.drawings,
        "items": [{key: value for key, value in vars(item).items() if key != "path"} for item in items],
        "formulas": {stage.name: _formulas(step, stage.name) for stage in result.stages if step},
        "changes": [
            {
                "status": c.action,
                "subject": c.subject,
                "text": one_line(change_line(c)),
                "item": numbers.get((c.subject, one_line(c.name))),
            }
            for c in changes
        ],
        "parameters": _parameters(result, step, numbers),
    }


def _formulas(step: Subject, stage: str) -> str:
    lines = stage_formulas(step, stage)
    if len(lines) > _MOST_FORMULA_LINES:  # the end holds the functions
        half = _MOST_FORMULA_LINES // 2
        lines = [*lines[:half], f"... {len(lines) - 2 * half:,} more lines ...", *lines[-half:]]
    return "\n".join(map(one_line, lines))


def _item(vertex: Vertex, status: str, notes: list[str]) -> Item:
    fields = {name: x for name, x in vertex.fields.items() if vertex.node and name != "output count"}
    facts = [f"{name} = {x.shown() if isinstance(x, Data) else x}" for name, x in fields.items()]
    facts += [f"{value.name}: {type_text(value) or '?'}" for value in vertex.values]
    if vertex.node is not None and vertex.namespace:
        layer = layer_of(vertex.node)
        path = [stage_of(vertex.node), *layer.split("/" if "/" in layer else ".")[:-1]]
    else:
        path = ["other"] if vertex.node is None else vertex.name.strip("/").split("/")[:-1]
    title, name = one_line(vertex.operator or vertex.kind), one_line(vertex.name)
    return Item(title, name, vertex.kind, status, list(map(one_line, path)), list(map(one_line, notes + facts)))


def _step_items(step: Subject, forward: list[Change]) -> list[Item]:
    """The step's graph, where all but the forward pass is new."""
    graph = [v for v in vertices(step.model.graph, step.model.opset_imports.get("", 1)) if v.namespace != "constant"]
    numbers = {v: n for n, v in enumerate(graph)}
    changed = {c.name.lstrip("/"): c for c in forward if c.subject == "node"}
    items = []
    for vertex in graph:
        status, notes = "same" if vertex.node is None or stage_of(vertex.node) == "forward" else "added", []
        if vertex.node is not None and status == "same" and (change := changed.get(layer_of(vertex.node))):
            status, notes = "changed", [detail_text(change)]
        items.append(item := _item(vertex, status, notes))
        for slot, (source, _) in vertex.sources.items():
            if source in numbers:
                item.reads.append((numbers[source], "same"))
            else:
                item.facts.append(one_line(f"input {slot} = {source.fields['value'].shown()}"))
    return items


def _items(alignment: Alignment) -> list[Item]:
    """Both graphs laid over each other. What was removed follows the vertex that came before it."""
    pairs, back = alignment.pairs, {y: x for x, y in alignment.pairs.items()}
    edits = grouped(alignment.edits, lambda edit: edit.vertex)
    removed, before = defaultdict[Vertex | None, list[Vertex]](list), None
    for x in alignment.a:
        if x in pairs:
            before = pairs[x] if x.kind == "node" else before
        else:
            removed[before].append(x)
    graph = [v for y in (None, *alignment.b) for v in (y, *removed.get(y, ())) if v is not None]
    numbers = {vertex: number for number, vertex in enumerate(graph)}
    items = []
    for v in graph:
        status = edits[v][0].action if v in edits else "same"
        notes = [detail_text(change_of(edit)) for edit in edits.get(v, ()) if edit.details]
        items.append(item := _item(v, status, notes))
        own = [numbers[pairs.get(source, source)] for source, _ in v.sources.values()]
        old = [numbers[pairs.get(source, source)] for source, _ in back[v].sources.values()] if v in back else []
        item.reads = [(n, "same" if n in old else "removed" if status == "removed" else "added") for n in own]
        item.reads += [(n, "removed") for n in old if n not in own]
    for v in reversed(graph):  # weights and inputs are filed with their first reader, and outputs with their source
        if v.node is None and (near := [x for x, _ in (*v.readers, *v.sources.values())]):
            items[numbers[v]].path = items[numbers[pairs.get(near[0], near[0])]].path
    return items


def _parameters(result: Differences, step: Subject | None, numbers: dict[tuple[str, str], int]) -> list[dict[str, Any]]:
    moved = {change.name: change for change in result.changes if change.subject == "weight"}
    if step is not None:
        rows = [asdict(row) for row in parameter_rows(step)]
    else:
        tensors = result.b.state or {
            name: x.const_value for name, x in result.b.model.graph.initializers.items() if x.const_value
        }
        rows = [{"name": name, "shape": list(Data(x).dims), "size": Data(x).size} for name, x in tensors.items()]
    for row in rows:
        change, row["name"] = moved.get(row["name"]), one_line(row["name"])
        row["item"] = numbers.get(("weight", row["name"]), numbers.get(("input", row["name"])))
        if change is not None:
            row["status"] = change.action
            row |= {key: f"{x:.3g}" for key in ("largest", "relative") if (x := getattr(change, key)) is not None}
    return rows

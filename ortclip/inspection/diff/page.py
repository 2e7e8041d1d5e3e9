"""A diff's report as one HTML file. Names from a model travel as JSON, and the script shows them as text only."""

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

from ortclip.files import PathLike, check_writable, staged
from ortclip.inspection.diff.changes import Change
from ortclip.inspection.diff.differences import Differences
from ortclip.inspection.diff.formula import merged, parameter_formulas, part_lines, stage_formulas, stage_named
from ortclip.inspection.diff.items import Item, graph_items
from ortclip.inspection.diff.report import Report, change_line, forward_summary
from ortclip.inspection.diff.views import Views
from ortclip.inspection.parameter_rows import parameter_rows
from ortclip.inspection.step_stages import STAGES
from ortclip.inspection.subject import Subject
from ortclip.inspection.tensors import Data
from ortclip.inspection.wording import one_line
from ortclip.iterables import grouped

# A row of a table, by column. Its "status" colours it, and its "place" is the address that it links to.
_Row = dict[str, Any]


def write_page(result: Differences, path: PathLike, stage: str | None, parameter: str | None) -> None:
    output = check_writable(path, *result.a.files, *result.b.files)
    folder = resources.files("ortclip.inspection.diff") / "assets"
    template, style, script = ((folder / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js"))
    # Without "<", nothing in the data can end its script element.
    data = json.dumps(page_data(result, stage, parameter), separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    with staged(output) as stand_in:
        page = Template(template).substitute(style=style, script=script, data=data, digest=digest)
        stand_in.write_text(page, encoding="utf-8", newline="\n")


def page_data(result: Differences, stage: str | None = None, parameter: str | None = None) -> dict[str, Any]:
    report, steps = Report(result), result.steps() if result.kind != "checkpoints" else []
    items = graph_items(result, report) if result.kind != "checkpoints" else []
    views = Views(items, _stage_notes(report, items))
    if items:
        views.add("stages" if steps else "graph", items)
    stages = {box["title"]: {"view": box["view"]} for box in views.drawings[0]["boxes"]} if steps else {}
    for name, *_ in report.stage_rows():
        formulas = merged([stage_formulas(step, name) for step in steps])
        views.drawings[stages[one_line(name)]["view"]]["formulas"] = _lines(formulas)
    # An input that was removed comes before a weight that has taken its name.
    stored = {
        item.name: views.numbers[item] for item in sorted(items, key=_is_kept) if item.kind in ("input", "weight")
    }
    places = {id(change): {"item": views.numbers[item]} for item in reversed(items) for change in item.changes}
    listed = [(change, heading) for heading, changes in report.sections.items() for change in changes]
    listed += [(change, "Forward graph") for change in report.forward]
    rows = {id(change): number for number, (change, _) in enumerate(listed)}
    shown = [
        {
            "title": one_line(item.title),
            "name": one_line(item.name),
            "status": item.status,
            "facts": _lines(item.facts),
            "reads": [views.numbers[source] for source in item.reads],
            "changes": [rows[id(change)] for change in item.changes if id(change) in rows],
            "view": views.homes[item],
        }
        for item in items
    ]
    for name, details in _parameter_details(steps, views.numbers).items():
        if name in stored:
            shown[stored[name]] |= details
    overview = [report.forward_heading(), *forward_summary(result.forward)] if result.kind == "model_and_step" else []
    start = {"item": stored[parameter]} if steps and parameter in stored else stages.get(stage_named(stage or ""))
    if stage is not None or parameter is not None:
        overview += ["", *part_lines(result.steps(), stage, parameter)]
    return {
        "title": one_line(f"{result.a.title} → {result.b.title}"),
        "verdict": report.verdict(),
        "notes": _lines(report.notes()),
        "overview": _lines(overview),
        "start": start or {"view": (None if steps else views.add_changes()) or 0},
        "views": views.drawings,
        "items": shown,
        "tables": {
            "changes": _table(
                {"Change": change_line(change), "Kind": heading, "Stage": change.stage, **_moved(change, places)}
                for change, heading in listed
            ),
            "parameters": _table(_parameters(result, report, places, stored)),
            "layers": _table(
                {"Layer": name, "Weights": count, "Most relative": most} for name, count, most in report.layer_rows()
            ),
            "stages": _table(
                {"Stage": name, "Before": before, "Nodes": nodes, "Settings": summary, "place": stages[one_line(name)]}
                for name, before, nodes, summary in report.stage_rows()
            ),
        },
    }


def _lines(lines: Iterable[str]) -> list[str]:
    return [one_line(line) for line in lines]


def _is_kept(item: Item) -> bool:
    return item.status != "removed"


def _table(rows: Iterable[_Row]) -> list[_Row]:
    return [{key: one_line(x) if isinstance(x, str) else x for key, x in row.items()} for row in rows]


def _stage_notes(report: Report, items: Sequence[Item]) -> dict[str, str]:
    """The settings of each stage, in the order of the stages. Of two steps, those that changed, if any did."""
    notes = {name: summary for name, _, _, summary in report.stage_rows()}
    for stage, settings in grouped((item for item in items if item.kind == "setting"), lambda x: x.path[0]).items():
        notes[stage] = "; ".join(change_line(item.changes[0]) for item in settings)
    return {name: notes[name] for name in {**STAGES, **notes} if name in notes}


def _moved(change: Change, places: Mapping[int, _Row]) -> _Row:
    sizes = {"Largest": change.largest, "Relative": change.relative}
    cells = {column: None if size is None else f"{size:.3g}" for column, size in sizes.items()}
    return cells | {"status": change.action, "place": places.get(id(change))}


def _parameter_details(steps: Sequence[Subject], numbers: Mapping[Item, int]) -> dict[str, _Row]:
    names = list(dict.fromkeys(name for step in steps for name in (*step.step.parameters, *step.step.frozen)))
    ways = zip(*(parameter_formulas(step, names) for step in steps), strict=True)
    details: dict[str, _Row] = {name: {"formulas": _lines(merged(way))} for name, way in zip(names, ways, strict=True)}
    nodes = {
        value: numbers[item] for item in sorted(numbers, key=_is_kept) if item.kind == "node" for value in item.values
    }
    for name, gradient in (pair for step in steps for pair in step.step.cut.gradients.items()):
        details[name]["gradient"] = [nodes[gradient]] if gradient in nodes else []
    return details


def _parameters(
    result: Differences, report: Report, places: Mapping[int, _Row], stored: Mapping[str, int]
) -> Iterator[_Row]:
    """The tensors that changed, in the report's order, and then the other parameters."""
    first, second = map(_tensor_rows, (result.a, result.b))
    # A step or a checkpoint says more than a plain model.
    fuller = first if result.kind != "models" and not (result.b.signature or result.b.is_checkpoint) else second
    others = {name: row for name, row in fuller.items() if "Status" in row or not result.stages}
    for change in (x for heading in ("Weights", "Inputs", "State") for x in report.sections.get(heading, ())):
        old, new = first.get(change.name, {}), second.get(change.name, {})
        row = new | old if change.action == "removed" else old | new
        if change.subject != "input" or "Status" in row:
            if change.action != "removed" or change.name not in second:
                others.pop(change.name, None)
            yield {"Name": change.name, **row, "Change": change.action, **_moved(change, places)}
    for name, row in others.items():
        yield {"Name": name, **row, "place": {"item": stored[name]} if name in stored else None}


def _tensor_rows(side: Subject) -> dict[str, _Row]:
    tensors = side.state or {name: x.const_value for name, x in side.model.graph.initializers.items() if x.const_value}
    rows: dict[str, _Row] = {
        name: {"Shape": str(list(Data(x).dims)), "Values": Data(x).size} for name, x in tensors.items()
    }
    for row in parameter_rows(side) if side.signature else ():
        status = "trained" if row.trained else f"frozen: {row.reason}"
        rows[row.name] = {"Shape": str(row.shape), "Values": row.size, "Status": status}
        rows[row.name] |= {"Computes in": row.precision, "Group": row.group}
    return rows

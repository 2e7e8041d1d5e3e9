"""A diff's report as one HTML file. Names from a model travel as JSON, and the script shows them as text only."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

from ortclip.files import PathLike, check_writable, staged
from ortclip.format.signature import PREFIX
from ortclip.inspection.diff.changes import Change
from ortclip.inspection.diff.differences import Differences
from ortclip.inspection.diff.formula import merged, parameter_formulas, part_lines, stage_formulas, stage_named
from ortclip.inspection.diff.items import Item, graph_items
from ortclip.inspection.diff.report import Report, change_line, forward_summary
from ortclip.inspection.diff.views import Views
from ortclip.inspection.parameter_rows import parameter_rows
from ortclip.inspection.step_stages import STAGES
from ortclip.inspection.subject import Subject
from ortclip.inspection.wording import one_line
from ortclip.iterables import grouped

# A row of a table, by column. Its "status" colours it, and its "place" is the address that it links to.
_Row = dict[str, Any]


def write_page(result: Differences, path: PathLike, stage: str | None, parameter: str | None) -> None:
    output = check_writable(path, *result.a.files, *result.b.files)
    folder = resources.files("ortclip.inspection.diff") / "assets"
    template, style, script = ((folder / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js"))
    # Without "<", nothing in the data can end its script element.
    data = json.dumps(_printable(page_data(result, stage, parameter)), separators=(",", ":")).replace("<", "\\u003c")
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
    stages = {x["title"]: {"view": view} for view, x in enumerate(views.drawings) if steps and x["parent"] == 0}
    for name in stages.keys() & {row[0] for row in report.stage_rows()}:
        views.drawings[stages[name]["view"]]["formulas"] = merged([stage_formulas(step, name) for step in steps])
    places = {id(change): {"item": views.numbers[item]} for item in reversed(items) for change in item.changes}
    # Where both sides have a value of one name, the second's wins.
    by_side = sorted((item for item in items if item.kind != "output"), key=lambda item: item.status != "removed")
    values = {name: {"item": views.numbers[item]} for item in by_side for name in item.values}
    listed = [(change, heading) for heading, changes in report.sections.items() for change in changes]
    listed += [(change, "Forward graph") for change in report.forward]
    rows = {id(change): number for number, (change, _) in enumerate(listed)}
    shown: list[_Row] = [
        {key: getattr(item, key) for key in ("title", "name", "status", "facts")}
        | {"view": views.homes[item], "reads": [views.numbers[source] for source in item.reads]}
        | {"changes": [rows[id(change)] for change in item.changes if id(change) in rows]}
        for item in items
    ]
    names = list(values.keys() & {name for step in steps for name in (*step.step.parameters, *step.step.frozen)})
    for name, *ways in zip(names, *(parameter_formulas(step, names) for step in steps), strict=True):
        gradients = [values[x]["item"] for step in steps if (x := step.step.cut.gradients.get(name, "")) in values]
        shown[values[name]["item"]] |= {"formulas": merged(ways), "gradient": gradients[-1:]}
    overview = [report.forward_heading(), *forward_summary(result.forward)] if result.kind == "model_and_step" else []
    start = values.get(parameter or "") or stages.get(stage_named(stage or ""))
    if not start and (stage or parameter):  # it has no box, or there is no such part
        overview += ["", *part_lines(result.steps(), stage, parameter)]
    return {
        "title": f"{result.a.title} → {result.b.title}",
        "verdict": report.verdict(),
        "notes": list(report.notes()),
        "overview": overview + report.preface,
        "start": start or {"view": (None if steps else views.add_changes()) or 0},
        "views": views.drawings,
        "items": shown,
        "tables": {
            "changes": [
                {"Change": change_line(x), "Kind": kind, "Stage": x.stage} | _cells(x, places) for x, kind in listed
            ],
            "parameters": list(_parameters(result, report, places, values)),
            "layers": [{"Layer": name, "Weights": n, "Most relative": most} for name, n, most in report.layer_rows()],
            "stages": [
                {"Stage": name, "Before": before, "Nodes": nodes, "Settings": summary, "place": stages.get(name)}
                for name, before, nodes, summary in report.stage_rows()
            ],
        },
    }


def _printable(data: Any) -> Any:
    """Every text in the data, as the terminal would show it."""
    if isinstance(data, dict):
        return {key: _printable(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_printable, data))
    return one_line(data) if isinstance(data, str) and not data.isprintable() else data


def _stage_notes(report: Report, items: Sequence[Item]) -> dict[str, str]:
    """The settings of each stage, in the order of the stages. Of two steps, those that changed, if any did."""
    notes = {name: summary for name, _, _, summary in report.stage_rows()}
    for stage, settings in grouped((item for item in items if item.kind == "setting"), lambda x: x.path[0]).items():
        notes[stage] = "; ".join(change_line(item.changes[0]) for item in settings)
    return {name: notes[name] for name in {**STAGES, **notes} if name in notes}


def _cells(change: Change, places: Mapping[int, _Row]) -> _Row:
    sizes = {"Largest": change.largest, "Relative": change.relative}
    cells = {column: None if size is None else f"{size:.3g}" for column, size in sizes.items()}
    return cells | {"status": change.action, "place": places.get(id(change))}


def _parameters(
    result: Differences, report: Report, places: Mapping[int, _Row], values: Mapping[str, _Row]
) -> Iterator[_Row]:
    """The tensors that changed, in the report's order, and then the other parameters."""
    first, second = map(_tensor_rows, (result.a, result.b))
    # A step or a checkpoint says more than a plain model.
    fuller = first if result.kind != "models" and not (result.b.signature or result.b.is_checkpoint) else second
    others = {name: row for name, row in fuller.items() if "Status" in row or not result.stages}
    if not (result.a.state and result.b.state):  # the rest of the state was not compared
        others = {name: row for name, row in others.items() if not name.startswith(PREFIX)}
    for change in (x for heading in ("Weights", "Inputs", "State") for x in report.sections.get(heading, ())):
        old, new = first.get(change.name, {}), second.get(change.name, {})
        row = new | old if change.action == "removed" else old | new
        if change.subject != "input" or "Status" in row:
            if change.action != "removed" or change.name not in second:
                others.pop(change.name, None)
            yield {"Name": change.name, **row, "Change": change.action, **_cells(change, places)}
    for name, row in others.items():
        yield {"Name": name, **row, "place": values.get(name)}


def _tensor_rows(side: Subject) -> dict[str, _Row]:
    tensors = side.state or {name: x.const_value for name, x in side.model.graph.initializers.items() if x.const_value}
    rows: dict[str, _Row] = {
        name: {"Shape": str(list(x.shape.numpy())), "Values": x.size} for name, x in tensors.items()
    }
    for row in parameter_rows(side) if side.signature else ():
        status = "trained" if row.trained else f"frozen: {row.reason}"
        rows[row.name] = {"Shape": str(row.shape), "Values": row.size, "Status": status}
        rows[row.name] |= {"Computes in": row.precision, "Group": row.group}
    return rows

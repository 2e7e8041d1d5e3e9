"""A diff as text, for the terminal."""

import difflib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ortclip.errors import Error
from ortclip.inspection.diff.changes import Change
from ortclip.inspection.diff.differences import Differences
from ortclip.inspection.diff.formula import parameter_formulas, stage_formulas
from ortclip.inspection.step_stages import stages
from ortclip.inspection.subject import Subject
from ortclip.inspection.wording import counted, joined, shortened, table

_SIGNS = {"added": "+", "removed": "-", "changed": "~", "rewired": ">"}
_HEADINGS = {
    "setting": "Settings",
    "opset": "Opsets",
    "input": "Inputs",
    "output": "Outputs",
    "function": "Functions",
    "node": "Nodes",
    "weight": "Weights",
    "state": "State",
}
_MOST_LINES = {"models": 40, "checkpoints": 20, "steps": 6, "model_and_step": 6}
_MOST_ITEMS = 8
_LONGEST_VALUES = 60


def diff_text(result: Differences, *, everything: bool = False) -> str:
    most = None if everything else _MOST_LINES[result.kind]
    lines = [f"--- {result.a.title}", f"+++ {result.b.title}"]
    if result.kind == "model_and_step":
        lines += _transform(result, everything)
        lines += ["", "The model differs from the one inside the step:"] if result.changes else []
    for subject, heading in _HEADINGS.items():
        changes = [change for change in result.changes if change.subject == subject]
        if subject in ("weight", "state"):
            changes.sort(key=lambda change: -(change.relative or 0))
        if changes and subject == "node" and result.kind == "steps" and not everything:
            lines += ["", heading, *_stage_changes(result, changes)]
        elif changes:
            listed = [f"  {change_line(change)}" for change in changes]
            lines += ["", heading, *shortened(listed, None if subject == "setting" else most)]
    lines += _by_layer(result.changes, most)
    lines += ["", *(f"The {x.kind} {x.name!r} is named {y.name!r} in the second." for x, y in result.renamed())]
    lines += [
        f"{step.title} has no state file, so no parameter's value was compared."
        for step in result.steps()
        if not step.state
    ]
    lines += _data(result)
    if result.kind == "model_and_step":
        lines.append("Open a part with --stage NAME or --param NAME, or draw all with --html FILE.")
    else:
        lines.append(f"{tally(result.changes)}." if result.changes else "No differences in structure or weights.")
    return joined(lines)


def tally(changes: Iterable[Change]) -> str:
    counts = Counter((change.subject, change.action) for change in changes)
    nouns = {"state": "state tensor"}
    return ", ".join(f"{counted(n, nouns.get(subject, subject))} {action}" for (subject, action), n in counts.items())


def change_line(change: Change) -> str:
    title = " ".join(filter(None, (_SIGNS[change.action], change.operator, change.name)))
    title += f" of {change.layer}" if change.layer and not change.name.startswith(change.layer) else ""
    title += f" in {change.scope}" if change.scope else ""
    return title + (f": {text}" if (text := detail_text(change)) else "")


def _by_layer(changes: Iterable[Change], most: int | None) -> list[str]:
    moved = defaultdict(list)
    for change in changes:
        if change.layer and change.relative is not None:
            moved[change.layer].append(change.relative)
    rows = [(layer, len(each), f"{max(each):.3g}") for layer, each in sorted(moved.items(), key=lambda x: -max(x[1]))]
    return ["", *shortened(table([("layer", "weights", "most relative"), *rows], "<>>"), most)] if len(rows) > 1 else []


def detail_text(change: Change) -> str:
    parts = []
    for name, sides in change.details.items():
        prefix, (old, new) = "" if name == "value" else f"{name} ", map(_value, sides.values())
        if change.action in ("added", "removed"):
            value = sides["b" if change.action == "added" else "a"]
            shown = _items(value) if name in ("reads", "feeds") else _value(value)
            parts += [("" if name == "type" else prefix) + shown] if shown else []
        elif change.largest is None or (old != new and len(old + new) <= _LONGEST_VALUES):
            parts.append(f"{prefix}{old} -> {new}" if old != new else f"{name} differs")
    if change.largest is not None:
        parts.append(f"largest change {change.largest:.3g}, relative {change.relative:.3g}")
    return "; ".join(parts)


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{_items(value)}]"
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)


def _items(values: Sequence[Any]) -> str:
    rest = [f"and {len(values) - _MOST_ITEMS} more"] if len(values) > _MOST_ITEMS else []
    return ", ".join([*map(_value, values[:_MOST_ITEMS]), *rest])


def _transform(result: Differences, everything: bool) -> Iterator[str]:
    step = result.steps()[0]
    rows = [(stage.name, f"{stage.nodes:,}", stage.summary) for stage in result.stages]
    yield from ("", *table([("stage", "nodes", "settings"), *rows], "<><"), "")
    nodes = (result.a if step is result.b else result.b).model.graph.all_nodes()
    kinds = Counter("constant" if node.op_type == "Constant" else "node" for node in nodes)
    total = " and ".join(counted(kinds[kind], kind) for kind in sorted(kinds, reverse=True)) or "no nodes"
    yield f"Forward graph ({total} in the model)" + ("" if result.forward else ": unchanged")
    if everything:
        yield from (f"  {change_line(change)}" for change in result.forward)
    else:
        yield from shortened(list(forward_summary(result.forward)), _MOST_LINES[result.kind])


def forward_summary(changes: Iterable[Change]) -> Iterator[str]:
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for change in changes:
        details, kinds = dict(change.details), []
        if change.subject == "opset":
            yield f"  opset {detail_text(change).removeprefix('version ')}"
            continue
        if change.action == "removed":
            kinds.append("folded away, or not needed for the loss")
        if narrowed := details.pop("type", None):
            kinds.append(f"computed in {narrowed['b']}")
        if details.pop("operator", None):
            kinds.append("rewritten with other operators")
        if details.pop("output count", None):
            kinds.append("given more outputs, for the backward pass")
        for kind in kinds + [f"with another {name}" for name in details]:
            groups[kind][change.operator or ""] += 1
    for kind, operators in groups.items():
        yield f"  {operators.total():,} {kind}: {_items([f'{name} ({n})' for name, n in operators.most_common()])}"


def _stage_changes(result: Differences, changes: Sequence[Change]) -> list[str]:
    """A few changes are listed, and many are counted by stage."""
    if len(changes) <= 2 * _MOST_LINES["steps"]:
        return [f"  {change_line(change)}" for change in changes]
    before, after = ({stage.name: stage.nodes for stage in side} for side in (stages(result.a), result.stages))
    counts = Counter((change.stage or "functions", change.action) for change in changes)
    rows = [
        (name, before.get(name, ""), after.get(name, ""), *(counts[name, action] or "" for action in _SIGNS))
        for name in (*(after | before), "functions")
        if any(counts[name, action] for action in _SIGNS)
    ]
    return [*table([("stage", "before", "after", *_SIGNS), *rows], "<>>>>>>"), "  (--stage NAME or --all shows them)"]


def _data(result: Differences) -> Iterator[str]:
    if result.data is None:
        return
    first, compared = result.data.first, counted(result.data.tensors, "paired tensor")
    if first is None:
        yield f"On the data, {compared} agree within {result.data.tolerance:g}."
        return
    name = repr(first.a) + ("" if first.a == first.b else f" ({first.b!r} in the second)")
    how = "other text" if first.shapes[0] == first.shapes[1] else f"shapes {first.shapes[0]} and {first.shapes[1]}"
    if first.largest is not None:
        how = f"largest change {first.largest:.3g}, relative {first.relative:.3g}"
    source = f", from the {first.operator} node {first.node!r}" if first.node else ""
    yield f"First tensor that differs, in the batch from row {first.row}: {name}{source}: {how}."


def part_lines(result: Differences, stage: str | None, parameter: str | None) -> list[str]:
    """One stage or parameter as formulas. Between two steps, each line is marked as in a unified diff."""
    steps = result.steps()
    if not steps:
        raise Error("--stage and --param open a part of a training step, but neither file is one.")

    def part(step: Subject) -> list[str]:
        lines = [] if stage is None else stage_formulas(step, stage)
        return lines if parameter is None else lines + parameter_formulas(step, parameter)

    if len(steps) == 1:
        return part(steps[0])
    old, new = map(part, steps)
    marked = list(difflib.unified_diff(old, new, n=len(old) + len(new), lineterm=""))[3:]
    return [f"{line[0]} {line[1:]}".rstrip() for line in marked] or new

"""What a diff tells, in its words and its order. The terminal and the page both render this."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ortclip.inspection.diff.changes import Change
from ortclip.inspection.diff.differences import Differences
from ortclip.inspection.diff.forward import model_stages
from ortclip.inspection.step_stages import stages
from ortclip.inspection.wording import counted
from ortclip.iterables import grouped

SIGNS = {"added": "+", "removed": "-", "changed": "~", "rewired": ">"}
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
_LONGEST_VALUES = 60


class Report:
    """Nothing in it is shortened, and every change leads from the first side to the second."""

    def __init__(self, result: Differences) -> None:
        self._result = result
        by_subject = grouped(result.changes, lambda change: change.subject)
        for subject in ("weight", "state"):
            by_subject[subject].sort(key=lambda change: -(change.relative or 0))
        self.sections = {heading: by_subject[subject] for subject, heading in _HEADINGS.items() if by_subject[subject]}
        self.forward = [_inverse(change) if result.a.signature else change for change in result.forward]
        differs = result.kind == "model_and_step" and result.changes
        self.preface = ["", "The model differs from the one inside the step:"] if differs else []
        # What became of the nodes that a step has around its model.
        self.action_around = "removed" if result.a.signature else "added"

    def verdict(self) -> str:
        result = self._result
        counts = [tally([*self.forward, *result.changes])]
        if result.kind == "model_and_step":
            around = sum(stage.nodes for stage in result.stages if stage.name not in model_stages(result.steps()[0]))
            counts.insert(0, f"{counted(around, 'node')} {self.action_around} around the model")
        compared = "structure or weights" if all(step.state for step in result.steps()) else "structure"
        return (", ".join(filter(None, counts)) or f"No differences in {compared}") + "."

    def notes(self) -> Iterator[str]:
        result = self._result
        yield from (f"The {x.kind} {x.name!r} is named {y.name!r} in the second." for x, y in result.renamed())
        for step in (step for step in result.steps() if not step.state):
            yield f"{step.title} has no state file, so no parameter's value was compared."
        if result.data is None:
            return
        first, compared = result.data.first, counted(result.data.tensors, "paired tensor")
        yield f"On the data, {compared} {'do not all ' if first else ''}agree within {result.data.tolerance:g}."
        if first is None:
            return
        name = repr(first.a) + ("" if first.a == first.b else f" ({first.b!r} in the second)")
        how = "other text" if first.shapes[0] == first.shapes[1] else f"shapes {first.shapes[0]} and {first.shapes[1]}"
        if first.largest is not None:
            how = f"largest change {first.largest:.3g}, relative {first.relative:.3g}"
        source = f", from the {first.operator} node {first.node!r}" if first.node else ""
        yield f"First tensor that differs, in the batch from row {first.row}: {name}{source}: {how}."

    def stage_rows(self) -> list[tuple[str, int | None, int, str]]:
        """Each stage, its nodes in the first of two steps and in the step, and its settings."""
        first = {stage.name: stage.nodes for stage in stages(self._result.a)} if self._result.kind == "steps" else {}
        second = {stage.name: (stage.nodes, stage.summary) for stage in self._result.stages}
        return [(name, first.get(name, 0) if first else None, *second.get(name, (0, ""))) for name in second | first]

    def layer_rows(self) -> list[tuple[str, int, str]]:
        """Each layer, how many of its weights moved, and the most that one did."""
        moved = defaultdict(list)
        for change in self._result.changes:
            if change.layer and change.relative is not None:
                moved[change.layer].append(change.relative)
        return [(name, len(each), f"{max(each):.3g}") for name, each in sorted(moved.items(), key=lambda x: -max(x[1]))]

    def forward_heading(self) -> str:
        model = self._result.b if self._result.a.signature else self._result.a
        kinds = Counter("constant" if node.op_type == "Constant" else "node" for node in model.model.graph.all_nodes())
        total = " and ".join(counted(kinds[kind], kind) for kind in sorted(kinds, reverse=True)) or "no nodes"
        return f"Forward graph ({total} in the model)" + ("" if self.forward else ": unchanged")


def _inverse(change: Change) -> Change:
    details = {name: {"a": sides["b"], "b": sides["a"]} for name, sides in change.details.items()}
    return replace(change, action="added" if change.action == "removed" else change.action, details=details)


def tally(changes: Iterable[Change]) -> str:
    counts = Counter((change.subject, change.action) for change in changes)
    nouns = {"state": "state tensor"}
    return ", ".join(f"{counted(n, nouns.get(subject, subject))} {action}" for (subject, action), n in counts.items())


def change_line(change: Change, most: int | None = None) -> str:
    """`most` limits the items of each list in the line."""
    title = " ".join(filter(None, (SIGNS[change.action], change.operator, change.name)))
    title += f" of {change.layer}" if change.layer and not change.name.startswith(change.layer) else ""
    title += f" in {change.scope}" if change.scope else ""
    return title + (f": {text}" if (text := _detail_text(change, most)) else "")


def _detail_text(change: Change, most: int | None) -> str:
    parts = []
    for name, sides in change.details.items():
        prefix, (old, new) = "" if name == "value" else f"{name} ", (_value(x, most) for x in sides.values())
        if change.action in ("added", "removed"):
            value = sides["b" if change.action == "added" else "a"]
            shown = _items(value, most) if name in ("reads", "feeds") else _value(value, most)
            parts += [("" if name == "type" else prefix) + shown] if shown else []
        elif change.largest is None or (old != new and len(old + new) <= _LONGEST_VALUES):
            parts.append(f"{prefix}{old} -> {new}" if old != new else f"{name} differs")
    if change.largest is not None:
        parts.append(f"largest change {change.largest:.3g}, relative {change.relative:.3g}")
    return "; ".join(parts)


def _value(value: Any, most: int | None) -> str:
    if isinstance(value, list):
        return f"[{_items(value, most)}]"
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)


def _items(values: Sequence[Any], most: int | None) -> str:
    shown = [_value(value, most) for value in values[:most]]
    return ", ".join(shown + ([f"and {len(values) - len(shown)} more"] if len(values) > len(shown) else []))


def forward_summary(changes: Iterable[Change], most: int | None = None) -> Iterator[str]:
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for change in changes:
        details, kinds = dict(change.details), []
        if change.subject == "opset":
            yield f"  opset {_detail_text(change, most).removeprefix('version ')}"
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
        counts = [f"{name} ({n})" for name, n in operators.most_common()]
        yield f"  {operators.total():,} {kind}: {_items(counts, most)}"

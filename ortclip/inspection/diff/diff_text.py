"""A diff's report as text, shortened for the terminal."""

from collections import Counter
from collections.abc import Sequence

from ortclip.inspection.diff.changes import Change
from ortclip.inspection.diff.differences import Differences
from ortclip.inspection.diff.report import SIGNS, Report, change_line, forward_summary
from ortclip.inspection.wording import joined, shortened, table

_MOST_LINES = {"models": 40, "checkpoints": 20, "steps": 6, "model_and_step": 6}
_MOST_ITEMS = 8


def diff_text(result: Differences, *, everything: bool = False) -> str:
    report = Report(result)
    most, most_items = (None, None) if everything else (_MOST_LINES[result.kind], _MOST_ITEMS)
    lines = [f"--- {result.a.title}", f"+++ {result.b.title}"]
    if result.kind == "model_and_step":
        rows = [(name, f"{nodes:,}", summary) for name, _, nodes, summary in report.stage_rows()]
        lines += ["", *table([("stage", "nodes", "settings"), *rows], "<><"), "", report.forward_heading()]
        each = (f"  {change_line(change)}" for change in report.forward)
        lines += each if everything else shortened(list(forward_summary(result.forward, most_items)), most)
        lines += report.preface
    for heading, changes in report.sections.items():
        listed = [f"  {change_line(change, most_items)}" for change in changes]
        if most and heading == "Nodes" and result.kind == "steps":
            lines += ["", heading, *(listed if len(listed) <= 2 * most else _counts_by_stage(report, changes))]
        else:
            lines += ["", heading, *shortened(listed, None if heading == "Settings" else most)]
    if len(layers := report.layer_rows()) > 1:
        lines += ["", *shortened(table([("layer", "weights", "most relative"), *layers], "<>>"), most)]
    lines += ["", *report.notes(), report.verdict()]
    if result.kind == "model_and_step":
        lines.append("Open a part with --stage NAME or --param NAME, or draw all with --html FILE.")
    return joined(lines)


def _counts_by_stage(report: Report, changes: Sequence[Change]) -> list[str]:
    counts = Counter((change.stage or "functions", change.action) for change in changes)
    rows = [
        (name, before or "", after or "", *(counts[name, action] or "" for action in SIGNS))
        for name, before, after, _ in (*report.stage_rows(), ("functions", 0, 0, ""))
        if any(counts[name, action] for action in SIGNS)
    ]
    return [*table([("stage", "before", "after", *SIGNS), *rows], "<>>>>>>"), "  (--stage NAME or --all shows them)"]

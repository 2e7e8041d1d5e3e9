"""An inspection as text, for the terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ortclip.format.signature import PREFIX
from ortclip.inspection.step_stages import setting_text
from ortclip.inspection.wording import counted, joined, memory, shortened, table
from ortclip.iterables import grouped

_Json = Mapping[str, Any]
_MARKS = {"passed": "ok", "failed": "FAILED", "not applicable": "n/a"}
_MOST_ROWS = 24
_MOST_FAULTS = 4
_ORIGINS = {"data": "The batch's input", "state": "The state's tensor", "weight": "The frozen weight"}


def overview_text(report: _Json, *, everything: bool = False) -> str:
    most = None if everything else _MOST_ROWS
    lines = [report["step"] + (f", for the target {report['target']}" if report["target"] else "")]
    lines += table(((s["name"], s["summary"]) for s in report["stages"] if any(s["settings"].values())), "<<")
    lines += ["", "Inputs", *table(((x["name"], _form(x)) for x in report["inputs"]), "<<")]
    lines += [*_parameters(report, most), *_state(report), *_memory(report["memory"]), *_ranks(report["ranks"])]
    lines += ["", "Audit"]
    for finding in report["audit"]:
        lines.append(f"  {_MARKS[finding['status']]:6}  {finding['claim']}")
        lines += shortened([f"          {fault}" for fault in finding["faults"]], most and _MOST_FAULTS)
    if report["kernels"] is not None:
        lines += _kernels(report["kernels"], everything)
    if report["data"]:
        lines += [*_non_finite(report["data"]), *_underflow(report["data"], most)]
    return joined(lines)


def _form(value: _Json, key: str = "type") -> str:
    return f"{value[key]}[{', '.join('?' if dim is None else str(dim) for dim in value['shape'])}]"


def _parameters(report: _Json, most: int | None) -> Iterator[str]:
    trained, frozen = ([row for row in report["parameters"] if row["trained"] == kind] for kind in (True, False))
    for title, rows, last in (("Trained", trained, "group"), ("Frozen", frozen, "reason")):
        if rows:
            values = counted(sum(row["size"] for row in rows), "value")
            yield from ("", f"{title}: {counted(len(rows), 'tensor')}, {values}")
            cells = [(r["name"], _form(r, "stored"), r["precision"], r[last] or "default") for r in rows]
            yield from shortened(table([("name", "stored as", "computes in", last), *cells], "<<<<"), most)


def _state(report: _Json) -> Iterator[str]:
    slots = [slot for slot in report["memory"]["slots"] if slot != "scalars"]
    folders = tuple(f"{PREFIX}{slot}/" for slot in slots)
    names = [x["name"] for x in report["state"]]
    rows = [(f"{folder}*", counted(sum(name.startswith(folder) for name in names), "tensor")) for folder in folders]
    for x in (x for x in report["state"] if not x["name"].startswith(folders)):
        rows.append((x["name"], _form(x) if x["value"] is None else setting_text(x["value"])))
    yield from ("", "State", *table(rows, "<<"))


def _memory(sizes: _Json) -> Iterator[str]:
    slots = ", ".join(f"{slot} {memory(size)}" for slot, size in sizes["slots"].items())
    notes = {"trained": "float32 masters", "state": slots, "total": "without activations and gradients"}
    rows = [(key, memory(size), notes.get(key, "")) for key, size in sizes.items() if key != "slots" and size]
    yield from ("", "Memory", *table(rows, "<><"))


def _ranks(ranks: Sequence[_Json] | None) -> Iterator[str]:
    if ranks:
        fullest = max(ranks, key=lambda sizes: sizes["total"])
        notes = {"state": "its share", "total": "without activations"}
        rows = [(key, memory(size), notes.get(key, "")) for key, size in fullest.items()]
        yield from ("", f"Memory of the fullest of {counted(len(ranks), 'rank')}", *table(rows, "<><"))


def _kernels(decisions: Sequence[_Json], everything: bool) -> Iterator[str]:
    """Each kind once, with its count and its first place, unless everything is wanted."""
    for title, refused in (("Kernels", False), ("Left to the runtime", True)):
        chosen = [x for x in decisions if bool(x["refusal"]) == refused]
        groups = grouped(chosen, lambda x: id(x) if everything else (x["kernel"], x["refusal"])).values()
        rows = [(x["kernel"], 1 + len(same), x["place"], x["refusal"] or _operators(x)) for x, *same in groups]
        header = "pattern" if refused else "kernel", "count", "first at", "why" if refused else "in place of"
        yield from ("", title, *(table([header, *rows], "<><<") if rows else ["  none"]))


def _operators(decision: _Json) -> str:
    counts = Counter[str](decision["operators"])
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in counts.items())


def _non_finite(trial: _Json) -> Iterator[str]:
    yield from ("", f"On the data, at a loss scale of {trial['loss_scale']:g}")
    if (fault := trial["non_finite"]) is None:
        yield f"  The loss, the gradients and the new weights are finite. Batches run: {trial['batches']:,}."
        return
    when = f"in the batch from row {fault['row']}"
    if fault["node"] is None:
        yield f"  {_ORIGINS[fault['stage']]} {fault['value']!r} already holds {fault['found']}, {when}."
        return
    layer = f" of {fault['layer']!r}" if fault["layer"] and fault["layer"] != fault["stage"] else ""
    yield f"  The first {fault['found']} appears in the {fault['stage']} stage{layer}, {when}:"
    yield f"  the {fault['operator']} node {fault['node']!r} writes it to {fault['value']!r} ({fault['type']})."
    if fault["type"] == "float16" and fault["found"] == "inf":
        scale = "a lower loss scale, which a dynamic one finds by skipping steps; or " * (fault["stage"] == "backward")
        yield f"  Float16 ends at 65504. Try {scale}keep_fp32 for this layer, or precision bf16."


def _underflow(trial: _Json, most: int | None) -> Iterator[str]:
    shares = ("zero", "subnormal", "overflow")
    rows = [row for row in trial["underflow"] if most is None or any(row[share] for share in shares)]
    if not rows:
        yield "  No gradient is too small or too large for float16."
        return
    rows.sort(key=lambda row: (-row["overflow"], -row["zero"], -row["subnormal"]))
    cells = [(row["name"], row["kind"], *(f"{row[share]:.2%}" for share in shares)) for row in rows]
    yield from ("", "Gradients in float16 at this scale, worst first")
    yield from shortened(table([("name", "kind", "lost to zero", *shares[1:]), *cells], "<<>>>"), most)

"""The fewest edits that a pairing of two graphs implies."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ortclip.inspection.diff.matching import Matcher, Pairs
from ortclip.inspection.diff.vertices import Vertex, declared
from ortclip.inspection.tensors import Data

_MOST_SEARCHED = 500
_MOST_RETRIES = 12
_RETRIED_VERTICES = 8000


class Edit(NamedTuple):
    # "added", "removed", "changed" or "rewired".
    action: str
    # Of the second graph, unless it was removed.
    vertex: Vertex
    # Each field that differs, with both values.
    details: dict[str, tuple[Any, Any]]


@dataclass
class Alignment:
    a: Sequence[Vertex]
    b: Sequence[Vertex]
    pairs: Pairs = field(default_factory=dict)
    edits: list[Edit] = field(default_factory=list)


def align(a: Sequence[Vertex], b: Sequence[Vertex], *, ports: str = "auto") -> Alignment:
    """`ports` pairs inputs and outputs by "name", by "position", or ("auto") by whichever fits."""
    pinned = _pinned(a, b, "input", ports) | _pinned(a, b, "output", ports)
    matcher = Matcher(a, b, pinned, same_names=ports != "auto")

    def best_of(assumed: Pairs, best: Alignment | None) -> Alignment:
        for pairs in matcher.pairings(assumed):
            edits = list(_edits(a, b, pairs))
            if best is None or len(edits) < len(best.edits):
                best = Alignment(a, b, pairs, edits)
            if _settled(best):
                break
        return best or Alignment(a, b)

    best = best_of({}, None)
    # Twins that were paired the wrong way round look like rewiring, so a small graph gets second tries.
    for x, y in itertools.islice(_suspects(best), min(_MOST_RETRIES, _RETRIED_VERTICES // (len(a) + len(b) + 1))):
        if not _settled(best):
            best = best_of({x: y}, best)
    return best


def _settled(alignment: Alignment) -> bool:
    """Whether no other pairing could be shorter, new values of weights aside."""
    edits = [edit for edit in alignment.edits if (edit.action, edit.vertex.kind) != ("changed", "weight")]
    return len(alignment.edits) <= 1 or len(edits) == abs(len(alignment.a) - len(alignment.b))


def _suspects(alignment: Alignment) -> Iterator[tuple[Vertex, Vertex]]:
    """Vertices at the edits, or just above them, that could be each other's partners."""
    pairs, back = alignment.pairs, {y: x for x, y in alignment.pairs.items()}
    near = [v for edit in alignment.edits[:_MOST_RETRIES] for v in (edit.vertex, back.get(edit.vertex)) if v]
    near += [source for vertex in near for source, _ in list(vertex.sources.values())[:_MOST_RETRIES]]
    near += [partner for vertex in near if (partner := pairs.get(vertex) or back.get(vertex))]
    first = set(alignment.a)
    left, right = ([v for v in dict.fromkeys(near) if (v in first) == side] for side in (True, False))
    for x, y in itertools.product(left, right):
        if x.role == y.role and pairs.get(x) is not y and not x.is_interface:
            yield x, y


def _pinned(a: Sequence[Vertex], b: Sequence[Vertex], kind: str, ports: str) -> Pairs:
    """Callers pass inputs by name, so the same names must mean the same. Other names may be a renaming."""
    left, right = ([v for v in side if v.kind == kind and v.is_interface] for side in (a, b))
    names = {v.name: v for v in reversed(right)}
    renamed = names.keys() != {v.name for v in left} and [v.fields for v in left] == [v.fields for v in right]
    if ports == "position" or (ports == "auto" and renamed):
        return dict(zip(left, right, strict=False))
    return {v: names.pop(v.name) for v in left if v.name in names}


def _edits(a: Sequence[Vertex], b: Sequence[Vertex], pairs: Pairs) -> Iterator[Edit]:
    back = {y: x for x, y in pairs.items()}
    yield from (Edit("removed", x, {}) for x in a if x not in pairs)
    disturbed: set[Vertex] = set()
    for y in b:
        if (x := back.get(y)) is None:
            disturbed.add(y)
            yield Edit("added", y, {})
            continue
        moved = [slot for slot in x.sources | y.sources if _image(x.sources.get(slot), pairs) != y.sources.get(slot)]
        changed = differing({"operator": x.operator, **x.fields}, {"operator": y.operator, **y.fields})
        # A new type or shape that only follows from an edit further up is no edit of its own.
        follows = moved or any(source in disturbed for source, _ in y.sources.values())
        if not changed and not follows and y.kind == "node":
            changed = _redeclared(x, y)
        if changed or follows:
            disturbed.add(y)
        if changed:
            yield Edit("changed", y, changed)
        rewired = {
            f"input {slot}" if isinstance(slot, int) else slot: (_name(x.sources.get(slot)), _name(y.sources.get(slot)))
            for slot in moved
            if not _spliced(x.sources.get(slot), y.sources.get(slot), pairs, back)
        }
        if rewired:
            yield Edit("rewired", y, rewired)


def differing(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {}
    for name in () if a == b else a | b:
        old, new = a.get(name), b.get(name)
        if isinstance(old, Data) and isinstance(new, Data) and old.form != new.form:
            forms = [{"type": x.form.partition("[")[0], "shape": list(x.dims)} for x in (old, new)]
            found |= differing(*forms)
        if old != new:
            found[name] = old, new
    return found


def _redeclared(x: Vertex, y: Vertex) -> dict[str, tuple[Any, Any]]:
    """Inner types and shapes are optional hints, so only those that contradict each other count."""
    found: dict[str, tuple[Any, Any]] = {}
    for u, v in zip(x.values, y.values, strict=False):
        if u.is_graph_output() or v.is_graph_output():
            continue
        if None not in (u.type, v.type) and u.type != v.type:
            found["type"] = declared(u)["type"], declared(v)["type"]
        if u.shape is not None and v.shape is not None:
            fixed = (m != n for m, n in zip(u.shape, v.shape, strict=False) if type(m) is type(n) is int)
            if len(u.shape) != len(v.shape) or any(fixed):
                found["shape"] = declared(u)["shape"], declared(v)["shape"]
    return found


_Edge = tuple[Vertex, int] | None


def _image(source: _Edge, pairs: Pairs) -> tuple[Vertex | None, int] | None:
    return source and (pairs.get(source[0]), source[1])


def _name(source: _Edge) -> str | None:
    return source and source[0].values[source[1]].name


def _spliced(old: _Edge, new: _Edge, pairs: Pairs, back: Pairs) -> bool:
    """Whether added or removed nodes explain why an edge moved, so that one inserted node is one edit."""
    if old is None or new is None:
        return False
    if old[0] not in pairs:
        return new[0] not in back or _reaches(old[0], (back[new[0]], new[1]), pairs)
    return new[0] not in back and _reaches(new[0], (pairs[old[0]], old[1]), back)


def _reaches(start: Vertex, goal: _Edge, paired: Pairs) -> bool:
    """Whether `start` reads `goal` through unpaired vertices alone."""
    queue, seen = [start], {start}
    for vertex in queue:
        if goal in vertex.sources.values():
            return True
        new = [s for s, _ in vertex.sources.values() if s not in paired and s not in seen]
        seen.update(new)
        queue += new if len(seen) < _MOST_SEARCHED else []
    return False

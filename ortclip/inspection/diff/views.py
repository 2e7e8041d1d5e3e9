"""Cuts a diff's graph into drawings that are small enough to read, and has Graphviz place their boxes."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ortclip.errors import Error, first_line
from ortclip.iterables import grouped

MOST_BOXES = 48
_MOST_NEIGHBOURS = 40
_POINTS = 72
_HEIGHT, _CHARACTER, _MOST_CHARACTERS = 44, 7.4, 34


@dataclass
class Item:
    """A vertex of either graph. The page gets these fields."""

    title: str
    name: str
    kind: str
    # "same", or the action of its change.
    status: str
    # The folders that it is filed under.
    path: Sequence[str]
    facts: list[str]
    # The items that it reads, each with the status of the edge.
    reads: list[tuple[int, str]] = field(default_factory=list)
    # The drawing that shows it.
    view: int | None = None


class Views:
    """`drawings[0]` is the whole graph. A box stands for an item, or for a group with a drawing of its own."""

    def __init__(self, items: Sequence[Item], notes: dict[str, str]) -> None:
        self._items, self._notes = items, notes
        self.drawings: list[dict[str, Any]] = []
        self._readers: dict[int, list[int]] = defaultdict(list)
        for number, item in enumerate(items):
            for source, _ in item.reads:
                self._readers[source].append(number)

    def add(self, title: str, members: Sequence[int], parent: int | None = None, depth: int = 0) -> int:
        number = len(self.drawings)
        self.drawings.append({"title": title, "parent": parent})
        if len(members) <= MOST_BOXES and (parent is not None or not self._notes):
            for member in members:
                self._items[member].view = number
            self.drawings[number] |= self._leaf(members)
            return number
        groups, depth = self._split(members, depth)
        boxes: list[dict[str, Any]] = []
        box_of: dict[int, int] = {}
        for name, group in groups.items():
            box_of |= dict.fromkeys(group, len(boxes))
            counts = Counter(self._items[member].status for member in group)
            note = self._notes.get(name, "") if parent is None else ""
            words = ", ".join(f"{count:,} {status}" for status, count in counts.items() if status != "same")
            status = next(iter(counts)) if len(counts) == 1 else "changed"
            box = {"title": name, "name": words or f"{len(group):,} unchanged", "status": status, "note": note}
            boxes.append(box | {"view": self.add(name, group, number, depth)})
        links = {(box_of[s], box_of[m], "same") for m in members for s, _ in self._items[m].reads if s in box_of}
        stages = parent is None and bool(self._notes)
        if stages:  # they feed one another in every direction, so the arrows only give their order
            links = {(index, index + 1, "same") for index in range(len(boxes) - 1)}
        self.drawings[number] |= _placed(boxes, _direct(links), wide=stages)
        return number

    def add_changes(self) -> int | None:
        """A drawing of all changes and their neighbours, if they fit in one."""
        members = [number for number, item in enumerate(self._items) if item.status != "same"]
        if not 0 < len(members) <= MOST_BOXES:
            return None
        self.drawings.append({"title": "changes", "parent": 0} | self._leaf(members))
        return len(self.drawings) - 1

    def _split(self, members: Sequence[int], depth: int) -> tuple[dict[str, Sequence[int]], int]:
        """Groups the members by the first folder in which they differ, or in runs if that gives too many groups."""

        def folder(member: int) -> str:
            path = self._items[member].path
            return path[depth] if depth < len(path) else "own nodes"

        deepest = max(len(self._items[member].path) for member in members)
        while len(groups := grouped(members, folder)) == 1 and depth < deepest:
            depth += 1
        if 1 < len(groups) <= MOST_BOXES:
            return dict(groups), depth + 1
        parts = list(groups.items()) if len(groups) > 1 else [(self._items[m].name, [m]) for m in members]
        size = max(MOST_BOXES * 2 // 3, -(-len(members) // (MOST_BOXES // 2)))
        runs: list[tuple[str, list[int]]] = []
        for name, part in parts:
            if not runs or len(runs[-1][1]) + len(part) > size:
                runs.append((name, []))
            runs[-1][1].extend(part)
        return {f"{index}. from {name.rpartition('/')[2]}": run for index, (name, run) in enumerate(runs, 1)}, depth

    def _leaf(self, members: Sequence[int]) -> dict[str, Any]:
        inside = set(members)
        sources = [source for member in members for source, _ in self._items[member].reads]
        readers = [reader for member in members for reader in self._readers[member][:3]]
        outside = [number for number in dict.fromkeys(sources + readers) if number not in inside][:_MOST_NEIGHBOURS]
        box_of = {number: index for index, number in enumerate((*members, *outside))}
        boxes = [
            {
                "title": item.title,
                "name": item.name,
                "status": item.status,
                "item": number,
                "outside": number not in inside,
            }
            for number, item in ((number, self._items[number]) for number in box_of)
        ]
        links = {
            (box_of[source], box_of[reader], status)
            for reader in box_of
            for source, status in self._items[reader].reads
            if source in box_of and (source in inside or reader in inside)
        }
        return _placed(boxes, sorted(links))


def _direct(links: Iterable[tuple[int, int, str]]) -> list[tuple[int, int, str]]:
    """Between groups, only the arrows that point onwards and that no chain of others implies."""
    onward = sorted((link for link in links if link[0] < link[1]), key=lambda link: (-link[0], link[1]))
    reach: dict[int, set[int]] = defaultdict(set)
    kept = []
    for link in onward:
        if link[1] not in reach[link[0]]:
            reach[link[0]] |= {link[1], *reach[link[1]]}
            kept.append(link)
    return kept[::-1]


def _placed(
    boxes: Sequence[dict[str, Any]], links: Sequence[tuple[int, int, str]], wide: bool = False
) -> dict[str, Any]:
    sizes = []
    for box in boxes:
        most = _MOST_CHARACTERS * (3 if wide else 1)
        for key in (key for key in ("title", "name", "note") if len(box.get(key, "")) > most):
            box[key] = box[key][: most - 1] + "…" if key == "note" else "…" + box[key][1 - most :]
        longest = most if wide else max(len(box["title"]), len(box["name"]))
        # Few distinct widths, so that layers of one structure share a layout.
        sizes.append((24 + 30 * -(-int(longest * _CHARACTER) // 30), _HEIGHT))
    extent, centres, curves = _layout(
        tuple(sizes), tuple(dict.fromkeys(link[:2] for link in links)), 0.19 if wide else 0.35
    )
    return {
        "size": extent,
        "boxes": [box | {"at": centres[index], "size": sizes[index]} for index, box in enumerate(boxes)],
        "edges": [{"points": curves[source, reader], "status": status} for source, reader, status in links],
    }


@functools.lru_cache(maxsize=1024)
def _layout(
    sizes: tuple[tuple[int, int], ...], links: tuple[tuple[int, int], ...], gap: float
) -> tuple[list[int], dict[int, list[int]], dict[tuple[int, int], list[int]]]:
    """The drawing's size, the centre of each box and the Bézier points of each edge. Graphviz sees only numbers."""
    try:
        import pygraphviz
    except ImportError as error:
        raise Error(f"The page needs Graphviz ({first_line(error)}). Run `pip install pygraphviz`.") from error
    source = [f'digraph {{ nodesep=0.2 ranksep={gap} node [shape=box fixedsize=true label=""] edge [arrowhead=none]']
    source += [
        f"{n} [width={width / _POINTS:.3f} height={height / _POINTS:.3f}]" for n, (width, height) in enumerate(sizes)
    ]
    source += [f"{tail} -> {head}" for tail, head in links]
    plain = pygraphviz.AGraph(string="\n".join([*source, "}"])).draw(format="plain", prog="dot").decode()
    rows = [line.split() for line in plain.splitlines()]
    width, height = (float(word) for word in rows[0][2:4])

    def points(words: Sequence[str]) -> list[int]:
        return [
            round(_POINTS * (height - float(word) if index % 2 else float(word))) for index, word in enumerate(words)
        ]

    centres = {int(row[1]): points(row[2:4]) for row in rows if row[0] == "node"}
    curves = {(int(row[1]), int(row[2])): points(row[4 : 4 + 2 * int(row[3])]) for row in rows if row[0] == "edge"}
    return [round(_POINTS * width), round(_POINTS * height)], centres, curves

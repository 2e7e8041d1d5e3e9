"""Cuts a diff's graph into drawings that are small enough to read."""

import itertools
import os
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from ortclip.inspection.diff.items import SHARED_CONSTANT, Item
from ortclip.inspection.diff.layout import Link, placed
from ortclip.inspection.diff.report import tally
from ortclip.iterables import grouped, reachable

MOST_BOXES = 48
_MOST_NEIGHBOURS = 40
_FEW_ARROWS = 8


class Views:
    """`drawings[0]` is the whole graph. A box stands for like items, or for a group with a drawing of its own."""

    def __init__(self, items: Sequence[Item], stage_notes: Mapping[str, str]) -> None:
        self._stage_notes = stage_notes
        self.numbers = {item: number for number, item in enumerate(items)}
        self.drawings: list[dict[str, Any]] = []
        # The drawing that holds each item.
        self.homes: dict[Item, int] = {}
        self._readers = grouped(((source, item) for item in items for source in item.reads), lambda edge: edge[0])

    def add(self, title: str, members: Sequence[Item], parent: int | None = None, depth: int = 0) -> int:
        number, is_stages = len(self.drawings), parent is None and bool(self._stage_notes)
        changes = {id(change): change for item in members for change in item.changes}.values()
        self.drawings.append({"title": title, "parent": parent, "summary": tally(changes) or "unchanged"})
        if len(grouped(members, _box_key)) <= MOST_BOXES and not is_stages:
            self.homes |= dict.fromkeys(members, number)
            self.drawings[number] |= self._leaf(members)
            return number
        groups, depth = _split(members, depth)
        order = {name: statistics.median(map(self.numbers.__getitem__, group)) for name, group in groups.items()}
        order |= {name: place - len(self._stage_notes) for place, name in enumerate(self._stage_notes) if is_stages}
        names, boxes = sorted(groups, key=order.__getitem__), []
        for name in names:
            view = self.add(name, groups[name], number, depth)
            box = {"title": name, "name": self.drawings[view]["summary"], "status": _status(groups[name]), "view": view}
            boxes.append(box | ({"note": self._stage_notes.get(name, "")} if is_stages else {}))
        links = _direct(self._links([groups[name] for name in names]))
        self.drawings[number] |= placed(boxes, links, column=is_stages)
        return number

    def add_changes(self) -> int | None:
        """A drawing of all changes and their neighbours, if they fit in one."""
        members = [item for item in self.numbers if item.changes]
        if not 0 < len(members) <= MOST_BOXES:
            return None
        self.drawings.append({"title": "changes", "parent": 0, "summary": ""} | self._leaf(members))
        return len(self.drawings) - 1

    def _links(self, groups: Sequence[Sequence[Item]]) -> set[tuple[int, int]]:
        """Which groups feed which in one of the two graphs: directly, or through nodes elsewhere, such as casts."""
        box_of = {item: box for box, group in enumerate(groups) for item in group if item.form != SHARED_CONSTANT}
        first = min((self.numbers[item] for item in box_of if item.reads), default=0)

        def feeding(box: int, absent: str) -> list[Item]:
            def sources(item: Item) -> Iterable[Item]:
                goes_on = box_of.get(item, box) == box and self.numbers[item] >= first
                return [source for source, status in item.reads.items() if status != absent] if goes_on else ()

            return reachable(groups[box], sources)

        searches = itertools.product(range(len(groups)), ("removed", "added"))
        return {(box_of[x], box) for box, absent in searches for x in feeding(box, absent) if box_of.get(x, box) != box}

    def _leaf(self, members: Sequence[Item]) -> dict[str, Any]:
        keys = {item: _box_key(item) for item in members}
        read = {source for item in members for source in item.reads}
        # The neighbours of like items share a box too.
        outside: dict[Item, Hashable] = {}
        for item in members:
            most = 3 if not self._stage_notes else 0 if item in read else 1  # a backward pass reads nearly all
            for slot, other in enumerate([*item.reads, *(reader for _, reader in self._readers[item][:most])]):
                if other not in keys and other.form != SHARED_CONSTANT:
                    outside.setdefault(other, (keys[item], slot, other.status))
        shown = set(list(dict.fromkeys(outside.values()))[:_MOST_NEIGHBOURS])
        keys |= {item: key for item, key in outside.items() if key in shown}
        groups = list(grouped(sorted(keys, key=self.numbers.__getitem__), keys.__getitem__).values())
        box_of = {item: box for box, group in enumerate(groups) for item in group}
        boxes = [
            {
                "title": group[0].title + (f" \N{MULTIPLICATION SIGN}{len(group)}" if len(group) > 1 else ""),
                "name": _pattern([item.name for item in group]),
                "status": group[0].status,
                "items": [self.numbers[item] for item in group],
                "outside": group[0] in outside,
            }
            for group in groups
        ]
        links = {
            (box_of[source], box_of[reader], status)
            for reader in box_of
            for source, status in reader.reads.items()
            if source in box_of and box_of[source] != box_of[reader] and not (source in outside and reader in outside)
        }
        return placed(boxes, sorted(links))


def _box_key(item: Item) -> Hashable:
    return item if item.form is None else (item.form, item.status)


def _pattern(names: list[str]) -> str:
    """`m/*.next` for `m/weight.next` and `m/bias.next`."""
    start = os.path.commonprefix(names)  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    return start if len(names) == 1 else f"{start}*{end}"


def _status(group: Sequence[Item]) -> str:
    nodes = {item.status for item in group if item.kind == "node"}
    if nodes in ({"added"}, {"removed"}):
        return nodes.pop()
    return "changed" if any(item.changes for item in group) else "same"


def _split(members: Sequence[Item], depth: int) -> tuple[Mapping[str, Sequence[Item]], int]:
    """Groups the members by the first folder in which they differ, or in runs if that gives too many groups."""

    def folder(item: Item) -> str:
        return item.path[depth] if depth < len(item.path) else "own nodes"

    deepest = max(len(item.path) for item in members)
    while len(groups := grouped(members, folder)) == 1 and depth < deepest:
        depth += 1
    if 1 < len(groups) <= MOST_BOXES:
        return groups, depth + 1
    parts = list((groups if len(groups) > 1 else grouped(members, _box_key)).values())
    size = max(MOST_BOXES * 2 // 3, -(-len(parts) // (MOST_BOXES // 2)))
    runs = [list(itertools.chain(*parts[start : start + size])) for start in range(0, len(parts), size)]
    names = (folder(run[0]) if len(groups) > 1 else run[0].name.rpartition("/")[2] for run in runs)
    return {f"{index}. from {name}": run for index, (name, run) in enumerate(zip(names, runs, strict=True), 1)}, depth


def _direct(links: set[tuple[int, int]]) -> list[Link]:
    """Of many arrows, leaves out those that point onwards where a chain of others does too."""
    reach: dict[int, set[int]] = defaultdict(set)
    kept = []
    for source, reader in sorted(links, key=lambda link: (-link[0], link[1])):
        if reader not in reach[source] or len(links) <= _FEW_ARROWS:
            reach[source] |= {reader, *reach[reader]} if source < reader else set()
            kept.append((source, reader, "same"))
    return kept[::-1]

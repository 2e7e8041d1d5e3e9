"""Pairs the vertices of two graphs by structure.

An edit changes the hash of what lies above for the vertices after it, and the hash of what lies below for those
before it. So around one edit, every other vertex keeps one of the two. Vertices whose hash is unique on both sides are
paired first, and the pairs then grow along the edges, best evidence first.
"""

import heapq
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ortclip.inspection.diff.vertices import Slot, Vertex
from ortclip.inspection.tensors import Data
from ortclip.iterables import grouped

Pairs: TypeAlias = dict[Vertex, Vertex]

# Limits that keep the work linear, even around a constant with thousands of readers.
_MOST_RIVALS = 8
_MOST_WITNESSES = 16
_MOST_HOPS = 3


class _Keys(NamedTuple):
    own: int
    above: int
    below: int
    # The same without the values of weights, which training changes everywhere.
    form_above: int
    form_below: int


class Matcher:
    """Pairs two graphs. With `same_names`, inputs and outputs that are not pinned stay unpaired."""

    def __init__(self, a: Sequence[Vertex], b: Sequence[Vertex], pinned: Pairs, *, same_names: bool) -> None:
        self._a, self._b, self._pinned, self._same_names = a, b, pinned, same_names
        pins = {vertex: number for number, pair in enumerate(pinned.items()) for vertex in pair}
        self._keys = _hashes(a, pins) | _hashes(b, pins)

    def pairings(self, assumed: Pairs) -> Iterator[Pairs]:
        """One pairing for each order of trusting the evidence. In a repetitive graph these can disagree."""
        both, above, below, form_above, form_below = self._by("above", "below"), *map(self._by, _Keys._fields[1:])
        for order in (
            (both, above, below, form_above, form_below),
            (both, form_below, below, above, form_above),
            (both,),
            (both, _by_name),
        ):
            pairing = _Pairing(self._a, self._b, self._keys, self._same_names)
            for x, y in (self._pinned | assumed).items():
                pairing.join(x, y)
            for key in order:
                pairing.anchor(key)
            pairing.grow()
            for fallback in (self._by("own"), _by_name):
                pairing.anchor(fallback, connected=True)
                pairing.grow()
            pairing.finish()
            yield pairing.forward

    def _by(self, *names: str) -> Callable[[Vertex], Hashable]:
        # A constant is placed by its readers: the same value elsewhere is often chance.
        blind, key = all(name.endswith("above") for name in names), operator.attrgetter(*names)
        return lambda vertex: None if blind and not vertex.sources else key(self._keys[vertex])


def _by_name(vertex: Vertex) -> Hashable:
    return vertex.role, vertex.name


def _hashes(graph: Sequence[Vertex], pins: Mapping[Vertex, int]) -> dict[Vertex, _Keys]:
    exact, form = {}, {}
    for v in graph:
        fields = sorted(v.fields.items())
        form[v] = hash((v.role, pins.get(v), repr([(k, x.form if isinstance(x, Data) else x) for k, x in fields])))
        exact[v] = hash((form[v], *(x.digest for _, x in fields if isinstance(x, Data))))
    columns = [exact]
    for own in (exact, form):
        above: dict[Vertex, int] = {}
        below: dict[Vertex, int] = {}
        for v in graph:
            above[v] = hash((own[v], *[(slot, above[source], index) for slot, (source, index) in v.sources.items()]))
        for v in reversed(graph):
            below[v] = hash((own[v], *sorted([hash((s, below[r], r.sources[s][1])) for r, s in v.readers])))
        columns += [above, below]
    return {v: _Keys(*[column[v] for column in columns]) for v in graph}


class _Pairing:
    def __init__(
        self, a: Sequence[Vertex], b: Sequence[Vertex], keys: Mapping[Vertex, _Keys], same_names: bool
    ) -> None:
        self.forward: Pairs = {}
        self._a, self._b, self._keys = a, b, keys
        self._taken = {v for v in (*a, *b) if v.is_interface} if same_names else set()
        self._new: list[Vertex] = []
        self._offers: list[tuple[tuple[int, ...], int, Vertex, Vertex]] = []
        self._clock = itertools.count()

    def join(self, x: Vertex, y: Vertex) -> None:
        self.forward[x] = y
        self._taken.update((x, y))
        self._new.append(x)

    def anchor(self, key: Callable[[Vertex], Hashable], *, connected: bool = False) -> None:
        """Pairs the free vertices whose key is unique on both sides."""
        left, right = (grouped(self._free(side), key) for side in (self._a, self._b))
        for value, (x, *others) in left.items():
            if value is None or others or len(ys := right.get(value, [])) != 1:
                continue
            if not connected or x.kind == "weight" or self._belong_together(x, ys[0]):
                self.join(x, ys[0])

    def grow(self) -> None:
        """Looks past inserted and removed nodes only when no direct neighbours are left to pair."""
        border: list[Vertex] = []
        while self._new or self._offers or border:
            if self._new:
                new, self._new = self._new, []
                border += [x for x in new if self._offer_around(x, 1)]
            elif self._offers:
                *_, x, y = heapq.heappop(self._offers)
                if x not in self._taken and y not in self._taken:
                    self.join(x, y)
            else:
                for x in border:
                    self._offer_around(x, _MOST_HOPS)
                border = []

    def finish(self) -> None:
        """Pairs twins that nothing tells apart, and then nodes that differ in their operator."""
        self._pair_in_order(lambda v: self._keys[v].above)
        self._pair_in_order(lambda v: v if v.readers or v.kind != "node" else self._keys[v].own)  # dead ends
        for x in self._free(self._a):
            if x.kind == "node" and x not in self._taken and (other := self._replacement(x)) is not None:
                self.join(x, other)
                self.grow()

    def _pair_in_order(self, key: Callable[[Vertex], Hashable]) -> None:
        left, right = (grouped(self._free(side), key) for side in (self._a, self._b))
        for value, twins in left.items():
            for x, y in zip(twins, right.get(value, ()), strict=False):
                if x not in self._taken and y not in self._taken:
                    self.join(x, y)
                    self.grow()

    def _replacement(self, x: Vertex) -> Vertex | None:
        partners = ((self.forward[reader], slot) for reader, slot in x.readers if reader in self.forward)
        rivals = [partner.sources[slot][0] for partner, slot in partners if slot in partner.sources]
        if not x.readers and x.sources and (source := self.forward.get(next(iter(x.sources.values()))[0])):
            rivals = [reader for reader, _ in source.readers if not reader.readers]
        wanted = {slot: (self.forward.get(source), index) for slot, (source, index) in x.sources.items()}
        return next((y for y in self._free(rivals) if y.kind == "node" and wanted and y.sources == wanted), None)

    def _free(self, vertices: Iterable[Vertex]) -> list[Vertex]:
        return [vertex for vertex in vertices if vertex not in self._taken]

    def _belong_together(self, x: Vertex, y: Vertex) -> bool:
        """Whether some neighbour agrees, or could still come to."""
        roles = [
            {(slot, source.role) for slot, (source, _) in v.sources.items() if source not in self._taken}
            | {(reader.role, slot) for reader, slot in v.readers if reader not in self._taken}
            for v in (x, y)
        ]
        return bool(roles[0] & roles[1]) or max(self._agreement(x, y)) > 0

    def _offer_around(self, x: Vertex, hops: int) -> bool:
        """Offers the free vertices near a pair to each other. Returns whether both sides have some."""
        left = self._near(x, hops)
        right = self._near(self.forward[x], hops) if left else {}
        for key, xs in left.items():
            ys = right.get(key, [])
            if len(xs) * len(ys) <= _MOST_RIVALS**2:
                offers: Iterable[tuple[Vertex, Vertex]] = itertools.product(xs, ys)
            else:
                groups = [grouped(side, lambda v: self._keys[v]) for side in (xs, ys)]
                offers = [pair for k, twins in groups[0].items() for pair in zip(twins, groups[1][k], strict=False)]
            for u, v in offers:
                heapq.heappush(self._offers, (self._rank(u, v), next(self._clock), u, v))
        return bool(right)

    def _near(self, vertex: Vertex, hops: int) -> dict[Hashable, list[Vertex]]:
        """Free vertices, by the direction in which they lie and their role."""
        found: dict[Hashable, list[Vertex]] = defaultdict(list)
        starts: list[tuple[bool, Slot, Vertex]] = [(True, slot, s) for slot, (s, _) in vertex.sources.items()]
        for upward, slot, start in starts + [(False, slot, reader) for reader, slot in vertex.readers]:
            level = [] if start in self._taken else [start]
            for hop in range(hops if level else 0):
                if hop:
                    steps = (v.sources.values() if upward else v.readers[:_MOST_RIVALS] for v in level)
                    level = self._free(dict.fromkeys(v for step in steps for v, _ in step))[:_MOST_RIVALS]
                for v in level:
                    found[upward, slot if upward or hops == 1 else None, v.role].append(v)
        return found

    def _agreement(self, x: Vertex, y: Vertex) -> tuple[int, int]:
        """How many paired sources, and how many paired readers, the two have in common."""
        sources = sum(
            slot in y.sources and self.forward.get(s) is y.sources[slot][0] for slot, (s, _) in x.sources.items()
        )
        partners = ((self.forward.get(reader), slot) for reader, slot in x.readers[:_MOST_WITNESSES])
        return sources, sum(p is not None and slot in p.sources and p.sources[slot][0] is y for p, slot in partners)

    def _rank(self, x: Vertex, y: Vertex) -> tuple[int, ...]:
        """Lower is better. Inputs are ordered, so the readers of an unchanged vertex leave it no choice."""
        (sources, readers), kx, ky = self._agreement(x, y), self._keys[x], self._keys[y]
        alike = sum(p == q for p, q in zip(kx, ky, strict=True))
        return -(kx == ky and readers > 0), -(2 * (sources + readers) + alike), -(x.name == y.name)

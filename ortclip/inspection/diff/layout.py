"""Has Graphviz place the boxes and arrows of a drawing."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from ortclip.errors import Error, first_line
from ortclip.inspection.wording import one_line

# The box that gives, the box that reads, and the arrow's status.
Link = tuple[int, int, str]

_POINTS = 72
_HEIGHT, _CHARACTER = 44, 7.4
_MOST_CHARACTERS = {"items": 24, "group": 40, "stage": 88}
_STAGE_CHARACTERS, _WIDEST = 100, 1200
# Parts that no arrow joins are stacked.
_DOWN = "ranksep=0.35 packmode=array1"


def placed(boxes: Sequence[dict[str, Any]], links: Sequence[Link], *, column: bool = False) -> dict[str, Any]:
    """The boxes come in the order of the data, which runs down, or across where that makes a wide drawing narrower."""
    sizes = []
    for box in boxes:
        most = _MOST_CHARACTERS["stage" if column else "items" if "items" in box else "group"]
        for key in box.keys() & {"title", "name", "note"}:
            box[key] = text = one_line(box[key])
            if len(text) > most:  # the end of a node's name says most
                box[key] = "…" + text[1 - most :] if "items" in box else text[: most - 1] + "…"
        longest = _STAGE_CHARACTERS if column else max(len(box["title"]), len(box["name"]))
        # Few distinct widths, so that layers of one structure share a layout.
        sizes.append((24 + 30 * -(-int(longest * _CHARACTER) // 30), _HEIGHT))
    pairs = {(min(link[:2]), max(link[:2])) for link in links}.union(itertools.pairwise(range(len(boxes) * column)))
    layout = functools.partial(_layout, tuple(sizes), tuple(sorted(pairs)))
    extent, centres, curves = down = layout("ranksep=0.19" if column else _DOWN, column)
    if extent[0] > _WIDEST and not column:
        extent, centres, curves = min(down, layout(f"{_DOWN} rankdir=LR", column), key=lambda drawing: drawing[0][0])
    return {
        "size": extent,
        "boxes": [box | {"at": centres[index], "size": sizes[index]} for index, box in enumerate(boxes)],
        "edges": [
            {"ends": link[:2], "status": link[2], "points": curves[min(link[:2]), max(link[:2])]} for link in links
        ],
    }


@functools.lru_cache(maxsize=1024)
def _layout(
    sizes: tuple[tuple[int, int], ...], links: tuple[tuple[int, int], ...], style: str, column: bool
) -> tuple[list[int], dict[int, list[int]], dict[tuple[int, int], list[int]]]:
    """The drawing's size, the centre of each box and the Bézier points of each edge. Graphviz sees only numbers."""
    try:
        import pygraphviz
    except ImportError as error:
        remedy = "Its wheel, pygraphviz, needs what Debian calls libglib2.0-0, libxext6 and libxrender1"
        raise Error(f"The page needs Graphviz ({first_line(error)}). {remedy}.") from error
    source = [f'digraph {{ nodesep=0.15 {style} node [shape=box fixedsize=true label=""] edge [arrowhead=none]']
    source += [f"{n} [width={w / _POINTS:.3f} height={h / _POINTS:.3f}]" for n, (w, h) in enumerate(sizes)]
    source += [f"{tail} -> {head} [weight={100 if column and head == tail + 1 else 1}]" for tail, head in links]
    plain = pygraphviz.AGraph(string="\n".join([*source, "}"])).draw(format="plain", prog="dot").decode()
    rows = [line.split() for line in plain.splitlines()]
    width, height = (float(word) for word in rows[0][2:4])

    def points(words: Sequence[str]) -> list[int]:
        return [round(_POINTS * (height - x if index % 2 else x)) for index, x in enumerate(map(float, words))]

    centres = {int(row[1]): points(row[2:4]) for row in rows if row[0] == "node"}
    curves = {(int(row[1]), int(row[2])): points(row[4 : 4 + 2 * int(row[3])]) for row in rows if row[0] == "edge"}
    return [round(_POINTS * width), round(_POINTS * height)], centres, curves

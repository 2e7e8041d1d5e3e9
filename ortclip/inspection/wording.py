"""Small pieces of the reports' text."""

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from ortclip.errors import printable
from ortclip.graph.tensor import qualified_name


def one_line(text: object) -> str:
    """A name from a model can neither drive the terminal nor start a line of its own."""
    return printable(str(text)).replace("\n", "\\n")


def operator_of(node: ir.Node) -> str:
    return qualified_name(node) + (f":{node.overload}" if node.overload else "")


def joined(lines: Iterable[str]) -> str:
    return "\n".join(map(one_line, lines))


def table(rows: Iterable[Sequence[object]], align: str) -> list[str]:
    """`align` has "<" or ">" for each column."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [("  " + "  ".join(map("{:{}{}}".format, row, align, widths))).rstrip() for row in cells]


def shortened(lines: Sequence[str], most: int | None) -> Iterator[str]:
    """Hides the end of a long list, and says how to see it."""
    if most is None or len(lines) <= most + 1:
        yield from lines
    else:
        yield from lines[:most]
        yield f"  ... and {len(lines) - most:,} more (--all shows them)"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def memory(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5 or unit == "GB":
            break
        size /= 1000
    return f"{size:.3g} {unit}"

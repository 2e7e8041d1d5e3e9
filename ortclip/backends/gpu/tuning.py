"""The sizes of a kernel's tiles. They follow from the loop alone: nothing is timed, so results repeat.

The rules were chosen on an H100 and an H200. `tools/gpu_benchmark --tiles` times other sizes beside them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ortclip.backends.gpu.lowering.reductions import COLUMNS
from ortclip.backends.gpu.schedule.loops import Loop, Shape
from ortclip.fusion.canonical.trace import typical
from ortclip.graph.dims import Dim
from ortclip.graph.tensor import FLOAT

# The least that a matrix instruction takes along each axis.
SMALLEST_MATMUL = 16
_LONGEST_ROW_HELD, _LARGE_MAP = 8192, 2**23
# Few columns are shared among more programs, down to the width that memory is read in.
_FEWEST_PROGRAMS, _FEWEST_COLUMNS = 128, 8


@dataclass(frozen=True)
class Tuning:
    rows: int
    along: int
    warps: int
    # How many tiles of a matmul's operands are on their way from memory at once.
    stages: int = 1


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def tunings(loop: Loop) -> Iterator[Tuning]:
    """The tile sizes to try, best first. Each later one needs fewer registers and less shared memory."""
    tuning, least = preferred(loop), SMALLEST_MATMUL if loop.shape is Shape.TILES else 1
    yield tuning
    for _ in range(4):
        if tuning.along > least and (tuning.rows == least or (loop.shape is Shape.TILES and tuning.along > 32)):
            tuning = replace(tuning, along=tuning.along // 2)
        elif loop.shape is Shape.TILES and tuning.warps < 8:
            tuning = replace(tuning, warps=8, along=least)
        elif tuning.rows > least:
            tuning = replace(tuning, rows=tuning.rows // 2, stages=1)
        else:
            return
        yield tuning


def among_many(loop: Loop, attempt: int) -> Tuning:
    """Loops that share a launch have the same warps, and tiles that do not depend on their sizes."""
    if loop.shape is Shape.MAP:
        return Tuning(1 if loop.rows == 1 else 2048 >> attempt, 1, 4)
    return Tuning(1, 2048 >> attempt, 4) if loop.rows == 1 else Tuning(32, 32 >> attempt, 4)


def preferred(loop: Loop) -> Tuning:
    if loop.shape is Shape.TILES:
        return _for_matmuls(loop)
    if loop.shape is Shape.MAP:
        return Tuning(2048, 1, 4) if typical(loop.rows) > _LARGE_MAP else _spread(_fitted(loop.rows, 1024), 1, 8)
    if loop.shape is Shape.COLUMNS:
        rows = _fitted(loop.rows, COLUMNS)
        while rows > _FEWEST_COLUMNS and typical(loop.rows) // rows * loop.parts < _FEWEST_PROGRAMS:
            rows //= 2
        along = _fitted(loop.length, 2048 // max(rows, _FEWEST_COLUMNS))
        # The parts of a sum are few programs that read much, so each must have several tiles on their way.
        return _spread(rows, along, 8) if loop.parts == 1 else replace(_spread(rows, along, 16), stages=3)
    along = power_of_two(typical(loop.length))
    if not isinstance(loop.length, int) or loop.length > _LONGEST_ROW_HELD or loop.parts > 1:
        along = min(max(along, 256), _LONGEST_ROW_HELD)
    return _spread(_fitted(loop.rows, max(1024 // along, 1)), along, 16)


def _spread(rows: int, along: int, each_thread: int) -> Tuning:
    return Tuning(rows, along, min(max(rows * along // (32 * each_thread), 1), 16))


def _for_matmuls(loop: Loop) -> Tuning:
    matmuls = [x for x in loop.expressions() if x.op in ("matmul", "contract")]
    if any(x.args[1].dtype == FLOAT for x in matmuls):  # float32 has no matrix instructions that keep its digits
        best = Tuning(32, 32, 4, 2) if len(matmuls) > 1 else Tuning(64, 16, 4, 3)
    elif len(matmuls) > 1:
        best = Tuning(64, 64, 4, 3)
    else:
        best = Tuning(128, 64, 4, 3)
    rows, along = _fitted(loop.rows, best.rows), _fitted(loop.length, best.along)
    return replace(best, rows=max(rows, SMALLEST_MATMUL), along=max(along, SMALLEST_MATMUL))


def _fitted(size: Dim, most: int) -> int:
    return min(power_of_two(size), most) if isinstance(size, int) else most

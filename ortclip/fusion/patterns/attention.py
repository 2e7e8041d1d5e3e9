"""Finds attention by its structure, whatever its masks, biases, caps and dropout.

Scores are a matmul over a short axis, and all that follows from them element by element, with a softmax among it. If
only row sums and further matmuls read them, in both passes, then kernels can compute them tile by tile and never
store them.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from ortclip.fusion.canonical.trace import Trace, is_plain, maker_of, operand, operator_of, volume
from ortclip.graph import traits
from ortclip.graph.axes import reduced_axes
from ortclip.graph.dims import Dim, Dims, broadcasts, product
from ortclip.graph.replay import describe
from ortclip.graph.tensor import FLOAT, HALF_TYPES, Call, Tensor

ATTENTION = "FlashAttention"
_WIDEST_HEAD = 256


@dataclass(eq=False)
class Scores:
    dims: Dims
    # For each tensor of scores, whether its last two axes are swapped.
    tiles: dict[Tensor, bool] = field(default_factory=dict)
    # The sums and matmuls that read them.
    results: list[Tensor] = field(default_factory=list)
    # What else reads them, so that they must be stored.
    other_reader: str | None = None

    @property
    def batch(self) -> Dim:
        return product(self.dims[:-2])

    def side_of(self, result: Tensor) -> int:
        """Which operand of a matmul the scores are."""
        return int(operand(result) not in self.tiles)

    def runs_along_keys(self, result: Tensor) -> bool:
        """Whether the result is summed over keys, and not over queries."""
        side = self.side_of(result)
        return self.tiles[operand(result, side)] == bool(side)


def find_scores(trace: Trace, calls: Sequence[Call], fusible: Container[Call]) -> list[Scores]:
    """`fusible` has the calls that the backend can compute on a tile of scores."""
    owner: dict[Tensor, Scores] = {}
    for call in calls:
        y, read = call.outputs[0], [x for x in call.operands if x is not None and x in owner]
        if not read:
            if _is_matmul(trace, call) and _is_short(operand(y).dims[-1]):
                owner[y] = Scores(y.dims, {y: False})
            continue
        scores = owner[read[0]]
        flipped = _flip_after(trace, call, [owner[x].tiles[x] for x in read], read) if call in fusible else None
        if flipped is not None and all(owner[x].dims[-2:] == scores.dims[-2:] for x in read):
            for other in {owner[x] for x in read} - {scores}:
                scores.tiles |= other.tiles
                scores.results += other.results
                scores.other_reader = scores.other_reader or other.other_reader
                owner |= dict.fromkeys(other.tiles, scores)
            scores.tiles[y], owner[y] = flipped, scores
        elif len(read) == 1 and _is_result(trace, call, scores, read[0], call in fusible):
            scores.results.append(y)
        else:
            for x in read:
                owner[x].other_reader = owner[x].other_reader or describe(call.node)
    found = []
    for scores in dict.fromkeys(owner.values()):
        if softmaxes := [y for y in (*scores.tiles, *scores.results) if operator_of(y) in ("ReduceMax", "Softmax")]:
            reader = "the host" if any(x.value.is_graph_output() for x in scores.tiles) else scores.other_reader
            if reader is None:
                found.append(scores)
            else:
                trace.decline(ATTENTION, maker_of(softmaxes[0]), f"{reader} needs the scores in memory")
    return found


def _is_short(size: Dim) -> bool:
    return isinstance(size, int) and size <= _WIDEST_HEAD


def _is_matmul(trace: Trace, call: Call) -> bool:
    y = call.outputs[0]
    if call.operator != "MatMul" or call in trace.left_to_runtime or y.dtype not in (FLOAT, *HALF_TYPES):
        return False
    a, b = operand(y), operand(y, 1)
    if not all(is_plain(trace, x) and x.rank >= 2 for x in (a, b, y)) or b.rank == 2:  # a linear layer, however narrow
        return False
    return a.dims[-1] == b.dims[-2] and broadcasts(a.dims[:-2], y.dims[:-2]) and broadcasts(b.dims[:-2], y.dims[:-2])


def _flip_after(trace: Trace, call: Call, flips: Sequence[bool], read: Sequence[Tensor]) -> bool | None:
    """None if the result is not scores again."""
    y, x = call.outputs[0], read[0]
    if call.operator == "Transpose":
        return not flips[0] if list(call.attributes["perm"]) == [*range(y.rank - 2), y.rank - 1, y.rank - 2] else None
    if trace.is_reshape(y) and 1 in y.dims[-2:] and y.dims[-2:] == x.dims[-2:][::-1] != x.dims[-2:]:
        return not flips[0]  # one query, or one key
    is_softmax = call.operator == "Softmax" and call.attributes.get("axis", -1) in (-1, y.rank - 1) and not flips[0]
    in_place = call.operator in traits.ELEMENTWISE or trace.is_reshape(y) or is_softmax
    same = all(other.dims[-2:] == y.dims[-2:] and volume(other) == volume(x) == volume(y) for other in read)
    return flips[0] if in_place and same and len(set(flips)) == 1 else None


def _is_result(trace: Trace, call: Call, scores: Scores, x: Tensor, fusible: bool) -> bool:
    y = call.outputs[0]
    if call.operator in ("ReduceSum", "ReduceMax", "ReduceMin"):
        return fusible and reduced_axes(call) == [x.rank - 1] and not scores.tiles[x]
    return _is_matmul(trace, call) and y.dims[:-2] == x.dims[:-2] and _is_short(y.dims[-1 if x is operand(y) else -2])

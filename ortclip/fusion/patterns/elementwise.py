"""Elementwise fusion: which values are written to memory, and which are computed again wherever they are read."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ortclip.fusion.canonical.trace import typical, volume
from ortclip.graph import traits
from ortclip.graph.tensor import Call, Tensor


@dataclass(frozen=True)
class Chain:
    """What it takes to compute a value from memory."""

    work: frozenset[Call] = frozenset()
    # Stored tensors, each with the calls that move its elements on the way: another way means another load.
    reads: frozenset[tuple[Tensor, tuple[Call, ...]]] = frozenset()


class Chains(ABC):
    """The walk and the cost model. A backend overrides what its own kernels can and cannot do."""

    most_work, most_reads = 64, 16

    def __init__(self) -> None:
        self.inlined: dict[Tensor, Chain] = {}
        # What kernels compute and may write, in the graph's order.
        self.roots: dict[Tensor, Chain] = {}

    def decide(self, calls: Iterable[Call], fusible: Mapping[Call, Sequence[Tensor]]) -> None:
        """`fusible` has, for each call that a kernel can do, the inputs whose elements it reads."""
        for call in (call for call in calls if call in fusible):
            parts = [
                self.inlined.get(x) or Chain(reads=frozenset([(x, ())] * self.is_loaded(x))) for x in fusible[call]
            ]
            way = () if call.operator in traits.ELEMENTWISE or call.operator == "Reshape" else (call,)
            chain = Chain(
                frozenset([] if self.is_free(call) else [call]).union(*(part.work for part in parts)),
                frozenset((x, path + way) for part in parts for x, path in part.reads),
            )
            (self.roots if self.is_stored(call, chain) else self.inlined)[call.outputs[0]] = chain

    def is_loaded(self, x: Tensor) -> bool:
        return True

    def is_free(self, call: Call) -> bool:
        return False

    @abstractmethod
    def is_stored(self, call: Call, chain: Chain) -> bool:
        """Whether the call's result is written to memory."""

    def is_dearer_than_memory(self, y: Tensor, chain: Chain, readers: int, itemsize: float, *, slack: bool) -> bool:
        """Whether each reader should load `y` rather than compute it. With `slack`, two loads beat storing one."""
        if len(chain.work) > self.most_work or len(chain.reads) > self.most_reads:
            return True
        if readers < 2:
            return False
        size = typical(volume(y))
        traffic = sum(min(_elements_read(x, way), size) * x.dtype.itemsize for x, way in chain.reads)
        return traffic > (2.25 if slack else 1.25) * size * itemsize


def _elements_read(x: Tensor, way: Sequence[Call]) -> int:
    """A lookup reads a row of its table each time that it is named."""
    looked_up = (call.outputs[0] for call in way if call.operator in traits.GATHERS)
    return max(typical(volume(y)) for y in (x, *looked_up))

"""The processes that train together. This is the case of one; ortclip.torch.distributed has the case of many."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ortclip.files import Array

_T = TypeVar("_T")


class Ranks:
    """Every rank must make the same calls in the same order."""

    rank = 0
    size = 1

    def total(self, values: Sequence[float]) -> Sequence[float]:
        """The sums over all ranks."""
        return values

    def on_first(self, work: Callable[[], _T]) -> _T:
        """Runs `work` on rank 0. All ranks get its result, which must fit JSON, or raise its error."""
        return work()

    def from_first(self, array: Array) -> Array:
        return array

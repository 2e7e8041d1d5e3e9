"""What an update takes and gives. Skipping and accumulating each take an update, and are one themselves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ortclip.graph.tensor import Tensor


@dataclass(frozen=True)
class OtherTerm:
    """A further mean in the loss, with a count of its own, and its gradients for the parameters that it reaches."""

    scaled: Mapping[str, Tensor]
    count: Tensor


@dataclass(frozen=True)
class Gradients:
    """What the forward and backward passes hand to the update. All float32; parameters are keys of the state."""

    scaled: Mapping[str, Tensor]
    loss: Tensor
    # How many labels the loss is a mean over. With none, the loss and the gradients are 0.
    count: Tensor
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    # Only for accumulating. With these, `scaled` and `count` are the first term's.
    others: Sequence[OtherTerm] = ()

    def all_labels(self) -> Tensor:
        return sum((other.count for other in self.others), self.count)


@dataclass(frozen=True)
class Outcome:
    updated: Tensor
    skipped: Tensor
    # Skipped for a number that is not finite, rather than for want of labels.
    overflowed: Tensor
    grad_norm: Tensor
    # The outputs that the option `report` asks for, by name.
    reports: Mapping[str, Tensor]


# The second argument is the float64 scalar by which the gradients are too large.
Update: TypeAlias = Callable[[Gradients, Tensor], Outcome]

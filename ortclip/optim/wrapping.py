"""What an update takes and gives. Skipping and accumulating each take an update, and are one themselves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ortclip.graph.tensor import Tensor


@dataclass(frozen=True)
class Gradients:
    """What the forward and backward passes hand to the update. All float32; parameters are keys of the state."""

    scaled: Mapping[str, Tensor]
    loss: Tensor
    # How many labels the loss is a mean over. With none, the loss and the gradients are 0.
    count: Tensor
    statistics: Mapping[str, Tensor] = field(default_factory=dict)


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

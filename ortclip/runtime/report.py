"""What one step says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ortclip.files import Array
from ortclip.signature import REPORTS


@dataclass(frozen=True)
class Report:
    # Unscaled.
    loss: float
    # Unscaled, and taken before clipping. It is 0 inside an accumulation window.
    grad_norm: float
    # The scale that this step used.
    loss_scale: float
    skipped: bool
    # Whether the weights moved.
    updated: bool
    # The outputs that `report=` asked for, such as "grad_norm/<parameter>".
    extras: dict[str, float] = field(default_factory=dict)


def read_report(scalars: Mapping[str, Array]) -> Report:
    values = {name: array.item() for name, array in scalars.items()}
    return Report(**{name: values.pop(name) for name in REPORTS}, extras=values)

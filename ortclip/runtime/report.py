"""What one step says about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ortclip.files import Array
from ortclip.format.signature import REPORTS

_FETCH = "_fetch"


@dataclass(frozen=True)
class Report:
    """On a GPU, the numbers are fetched when the first of them is read. They stay those of this step."""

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

    if not TYPE_CHECKING:  # or any misspelt attribute would pass

        def __getattr__(self, name: str) -> Any:
            if _FETCH not in vars(self) or name not in self.__dataclass_fields__:
                raise AttributeError(f"'Report' object has no attribute {name!r}")
            _fill(self, vars(self)[_FETCH]())
            del vars(self)[_FETCH]
            return vars(self)[name]

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def read_report(scalars: Mapping[str, Array]) -> Report:
    return _fill(object.__new__(Report), {name: array.item() for name, array in scalars.items()})


def deferred_report(fetch: Callable[[], dict[str, Any]]) -> Report:
    report = object.__new__(Report)
    vars(report)[_FETCH] = fetch
    return report


def _fill(report: Report, values: dict[str, Any]) -> Report:
    extras = dict(values)
    vars(report).update({name: extras.pop(name) for name in REPORTS}, extras=extras)
    return report

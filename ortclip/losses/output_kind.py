"""What a loss takes an output for, and whether the output's values bear that out."""

from dataclasses import dataclass

import numpy as np

from ortclip.files import Array
from ortclip.graph.semantics import LOG_PROBABILITIES, LOGITS, PROBABILITIES, SLACK
from ortclip.graph.tensor import Tensor


@dataclass(frozen=True)
class OutputKind:
    name: str
    output: Tensor
    kind: str
    # None where each element is a probability or a logit of its own.
    class_axis: int | None
    # Whether a layer computes the output with nothing after it that could keep it between 0 and 1.
    is_unbounded: bool
    # Whether neither the graph nor the user has settled the kind.
    is_in_doubt: bool

    def contradiction(self, values: Array) -> str | None:
        """Why these values of the output cannot be what the loss takes them for, and the remedy."""
        if not values.size or np.isnan(values).any():
            return None
        low, high = float(values.min()), float(values.max())
        in_unit_range = low >= -SLACK and high <= 1 + SLACK
        taken = f"The loss takes {self.name!r} for {self.kind.replace('_', '-')}, but on this batch"
        if (self.kind == PROBABILITIES and not in_unit_range) or (self.kind == LOG_PROBABILITIES and high > SLACK):
            return f"{taken} it runs from {low:.3g} to {high:.3g}. Set the loss's reads to what it holds."
        if low == high and values.size > 1:  # as from a head that starts at zero
            return None
        axes = _normalized_axes(values) if in_unit_range else _normalized_axes(np.exp(values)) if high <= SLACK else []
        if self.kind == LOGITS and in_unit_range and (axes or not self.is_unbounded):
            sign = f"it sums to 1 along axis {axes[-1]}" if axes else "it stays between 0 and 1"
            return f'{taken} {sign}. Set the loss\'s reads to "probabilities", or to "logits" if they are.'
        if self.kind == LOGITS and self.class_axis is None and axes:
            return f'{taken} it holds log-probabilities. Set the loss\'s reads to "log_probabilities".'
        if self.class_axis is not None and axes and self.class_axis not in axes:
            return (
                f"The loss looks for the classes of {self.name!r} along axis {self.class_axis}, but on this batch its "
                f"probabilities sum to 1 along axis {axes[-1]}. Set the loss's class_axis."
            )
        return None


def _normalized_axes(p: Array) -> list[int]:
    sums = {axis: p.sum(axis, np.float64) for axis, size in enumerate(p.shape) if size > 1}
    return [axis for axis, total in sums.items() if np.abs(total - 1).max() <= SLACK]

"""EMA: an exponential moving average of the weights. Where a step has one, validation and export use it."""

from collections.abc import Container, Mapping

from ortclip.files import Array
from ortclip.format.signature import slot_key
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor
from ortclip.optim.parameter import Parameter

AVERAGE = "average"


def track_average(op: Builder, p: Parameter, weight: Tensor) -> Tensor:
    """Updates the EMA, debiased as optax's: all shares sum to 1, so a short run is not held near where it began."""
    gain = p.scalar("ema_gain", lambda op, scalar: (1 - scalar("ema")) / (1 - op.Pow(scalar("ema"), scalar("t"))))
    p.store(AVERAGE, p.slot(AVERAGE) + gain * (weight - p.slot(AVERAGE)))
    return weight


def served_key(key: str, state: Container[str]) -> str:
    """Where the state has the value that stands for this one outside training."""
    return average if (average := slot_key(AVERAGE, key)) in state else key


def served(state: Mapping[str, Array]) -> dict[str, Array]:
    """The state with each weight replaced by its average, if it has one."""
    return {key: state[served_key(key, state)] for key in state}

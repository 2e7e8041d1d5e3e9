"""EMA: an exponential moving average of the weights. Where a step has one, validation and export use it."""

from collections.abc import Callable, Container, Mapping

from ortclip.format.signature import UPDATES, slot_key
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import DOUBLE, FLOAT, Tensor
from ortclip.optim.parameter import Parameter
from ortclip.optim.state import State
from ortclip.tensor_files import TensorData

AVERAGE = "average"


def gain(op: Builder, scalar: Callable[[str], Tensor]) -> Tensor:
    """Debiased, as optax's: the shares of all updates sum to 1, so a short run is not held near where it began."""
    return (1 - scalar("ema")) / (1 - op.Pow(scalar("ema"), scalar("t")))


def track_average(op: Builder, p: Parameter, weight: Tensor) -> Tensor:
    p.store(AVERAGE, p.slot(AVERAGE) + p.scalar("ema_gain", gain) * (weight - p.slot(AVERAGE)))
    return weight


def average_statistic(op: Builder, state: State, key: str, value: Tensor, decay: float) -> None:
    """The last step's running statistics do not fit averaged weights, so they are averaged alike."""
    scalars = {"ema": state.hyperparameter("ema", decay), "t": op.Cast(state[UPDATES] + 1, to=DOUBLE)}
    average = state.read(slot_key(AVERAGE, key), state.initial[key].copy())
    state.update(slot_key(AVERAGE, key), average + op.Cast(gain(op, scalars.__getitem__), to=FLOAT) * (value - average))


def served_key(key: str, state: Container[str]) -> str:
    """Where the state has the value that stands for this one outside training."""
    return average if (average := slot_key(AVERAGE, key)) in state else key


def served(state: Mapping[str, TensorData]) -> dict[str, TensorData]:
    """The state with each weight replaced by its average, if it has one."""
    return {key: state[served_key(key, state)] for key in state}

"""An optimizer's parameters and state, as the tensors that the update's graph reads and writes.

Nothing here outlives a step, so a program may replace, move or free any of them between two steps.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ortclip.errors import Error
from ortclip.torch import memory

State = Mapping[torch.Tensor, dict[str, Any]]

# PyTorch's names for the slots, so that state dicts pass between its optimizers and ours.
SLOTS = {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq"}
MASTER = "master"
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_DEVICE = operator.attrgetter("device")


class Cohort:
    """Parameters of one group that have had equally many updates."""

    def __init__(self, group: dict[str, Any], done: float) -> None:
        self.group, self.parameters = group, list[torch.Tensor]()
        # The number of this update, from 1.
        self.step = done + 1
        self.slots = ("m", "v", "v_max") if group["amsgrad"] else ("m", "v")
        self.shapes: list[torch.Size] = []
        # For each parameter its gradient, its weight and its slots, all float32 and contiguous.
        self.tensors: list[torch.Tensor] = []
        self._found: list[tuple[torch.Tensor, dict[str, Any] | None]] = []
        self._counts: list[torch.Tensor] = []
        # The parameters that the graph cannot write itself, with the weights that it writes instead.
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for cohorts that one graph serves."""
        return self.device, self.slots, *self.shapes

    def add(self, parameter: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any] | None) -> None:
        self.parameters.append(parameter)
        self._found.append((gradient, state))

    def gather(self, states: State) -> None:
        """Makes whatever state is missing. The runtime gets bare addresses, so all else is checked here."""
        device, negates, tensors = self.device, self.group["maximize"], self.tensors
        for parameter, (gradient, known) in zip(self.parameters, self._found, strict=True):
            state, shape, weight = known or states[parameter], parameter.shape, parameter
            if negates or not _fits(gradient, shape, device):
                gradient = _gradient_of(parameter, negates)
            if not _fits(parameter, shape, device):
                self._copies.append((parameter, weight := _weight_of(state, parameter)))
            tensors += gradient, weight
            for slot in self.slots:
                tensor: Any = state.get(SLOTS[slot])
                tensors.append(tensor if _fits(tensor, shape, device) else _slot(state, SLOTS[slot], parameter))
            if type(count := state.get("step")) is not torch.Tensor or not count.is_cpu:
                count = state["step"] = torch.tensor(self.step - 1, dtype=torch.float32, device="cpu")
            self._counts.append(count)
            self.shapes.append(shape)

    def finish(self) -> Callable[[], None]:
        """Counts the update, before a GPU has told whether it was skipped. Returns what takes the count back."""
        for parameter, weight in self._copies:
            parameter.detach().copy_(weight)
        _set_counts(self._counts, self.step)
        torch.autograd.graph.increment_version(self.parameters)  # so that a graph that holds the old values objects
        return functools.partial(_set_counts, self._counts, self.step - 1)


def _set_counts(counts: Sequence[torch.Tensor], step: float) -> None:
    for count in counts:
        memory.as_array(count).fill(step)


def cohorts_of(groups: Sequence[dict[str, Any]], states: State) -> list[Cohort]:
    """Of the parameters that have a gradient. It changes nothing."""
    cohorts: dict[tuple[int, float], Cohort] = {}
    parameters = []
    for index, group in enumerate(groups):
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                state = states.get(parameter)
                if (key := (index, float(state["step"]) if state else 0.0)) not in cohorts:
                    cohorts[key] = Cohort(group, key[1])
                cohorts[key].add(parameter, gradient, state)
                parameters.append(parameter)
    if len(set(map(_DEVICE, parameters))) > 1:
        raise Error("The parameters are on several devices, and the global norm needs them on one.")
    if len(set(map(id, parameters))) < len(parameters):
        raise Error("A parameter is in the optimizer twice. Pass each once, as module.parameters() does.")
    return list(cohorts.values())


def _fits(x: Any, shape: torch.Size, device: torch.device) -> bool:
    is_dense = x is not None and x.dtype is torch.float32 and x.layout is torch.strided
    return is_dense and x.shape == shape and x.device == device and x.is_contiguous()


def _gradient_of(parameter: torch.Tensor, negated: bool) -> torch.Tensor:
    gradient: Any = parameter.grad
    _check_type(parameter)
    if gradient.layout != torch.strided or gradient.shape != parameter.shape:
        raise Error(f"The gradient of a parameter of shape {list(parameter.shape)} is sparse, or has another shape.")
    dense: torch.Tensor = gradient.detach().to(parameter.device, torch.float32).contiguous()
    return -dense if negated else dense


def _weight_of(state: dict[str, Any], parameter: torch.Tensor) -> torch.Tensor:
    """Where someone else has written to a 16-bit parameter, its master follows."""
    _check_type(parameter := parameter.detach())
    if parameter.dtype == torch.float32:
        return parameter.contiguous()
    master = _slot(state, MASTER, parameter)
    rounded = master.to(parameter.dtype)
    return master if torch.equal(rounded, parameter) else master.copy_(master.where(rounded == parameter, parameter))


def _check_type(parameter: torch.Tensor) -> None:
    if parameter.dtype not in _TYPES:
        raise Error(f"A parameter is {parameter.dtype}. The optimizer takes float32, float16 and bfloat16.")


def _slot(state: dict[str, torch.Tensor], name: str, parameter: torch.Tensor) -> torch.Tensor:
    tensor = state.get(name)
    if tensor is None:
        tensor = torch.zeros(parameter.shape, dtype=torch.float32, device=parameter.device)
    elif tensor.shape != parameter.shape:
        raise Error(f"The state's {name} has the shape {list(tensor.shape)}, its parameter {list(parameter.shape)}.")
    state[name] = tensor.to(parameter.device, torch.float32).contiguous()
    return state[name]

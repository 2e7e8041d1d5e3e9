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
_DEVICE, _SHAPE = operator.attrgetter("device"), operator.attrgetter("shape")
_KIND, _DENSE_FLOAT32 = operator.attrgetter("dtype", "layout", "device"), (torch.float32, torch.strided)


class TensorGroup:
    """Parameters of one group that have had equally many updates."""

    def __init__(self, group: dict[str, Any], done: float) -> None:
        self.group, self.parameters = group, list[torch.Tensor]()
        # The number of this update, from 1.
        self.step = done + 1
        self.slots = ("m", "v", "v_max") if group["amsgrad"] else ("m", "v")
        self.shapes: list[torch.Size] = []
        # The gradients, then the weights, then each slot: all float32 and contiguous.
        self.tensors: list[torch.Tensor] = []
        self.addresses: tuple[int, ...] = ()
        self._gradients: list[torch.Tensor] = []
        self._states: list[dict[str, Any]] = []
        self._counts: list[torch.Tensor] = []
        # The parameters that the graph cannot write itself, with the weights that it writes instead.
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for tensor_groups that one graph serves."""
        return self.device, self.slots, *self.shapes

    def add(self, parameter: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any]) -> None:
        self.parameters.append(parameter)
        self._gradients.append(gradient)
        self._states.append(state)

    def gather(self, states: State) -> None:
        """Makes whatever state is missing. The runtime gets bare addresses, so all else is checked here."""
        parameters, negates, weights = self.parameters, self.group["maximize"], self.parameters
        own = [state or states[parameter] for parameter, state in zip(parameters, self._states, strict=True)]
        self.shapes, gradients = list(map(_SHAPE, parameters)), self._gradients
        if negates or not self._all_fit(gradients):
            gradients = [_gradient_of(parameter, negates) for parameter in parameters]
        if not self._all_fit(weights):
            weights = list(map(_weight_of, own, parameters))
            self._copies = [(p, w) for p, w in zip(parameters, weights, strict=True) if p.data_ptr() != w.data_ptr()]
        self.tensors = gradients + weights
        for name in map(SLOTS.__getitem__, self.slots):
            slots: list[Any] = [state.get(name) for state in own]
            self.tensors += slots if self._all_fit(slots) else map(_slot, own, [name] * len(own), parameters)
        self.addresses = tuple(map(torch.Tensor.data_ptr, self.tensors))
        for state in own:
            if type(count := state.get("step")) is not torch.Tensor or not count.is_cpu:
                count = state["step"] = torch.tensor(self.step - 1, dtype=torch.float32, device="cpu")
            self._counts.append(count)

    def _all_fit(self, tensors: list[Any]) -> bool:
        if type(None) in set(map(type, tensors)) or set(map(_KIND, tensors)) != {(*_DENSE_FLOAT32, self.device)}:
            return False
        return all(map(torch.Tensor.is_contiguous, tensors)) and list(map(_SHAPE, tensors)) == self.shapes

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


def tensor_groups_of(groups: Sequence[dict[str, Any]], states: State) -> list[TensorGroup]:
    """Of the parameters that have a gradient. It changes nothing."""
    tensor_groups: dict[tuple[int, float], TensorGroup] = {}
    parameters = []
    for index, group in enumerate(groups):
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                state = states.get(parameter, {})
                if (key := (index, float(state["step"]) if state else 0.0)) not in tensor_groups:
                    tensor_groups[key] = TensorGroup(group, key[1])
                tensor_groups[key].add(parameter, gradient, state)
                parameters.append(parameter)
    if len(set(map(_DEVICE, parameters))) > 1:
        raise Error("The parameters are on several devices, and the global norm needs them on one.")
    if len(set(map(id, parameters))) < len(parameters):
        raise Error("A parameter is in the optimizer twice. Pass each once, as module.parameters() does.")
    return list(tensor_groups.values())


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

"""ortclip's unscale, norm, clip and update graph, run on PyTorch's tensors in place."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, cast

import numpy as np
import torch

from ortclip.files import Array
from ortclip.format.signature import LOSS_SCALE, NEXT, PREFIX, REPORTS, slot_key
from ortclip.graph.builder import Builder
from ortclip.graph.tensor import Tensor
from ortclip.optim import recipes
from ortclip.optim.groups import Group
from ortclip.optim.parameter import Formula, Parameter, Stage
from ortclip.optim.scaling import LossScale
from ortclip.runtime.in_place import updatable_in_place
from ortclip.runtime.memory import Scalars
from ortclip.runtime.report import Report, read_report
from ortclip.torch import memory
from ortclip.transforms.pipeline import update_step


class _OwnCount:
    """A parameter whose stages read the hyperparameter `step` where they ask for t.

    A step has one count of updates, but PyTorch keeps one for each parameter, which lags while that has no gradient.
    """

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parameter, name)

    def scalar(self, name: str, formula: Formula | None = None) -> Tensor:
        def counted(op: Builder, scalar: Callable[[str], Tensor]) -> Tensor:
            def renamed(key: str) -> Tensor:
                return scalar("step" if key == "t" else key)

            return formula(op, renamed) if formula else renamed(name)

        return self._parameter.scalar(name, counted)


def _counting(stage: Stage) -> Stage:
    return lambda op, parameter, value: stage(op, cast(Parameter, _OwnCount(parameter)), value)


@dataclass(frozen=True)
class Adam(recipes.Adam):
    step: float = 1.0

    def stages(self) -> Iterator[Stage]:
        return map(_counting, super().stages())


@dataclass(frozen=True)
class AdamW(recipes.AdamW):
    step: float = 1.0

    def stages(self) -> Iterator[Stage]:
        return map(_counting, super().stages())


@dataclass(frozen=True)
class Lamb(recipes.Lamb):
    step: float = 1.0

    def stages(self) -> Iterator[Stage]:
        return map(_counting, super().stages())


@dataclass
class Cohort:
    """Parameters that share their settings and their count. Every tensor is float32 and contiguous."""

    recipe: recipes.Optimizer
    # The number of this update, from 1.
    step: float
    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    # For each parameter, its tensors by slot.
    slots: list[dict[str, torch.Tensor]]

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for cohorts that one graph serves."""
        return type(self.recipe), *self.slots[0], *(weight.shape for weight in self.weights)


class Update:
    """The graph for one layout of cohorts. Tensors and hyperparameters come anew with each run."""

    def __init__(self, cohorts: Sequence[Cohort], clips: bool, loss_scale: LossScale) -> None:
        self._names = [[f"{c}.{i}" for i in range(len(cohort.weights))] for c, cohort in enumerate(cohorts)]
        weights, groups = dict[str, Array](), []
        for names, cohort in zip(self._names, cohorts, strict=True):
            weights |= {n: np.broadcast_to(np.float32(0), w.shape) for n, w in zip(names, cohort.weights, strict=True)}
            groups.append(Group(names, **{f.name: getattr(cohort.recipe, f.name) for f in fields(cohort.recipe)}))
        options: dict[str, Any] = {"max_norm": 1.0 if clips else None, "loss_scale": loss_scale, "groups": groups}
        step = update_step(weights, optimizer=cohorts[0].recipe, **options)
        self._device = cohorts[0].weights[0].device
        self._session = session = memory.open_session(step.model, self._device, "The optimizer's step")
        self._in_place = updatable_in_place(session.model.graph) if session.provider.in_place else set()
        slots = {slot for cohort in cohorts for slot in cohort.slots[0]}
        large = {*weights, *(slot_key(slot, name) for slot in slots for name in weights)}
        small = {key: array for key, array in step.state.items() if key not in large}
        results = {
            name: np.zeros((), dtype.numpy())
            for name, dtype in session.outputs.items()
            if name.removesuffix(NEXT) not in large and dtype
        }
        self._given = Scalars(session.memory, small | {"batch_loss": np.zeros((), np.float32)})
        self._results = Scalars(session.memory, results)
        self._binding = session.binding()
        self._binding.take(self._given.buffers)
        self._binding.give(self._results.buffers)
        # Binding copies these to the host, so they are bound for each run.
        on_host = session.inputs_on_host()
        self._copied = session.inputs if on_host is None else on_host
        self._gradients = [f"{name}.grad" for name in weights]
        self._written = [
            key
            for names, cohort in zip(self._names, cohorts, strict=True)
            for key in (*names, *(slot_key(slot, name) for name in names for slot in cohort.slots[0]))
        ]
        self._scalars = {key: x for key, x in self._given.buffers.items() if key in self._copied}
        # Of the tensors that stay bound from one run to the next.
        self._addresses: dict[str, int] = {}

    def run(self, cohorts: Sequence[Cohort], max_norm: float | None, loss: float, scaling: dict[str, float]) -> Report:
        """`scaling` holds the loss scale and its counters, and is updated too."""
        given = {"batch_loss": loss, PREFIX + "max_norm": max_norm, **scaling}
        gradients, written = list[torch.Tensor](), list[torch.Tensor]()
        for index, cohort in enumerate(cohorts):
            given |= _hyperparameters(index, cohort.recipe)
            given[f"{PREFIX}group{index}/step"] = cohort.step
            gradients += cohort.gradients
            written += (*cohort.weights, *(x for slots in cohort.slots for x in slots.values()))
        self._given.write(given)
        self._run(dict(zip(self._gradients, gradients, strict=True)), dict(zip(self._written, written, strict=True)))
        results = self._results.read()
        scaling |= _scaling_of(results)
        return read_report({name: results[name] for name in REPORTS})

    def _run(self, gradients: Mapping[str, torch.Tensor], written: Mapping[str, torch.Tensor]) -> None:
        """Binds only what has moved since the last run. The layout fixes all else about a tensor."""
        before, self._addresses = self._addresses, {}
        moved = {key: x for key, x in (*gradients.items(), *written.items()) if before.get(key) != x.data_ptr()}
        inputs = {key: memory.laid_out(x) for key, x in moved.items()}
        outputs = {
            key: x if key in self._in_place else torch.empty_like(x) for key, x in inputs.items() if key in written
        }
        self._binding.give({key + NEXT: memory.as_buffer(x) for key, x in outputs.items()})
        memory.run(self._binding, {key: memory.as_buffer(x) for key, x in inputs.items()} | self._scalars, self._device)
        for key, x in moved.items():
            if (new := outputs.get(key, inputs[key])) is x and key not in self._copied:
                before[key] = x.data_ptr()
            else:
                before.pop(key, None)
            if key in written and new is not x:
                x.copy_(new)
        self._addresses = before


@functools.lru_cache(64)
def _hyperparameters(index: int, recipe: recipes.Optimizer) -> dict[str, float]:
    return {f"{PREFIX}group{index}/{name}": x for name, x in recipe.hyperparameters().items()}


def _scaling_of(results: Mapping[str, Array]) -> dict[str, float]:
    return {key.removesuffix(NEXT): array.item() for key, array in results.items() if key.startswith(LOSS_SCALE)}

"""PyTorch optimizers whose step is ortclip's graph: unscale, global norm, skip, clip, update, next loss scale."""

import functools
import math
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

import torch

from ortclip import validate
from ortclip.errors import Error
from ortclip.format.signature import LOSS_SCALE, PREFIX
from ortclip.optim.recipes import Optimizer
from ortclip.optim.scaling import SMALLEST_SCALE, DynamicLossScale
from ortclip.runtime.report import Report
from ortclip.torch import update
from ortclip.transforms.settings import parse_options

Parameters = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]
Scale = DynamicLossScale | float | str | None

# PyTorch's names for the slots, so that state dicts pass between its optimizers and ours.
_SLOTS = {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq"}
_MASTER = "master"
_SETTINGS = ("betas", "eps", "weight_decay", "amsgrad")
_GRAPHS_KEPT = 16
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class GraphOptimizer(torch.optim.Optimizer):
    _RECIPE: ClassVar[Callable[..., Optimizer]]

    def __init__(self, params: Parameters, max_norm: float | None, loss_scale: Scale, **defaults: Any) -> None:
        self._policy = parse_options({"max_norm": max_norm, "loss_scale": loss_scale}).loss_scale
        self._recipe(defaults)
        # It may change between steps.
        self.max_norm = max_norm
        # What the last step said about itself.
        self.report: Report | None = None
        initial = self._policy.init if isinstance(self._policy, DynamicLossScale) else self._policy
        self._scaling: dict[str, float] = {} if initial is None else {LOSS_SCALE: float(initial)}
        self._losses: list[torch.Tensor] = []
        self._updates: dict[Hashable, update.Update] = {}
        super().__init__(params, defaults)

    @property
    def loss_scale(self) -> float:
        """The factor by which `backward` multiplies the loss, and so each `.grad`."""
        return self._scaling.get(LOSS_SCALE, 1.0)

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """`loss.backward(**options)` with the loss scale. Several calls before one step add up."""
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise Error("backward takes the loss, which is a tensor of one element.")
        scaled = loss if self._policy is None else loss.float() * self.loss_scale
        scaled.backward(**options)  # type: ignore[no-untyped-call]
        self._losses.append(loss.detach())

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._losses.clear()
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. If any gradient is not finite, only the loss scale moves."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._step()
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._recipe(self.defaults | param_group)
            if "max_norm" in param_group or "loss_scale" in param_group:
                raise Error("max_norm and loss_scale hold for all parameters together. Pass them to the optimizer.")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        scaling = {key.removeprefix(PREFIX): value for key, value in self._scaling.items()}
        return super().state_dict() | ({"loss_scale": scaling} if scaling else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        scaling = {PREFIX + key: value for key, value in state_dict.get("loss_scale", {}).items()}
        validate.number("The saved loss_scale", scaling.get(LOSS_SCALE, 1), least=SMALLEST_SCALE)
        super().load_state_dict(state_dict)
        # PyTorch has cast the state to each parameter's type, which would round masters and moments to 16 bits.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                for name, value in state_dict["state"].get(key, {}).items():
                    if name == "step":
                        self.state[parameter][name] = torch.tensor(float(value), dtype=torch.float32, device="cpu")
                    elif name in (_MASTER, *_SLOTS.values()):
                        self.state[parameter][name] = value.to(parameter.device, torch.float32, copy=True)
            group.update(self.defaults | group)
        if isinstance(self._policy, DynamicLossScale) and scaling:
            self._scaling = scaling

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("max_norm", "report", "_policy", "_scaling")}
        return super().__getstate__() | own | {"_losses": [], "_updates": {}}

    def _recipe(self, group: dict[str, Any]) -> Optimizer:
        return recipe_of(type(self)._RECIPE, group["lr"], **{name: group[name] for name in _SETTINGS})

    def _step(self) -> None:
        members: dict[tuple[int, float], list[torch.Tensor]] = defaultdict(list)
        for index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state.get(parameter)
                    members[index, float(state["step"]) if state else 0.0].append(parameter)
        if not members:
            self._losses.clear()
            return
        parameters = [parameter for cohort in members.values() for parameter in cohort]
        self._check(parameters)
        cohorts = [self._cohort(self.param_groups[index], done, found) for (index, done), found in members.items()]
        loss, scale = sum(map(float, self._losses)), self.loss_scale
        report = self._update_for(cohorts).run(cohorts, self.max_norm, loss, self._scaling)
        if report.updated:
            weights = (weight for cohort in cohorts for weight in cohort.weights)
            for parameter, weight in zip(parameters, weights, strict=True):
                if weight is not parameter:
                    parameter.copy_(weight)
            torch._foreach_add_([self.state[parameter]["step"] for parameter in parameters], [_ONE] * len(parameters))
            torch.autograd.graph.increment_version(parameters)  # so that a graph that holds the old values objects
        elif self.loss_scale >= scale:
            warnings.warn("A step was skipped, because the loss or a gradient is not finite.", stacklevel=2)
        self.report = report if self._losses else replace(report, loss=math.nan)
        self._losses.clear()

    def _check(self, parameters: list[torch.Tensor]) -> None:
        if self._policy is not None and not self._losses:
            raise Error("With a loss_scale, call optimizer.backward(loss) and not loss.backward(), before each step.")
        if self.max_norm is not None:
            validate.number("max_norm", self.max_norm, above=0, infinite=True)
        if len({parameter.device for parameter in parameters}) > 1:
            raise Error("The parameters are on several devices, and the global norm needs them on one.")
        if len(set(map(id, parameters))) < len(parameters):
            raise Error("A parameter is in the optimizer twice. Pass each once, as module.parameters() does.")

    def _cohort(self, group: dict[str, Any], done: float, parameters: list[torch.Tensor]) -> update.Cohort:
        cohort = update.Cohort(self._recipe(group), done + 1, [], [], [])
        slots = [(slot, name) for slot, name in _SLOTS.items() if slot != "v_max" or group["amsgrad"]]
        for parameter in parameters:
            gradient = _gradient_of(parameter)
            state = self.state[parameter]
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            cohort.gradients.append(-gradient if group["maximize"] else gradient)
            cohort.slots.append({slot: _slot(state, name, parameter) for slot, name in slots})
            cohort.weights.append(parameter.contiguous() if parameter.itemsize == 4 else _master(state, parameter))
        return cohort

    def _update_for(self, cohorts: list[update.Cohort]) -> update.Update:
        clips = self.max_norm is not None
        key = (clips, cohorts[0].weights[0].device, *(cohort.layout for cohort in cohorts))
        self._updates[key] = found = self._updates.pop(key, None) or update.Update(cohorts, clips, self._policy)
        if len(self._updates) > _GRAPHS_KEPT:
            del self._updates[next(iter(self._updates))]
        return found


def recipe_of(kind: Callable[..., Optimizer], lr: Any, betas: Any, **settings: Any) -> Optimizer:
    """Checking the settings anew would take a tenth of a small model's update."""
    lr, betas = lr.item() if isinstance(lr, torch.Tensor) else lr, tuple(validate.pair("betas", betas))
    is_plain = all(type(x) in (float, int, bool, str) for x in (lr, *betas, *settings.values()))
    return (_remembered if is_plain else operator.call)(kind, lr=lr, betas=betas, **settings)


_remembered = functools.lru_cache(64, typed=True)(operator.call)


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    gradient: Any = parameter.grad
    if parameter.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Error(f"A parameter is {parameter.dtype}. The optimizer takes float32, float16 and bfloat16.")
    if gradient.layout != torch.strided or gradient.shape != parameter.shape:
        raise Error(f"The gradient of a parameter of shape {list(parameter.shape)} is sparse, or has another shape.")
    dense: torch.Tensor = gradient if gradient.dtype == torch.float32 else gradient.float()
    return dense.contiguous()


def _slot(state: dict[str, torch.Tensor], name: str, parameter: torch.Tensor) -> torch.Tensor:
    """The runtime gets a bare address, so all else about the tensor is checked here."""
    tensor = state.get(name)
    if tensor is None:
        tensor = state[name] = torch.zeros(parameter.shape, dtype=torch.float32, device=parameter.device)
    elif tensor.shape != parameter.shape:
        raise Error(f"The state's {name} has the shape {list(tensor.shape)}, its parameter {list(parameter.shape)}.")
    elif tensor.dtype != torch.float32 or tensor.device != parameter.device or not tensor.is_contiguous():
        tensor = state[name] = tensor.to(parameter.device, torch.float32).contiguous()
    return tensor


def _master(state: dict[str, torch.Tensor], parameter: torch.Tensor) -> torch.Tensor:
    """Where someone else has written to the 16-bit parameter, its master follows."""
    master = _slot(state, _MASTER, parameter)
    rounded = master.to(parameter.dtype)
    return master if torch.equal(rounded, parameter) else master.copy_(master.where(rounded == parameter, parameter))


class Adam(GraphOptimizer):
    """torch.optim.Adam, after clipping to `max_norm`. `foreach` and `fused` are accepted and change nothing."""

    _RECIPE = update.Adam

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        max_norm: float | None = None,
        loss_scale: Scale = None,
    ) -> None:
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, max_norm, loss_scale, lr=lr, maximize=maximize, **settings)


class AdamW(GraphOptimizer):
    """torch.optim.AdamW, after clipping to `max_norm`. `foreach` and `fused` are accepted and change nothing."""

    _RECIPE = update.AdamW

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        max_norm: float | None = None,
        loss_scale: Scale = None,
    ) -> None:
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, max_norm, loss_scale, lr=lr, maximize=maximize, **settings)


class Lamb(GraphOptimizer):
    """LAMB as in its paper: AdamW whose update is scaled, for each tensor, by the weight's norm over its own."""

    _RECIPE = update.Lamb

    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        max_norm: float | None = None,
        loss_scale: Scale = None,
    ) -> None:
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, max_norm, loss_scale, lr=lr, maximize=maximize, **settings)

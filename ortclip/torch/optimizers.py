"""PyTorch optimizers whose step is ortclip's graph: unscale, global norm, skip, clip, update, next loss scale."""

import functools
import operator
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar

import torch

from ortclip import validate
from ortclip.errors import Error
from ortclip.format.signature import LOSS_SCALE, PREFIX
from ortclip.optim import optimizers
from ortclip.optim.loss_scaling import SMALLEST_SCALE, DynamicLossScale
from ortclip.optim.optimizers import Optimizer
from ortclip.runtime.report import Report
from ortclip.torch import update
from ortclip.torch.tensor_groups import MASTER, SLOTS, TensorGroup, tensor_groups_of
from ortclip.transforms.settings import parse_options

Parameters = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]
Scale = DynamicLossScale | float | str | None

_GRAPHS_KEPT = 16
_PLAIN = frozenset({float, int, bool, str})


class GraphOptimizer(torch.optim.Optimizer):
    _RECIPE: ClassVar[Any]
    _report: Report | None = None
    # The last update, until its outcome has been read, with what undoes its counts if it was skipped.
    _queued: tuple[update.Update, list[Callable[[], None]]] | None = None

    def __init__(self, params: Parameters, max_norm: float | None, loss_scale: Scale, **defaults: Any) -> None:
        self._policy = parse_options({"max_norm": max_norm, "loss_scale": loss_scale}).loss_scale
        self._recipe(defaults)
        # It may change between steps.
        self.max_norm = max_norm
        initial = self._policy.init if isinstance(self._policy, DynamicLossScale) else self._policy
        self._scaling: dict[str, float] = {} if initial is None else {LOSS_SCALE: float(initial)}
        self._losses: list[torch.Tensor] = []
        self._updates: dict[Hashable, update.Update] = {}
        super().__init__(params, defaults)

    @property
    def report(self) -> Report | None:
        """What the last step said about itself."""
        self._settle()
        return self._report

    @property
    def state(self) -> Any:
        self._settle()
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        vars(self)["state"] = state

    @property
    def loss_scale(self) -> float:
        """The factor by which `backward` multiplies the loss, and so each `.grad`."""
        if self._scaling:
            self._settle()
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
        loss = None if closure is None else torch.enable_grad()(closure)()
        self._step()
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._recipe(self.defaults | param_group)
            if "max_norm" in param_group or "loss_scale" in param_group:
                raise Error("max_norm and loss_scale hold for all parameters together. Pass them to the optimizer.")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        scaling = {key.removeprefix(PREFIX): value for key, value in self._scaling.items()}
        return super().state_dict() | ({"loss_scale": scaling} if scaling else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._settle()
        scaling = {PREFIX + key: value for key, value in state_dict.get("loss_scale", {}).items()}
        validate.number("The saved loss_scale", scaling.get(LOSS_SCALE, 1), least=SMALLEST_SCALE)
        super().load_state_dict(state_dict)
        # PyTorch has cast the state to each parameter's type, which would round masters and moments to 16 bits.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                for name, value in state_dict["state"].get(key, {}).items():
                    if name == "step":
                        self.state[parameter][name] = torch.tensor(float(value), dtype=torch.float32, device="cpu")
                    elif name in (MASTER, *SLOTS.values()):
                        self.state[parameter][name] = value.to(parameter.device, torch.float32, copy=True)
            group.update(self.defaults | group)
        if isinstance(self._policy, DynamicLossScale) and scaling:
            self._scaling = scaling

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        own = {name: getattr(self, name) for name in ("max_norm", "_report", "_policy", "_scaling")}
        return super().__getstate__() | own | {"_losses": [], "_updates": {}}

    def _recipe(self, group: dict[str, Any]) -> Optimizer:
        settings = {"eps": group["eps"], "weight_decay": group["weight_decay"], "amsgrad": group["amsgrad"]}
        return recipe_of(self._RECIPE, group["lr"], group["betas"], **settings)

    def _step(self) -> None:
        queue = self._prepared()  # while a GPU still works on the last step
        if self._settle():
            queue = self._prepared()
        if queue is not None:
            queue()
        self._losses.clear()

    def _prepared(self) -> Callable[[], None] | None:
        """What runs the update, if any parameter has a gradient. It holds unless the last step was skipped."""
        states = vars(self)["state"]
        if not (tensor_groups := tensor_groups_of(self.param_groups, states)):
            return None
        self._check()
        recipes = [self._recipe(tensor_group.group) for tensor_group in tensor_groups]
        for tensor_group in tensor_groups:
            tensor_group.gather(states)
        found = self._update_for(tensor_groups, recipes)

        def queue() -> None:
            loss = sum(map(float, self._losses)) if self._losses else None
            found.run(tensor_groups, recipes, self.max_norm, loss, self._scaling)
            self._queued = found, [tensor_group.finish() for tensor_group in tensor_groups]
            if tensor_groups[0].device.type == "cpu":
                self._settle()

        return queue

    def _settle(self) -> bool:
        """Waits for the outcome of a queued update. Returns whether there was one, and it was skipped."""
        if self._queued is None:
            return False
        (queued, uncounts), scale = self._queued, self._scaling.get(LOSS_SCALE, 1.0)
        self._report, scaling = queued.outcome()
        self._scaling |= scaling
        self._queued = None
        if self._report.updated:
            return False
        for uncount in uncounts:
            uncount()
        if self._scaling.get(LOSS_SCALE, 1.0) >= scale:
            warnings.warn("A step was skipped, because the loss or a gradient is not finite.", stacklevel=3)
        return True

    def _check(self) -> None:
        if self._policy is not None and not self._losses:
            raise Error("With a loss_scale, call optimizer.backward(loss) and not loss.backward(), before each step.")
        if self.max_norm is not None:
            validate.number("max_norm", self.max_norm, above=0, infinite=True)

    def _update_for(self, tensor_groups: list[TensorGroup], recipes: list[Optimizer]) -> update.Update:
        clips = self.max_norm is not None
        key = (clips, *map(type, recipes), *[tensor_group.layout for tensor_group in tensor_groups])
        found = self._updates.pop(key, None) or update.Update(tensor_groups, recipes, clips, self._policy)
        self._updates[key] = found
        if len(self._updates) > _GRAPHS_KEPT:
            del self._updates[next(iter(self._updates))]
        return found


def recipe_of(kind: type[Optimizer], lr: Any, betas: Any, **settings: Any) -> Optimizer:
    """Checking the settings anew would take a tenth of a small model's update."""
    lr = lr.item() if isinstance(lr, torch.Tensor) else lr
    betas = betas if type(betas) is tuple else tuple(validate.pair("betas", betas))
    is_plain = _PLAIN.issuperset(map(type, (lr, *betas, *settings.values())))
    return (_remembered if is_plain else operator.call)(update.with_own_count(kind), lr=lr, betas=betas, **settings)


_remembered = functools.lru_cache(64, typed=True)(operator.call)


class _Adaptive(GraphOptimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        max_norm: float | None = None,
        loss_scale: Scale = None,
    ) -> None:
        """None stands for the usual `eps` and `weight_decay`. `foreach` and `fused` are accepted and change nothing."""
        eps = self._RECIPE.eps if eps is None else eps
        weight_decay = self._RECIPE.weight_decay if weight_decay is None else weight_decay
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, max_norm, loss_scale, lr=lr, maximize=maximize, **settings)


class Adam(_Adaptive):
    """torch.optim.Adam, after clipping to `max_norm`."""

    _RECIPE = optimizers.Adam


class AdamW(_Adaptive):
    """torch.optim.AdamW, after clipping to `max_norm`."""

    _RECIPE = optimizers.AdamW


class Lamb(_Adaptive):
    """LAMB as in its paper: AdamW whose update is scaled, for each tensor, by the weight's norm over its own."""

    _RECIPE = optimizers.Lamb

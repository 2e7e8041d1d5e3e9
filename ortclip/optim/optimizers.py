"""The optimizers: settings, and the chain of stages that they stand for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from numbers import Real
from typing import Any, TypeAlias

from ortclip import validate
from ortclip.errors import Error
from ortclip.optim import muon, stages
from ortclip.optim.parameter import Stage
from ortclip.options import Options, built, option

Form: TypeAlias = tuple[int, ...] | None

_LIMITS: dict[str, dict[str, Any]] = {
    **{name: {"least": 0} for name in ("lr", "weight_decay", "l2", "clip_eps", "schedule_total")},
    **{name: {"least": 0, "below": 1} for name in ("beta1", "beta2", "momentum", "ema")},
    "dampening": {"least": 0, "most": 1},
    "eps": {"least": 1e-37},  # with 0, an element whose gradient is always 0 would become 0/0
    "clip_value": {"above": 0},
    "max_norm": {"above": 0, "infinite": True},
}


def check_hyperparameter(name: str, value: Any) -> float:
    label = f"{name} (of betas)" if name in ("beta1", "beta2") else name
    return validate.number(label, value, **_LIMITS.get(name, {}))


@dataclass(frozen=True)
class Optimizer(Options, ABC):
    """Subclass it as a frozen dataclass. Its numeric fields are hyperparameters, which stages read by name."""

    lr: float = option(1e-3, "The learning rate.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self._values().items():
            if name in _LIMITS:
                check_hyperparameter(name, value)

    @abstractmethod
    def stages(self) -> Iterable[Stage]:
        """The chain that turns the unscaled, clipped gradient into the new weight."""

    def stages_for(self, form: Form) -> Iterable[Stage]:
        """The chain for one kind of parameter. Override it together with `form_of`."""
        return self.stages()

    def form_of(self, shape: tuple[int, ...], *, looked_up: bool) -> Form:
        """What the chain depends on. Parameters of one form share a function, and so a kernel."""
        return None

    def hyperparameters(self) -> dict[str, float]:
        numbers = {name: value for name, value in self._values().items() if not isinstance(value, bool)}
        return {name: float(value) for name, value in numbers.items() if isinstance(value, Real)}

    def _values(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        if "betas" in values:
            values["beta1"], values["beta2"] = validate.pair("betas", values.pop("betas"))
        return values


@dataclass(frozen=True)
class _Adaptive(Optimizer):
    betas: tuple[float, float] = option((0.9, 0.999), "The decay of the two moments.")
    eps: float = option(1e-8, "Added to the root of the second moment.")
    weight_decay: float = option(0.01, "Decoupled from the gradient, except in adam and sgd.")
    amsgrad: bool = option(False, "Divide by the largest second moment so far.")
    _: KW_ONLY
    bias_correction: str = option("moments", "What is debiased.", choices=("moments", "step_size", "none"))
    grad_averaging: bool = option(True, "Weigh the gradient by 1 - beta1.")
    step_bounds: tuple[float, float] | None = option(None, "AdaBound: FINAL_LR,GAMMA.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_bounds is not None:
            final_lr, gamma = validate.pair("step_bounds", self.step_bounds)
            validate.number("step_bounds' final_lr", final_lr, above=0)
            validate.number("step_bounds' gamma", gamma, above=0)
            validate.number("With step_bounds, lr", self.lr, above=0)

    def _direction(self) -> Iterator[Stage]:
        yield partial(stages.track_moments, averaging=self.grad_averaging)
        if self.amsgrad:
            yield stages.track_largest_v
        bounds = self.step_bounds and (self.step_bounds[0] / self.lr, self.step_bounds[1])
        of = "v_max" if self.amsgrad else "v"
        yield partial(stages.divide_by_root, of=of, bias_correction=self.bias_correction, bounds=bounds)


@dataclass(frozen=True)
class Adam(_Adaptive):
    """torch.optim.Adam: `weight_decay` is an L2 penalty, added to the gradient after clipping."""

    weight_decay: float = 0.0

    def stages(self) -> Iterator[Stage]:
        yield partial(stages.add_l2_penalty, strength="weight_decay")
        yield from self._direction()
        yield stages.descend


@dataclass(frozen=True)
class AdamW(_Adaptive):
    """torch.optim.AdamW: `weight_decay` shrinks the weight directly, before the update or after it."""

    _: KW_ONLY
    decay_order: str = option("before", "When the weight decays, relative to the update.", choices=("before", "after"))
    l2: float = option(0.0, "An L2 penalty beside the decoupled decay.")

    def stages(self) -> Iterator[Stage]:
        if self.l2:
            yield partial(stages.add_l2_penalty, strength="l2")
        yield from self._direction()
        if self.decay_order == "before":
            yield stages.add_weight_decay
        yield from self._rescaling()
        yield stages.descend
        if self.decay_order == "after":
            yield stages.shrink_new_weight

    def _rescaling(self) -> list[Stage]:
        return []


@dataclass(frozen=True)
class Lamb(AdamW):
    """AdamW plus one stage, which scales each tensor's update by the ratio of its weight's norm to its own.

    `trust_ratio` is true, false, or "decayed" for only those parameters whose `weight_decay` is not 0.
    """

    eps: float = 1e-6
    _: KW_ONLY
    trust_ratio: bool | str = option(True, "Or decayed, for only the weights that decay.")
    ratio_bounds: tuple[float, float] | None = option(None, "LOW,HIGH for the trust ratio.")
    weight_norm_bounds: tuple[float, float] | None = option(None, "LOW,HIGH for the weight's norm in that ratio.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.trust_ratio, bool) and self.trust_ratio != "decayed":
            raise Error(f"trust_ratio must be true, false or 'decayed', not {self.trust_ratio!r}.")
        for name in ("ratio_bounds", "weight_norm_bounds"):
            if getattr(self, name) is not None:
                validate.bounds(name, getattr(self, name))

    def _rescaling(self) -> list[Stage]:
        if not (self.weight_decay if self.trust_ratio == "decayed" else self.trust_ratio):
            return []
        bounds: dict[str, Any] = {"ratio_bounds": self.ratio_bounds, "weight_norm_bounds": self.weight_norm_bounds}
        return [partial(stages.scale_by_trust_ratio, **bounds)]


@dataclass(frozen=True)
class SGD(Optimizer):
    """torch.optim.SGD."""

    momentum: float = option(0.0, "The decay of the gradients' running sum.")
    dampening: float = option(0.0, "Weigh the gradient by 1 - dampening.")
    weight_decay: float = 0.0
    nesterov: bool = option(False, "Nesterov's momentum.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not self.momentum or self.dampening):
            raise Error("nesterov needs a momentum above 0 and no dampening.")

    def stages(self) -> Iterator[Stage]:
        yield partial(stages.add_l2_penalty, strength="weight_decay")
        if self.momentum:
            yield partial(stages.add_momentum, nesterov=self.nesterov)
        yield stages.descend


@dataclass(frozen=True)
class Muon(Optimizer):
    """torch.optim.Muon for matrices and filters. Vectors and embedding tables get AdamW, with `betas` and `eps`.

    With the default `adjust_lr`, an update is about as large as AdamW's, so both share one learning rate.
    """

    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = option(True, "Nesterov's momentum.")
    _: KW_ONLY
    ns_steps: int = option(5, "Newton-Schulz iterations.", least=1)
    adjust_lr: str = option("match_rms_adamw", "How the rate follows a shape.", choices=muon.LR_ADJUSTMENTS)
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.number("ns_steps", self.ns_steps, below=100)

    def stages(self) -> Iterator[Stage]:
        return AdamW().stages()

    def form_of(self, shape: tuple[int, ...], *, looked_up: bool) -> Form:
        return shape if min(muon.as_matrix(shape)) > 1 and not looked_up else None

    def stages_for(self, form: Form) -> Iterable[Stage]:
        if form is None:
            return self.stages()
        return [
            partial(muon.average_gradients, nesterov=self.nesterov),
            partial(muon.orthogonalize, shape=form, steps=self.ns_steps),
            partial(muon.adjust_to_shape, shape=form, how=self.adjust_lr),
            stages.add_weight_decay,
            stages.descend,
        ]


OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "adamw": AdamW, "lamb": Lamb, "muon": Muon, "sgd": SGD}


def as_optimizer(given: Any) -> Optimizer:
    """The optimizer that an object, a name or a table stands for. Without a name it is AdamW."""
    given = {"name": given} if isinstance(given, str | None) else given
    if not isinstance(given, Mapping):
        return built("optimizer", Optimizer, given)  # type: ignore[type-abstract]
    name = given.get("name") or "adamw"
    validate.choice("optimizer", name := name.lower() if isinstance(name, str) else name, OPTIMIZERS)
    settings = {key: value for key, value in given.items() if key != "name"}
    return built(f"The optimizer {OPTIMIZERS[name].__name__}", OPTIMIZERS[name], settings)

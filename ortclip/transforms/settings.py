"""The options of `transform`, checked before any work. Each object may also be given as a table, as in TOML."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypedDict, TypeVar

import numpy as np

from ortclip import validate
from ortclip.backends.registry import BACKENDS
from ortclip.backends.rewrites.fixed_sizes import Shapes, check_shapes
from ortclip.errors import Error, suggestion
from ortclip.files import PathLike
from ortclip.finetune.head import Head
from ortclip.finetune.lora import LoRA
from ortclip.frontends.reader import SourceSettings
from ortclip.frontends.weights import Weights
from ortclip.graph.modes import BATCH_NORM_MODES
from ortclip.losses import Loss
from ortclip.optim.groups import Group
from ortclip.optim.loss_scaling import DynamicLossScale
from ortclip.optim.optimizers import AdamW, Optimizer, as_optimizer
from ortclip.optim.schedules import Schedule
from ortclip.optim.update import UpdateSettings
from ortclip.transforms.autocast import PRECISIONS

_T = TypeVar("_T")
Table = Mapping[str, Any]
LossLike = str | Loss | Table | Callable[..., Any]
Globs = str | Sequence[str] | None


class Options(TypedDict, total=False):
    """docs/options.md describes each."""

    loss: LossLike | Sequence[LossLike] | None
    output: str | None
    class_axis: int | None
    optimizer: Optimizer | str | Table | None
    max_norm: float | None
    clip_eps: float
    norm_type: float
    clip_value: float | None
    loss_scale: DynamicLossScale | float | str | Table | None
    accumulate: int
    schedule: Schedule | Table | None
    groups: Sequence[Group | Table]
    no_decay: bool
    ema: float | None
    report: Globs
    precision: str | None
    keep_fp32: Globs
    recompute: int | None
    train: Globs
    freeze: Globs
    lora: LoRA | Globs | Table
    head: Head | int | Table | None
    weights: Weights | None
    checkpoint: PathLike | None
    keep_backward: bool
    repair: bool
    batch_norm: str | None
    gradients: Mapping[str, str] | None
    seed: str | None
    target: str | None
    shapes: Shapes | None


@dataclass(frozen=True)
class Settings(UpdateSettings, SourceSettings):
    loss: Sequence[Loss] = (Loss(),)
    precision: str | None = None
    keep_fp32: Sequence[str] = ()
    recompute: int | None = None
    batch_norm: str | None = None
    train: Sequence[str] = ()
    freeze: Sequence[str] = ()
    lora: LoRA | None = None
    head: Head | None = None
    target: str | None = None
    shapes: Shapes | None = None

    def __post_init__(self) -> None:
        UpdateSettings.__post_init__(self)
        SourceSettings.__post_init__(self)
        validate.integer("recompute", 2 if self.recompute is None else self.recompute, least=2)
        check_shapes({} if self.shapes is None else self.shapes)
        for name, choices in (("precision", PRECISIONS), ("batch_norm", BATCH_NORM_MODES), ("target", BACKENDS)):
            if getattr(self, name) is not None:
                validate.choice(name, getattr(self, name), choices)

    def to_json(self) -> dict[str, Any]:
        names = (field.name for field in fields(self) if field.name not in ("weights", "checkpoint"))
        return {name: _plain(getattr(self, name)) for name in names if name != "ema" or self.ema is not None}


def parse_options(given: Table, defaults: Table | None = None) -> Settings:
    """`defaults` are a training graph's own options. What the user gave wins over them."""
    _refuse_unknown("transform", given, Options.__annotations__)
    options = {**(defaults or {}), **given}
    options["optimizer"] = as_optimizer(
        given.get("optimizer"), as_optimizer((defaults or {}).get("optimizer"), AdamW())
    )
    shorthand = {name: value for name in ("output", "class_axis") if (value := options.pop(name, None)) is not None}
    own_loss, loss = (defaults or {}).get("loss"), given.get("loss")
    if isinstance(own_loss, Mapping) and isinstance(loss, str | Mapping):
        table = {"name": loss} if isinstance(loss, str) else loss
        if table.get("name", own_loss["name"]) == own_loss["name"]:  # the same loss, with other settings
            options["loss"] = {**own_loss, **table}
    options["loss"] = _losses(
        options.get("loss") if given.get("loss") is not None else (defaults or {}).get("loss"), shorthand
    )
    for name in ("max_norm", "clip_value", "loss_scale", "schedule", "ema"):
        if isinstance(options.get(name), str) and options[name] == "none":  # TOML has no null
            options[name] = None
    if isinstance(scale := options.get("loss_scale"), Mapping) or (isinstance(scale, str) and scale == "dynamic"):
        options["loss_scale"] = _built("loss_scale", DynamicLossScale, {} if isinstance(scale, str) else scale)
    if options.get("schedule") is not None:
        options["schedule"] = _built("schedule", Schedule, options["schedule"])
    for name, kind in (("lora", LoRA), ("head", Head)):
        if (value := options.get(name)) is not None:
            options[name] = _built(name, kind, value) if isinstance(value, kind | Mapping) else kind(value)
    options["groups"] = tuple(map(_group, _items(options.get("groups") or ())))
    for name in ("report", "keep_fp32", "train", "freeze"):
        options[name] = tuple(dict.fromkeys(validate.strings(name, options.get(name))))
    return Settings(**options)


def source_settings(given: Table) -> SourceSettings:
    return SourceSettings(**{field.name: given[field.name] for field in fields(SourceSettings) if field.name in given})


def _refuse_unknown(owner: str, given: Table, known: Mapping[str, Any] | Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise Error(f"{owner} has no option {name!r}. {suggestion(name, known)}")


def _built(owner: str, kind: type[_T], given: Any) -> _T:
    if isinstance(given, kind):
        return given
    if not isinstance(given, Mapping):
        raise Error(f"{owner} must be an ortclip.{kind.__name__} or a table of its settings, not {given!r}.")
    _refuse_unknown(owner, given, [field.name for field in fields(kind)])  # type: ignore[arg-type]
    return kind(**given)


def _items(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _losses(given: Any, shorthand: Table) -> tuple[Loss, ...]:
    losses = [_built("loss", Loss, x) if isinstance(x, Loss | Mapping) else Loss(x) for x in _items(given)]
    if not losses or (shorthand and len(losses) > 1):
        raise Error("loss needs at least one entry; with several, give output and class_axis in each ortclip.Loss.")
    return tuple(replace(loss, **shorthand) for loss in losses)


def _group(given: Any) -> Group:
    validate.instance("Each of groups", given, Group, Mapping)
    return given if isinstance(given, Group) else Group(**{"params": (), **given})


def _plain(value: Any) -> Any:
    """The value as strict JSON."""
    if isinstance(value, Group):
        return {"params": list(value.params), **_plain(value.settings)}
    if is_dataclass(value) and not isinstance(value, type):
        name = {"name": type(value).__name__.lower()} if isinstance(value, Optimizer) else {}
        table = {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
        return name | table | ({"name": value.title} if isinstance(value, Loss) and value.name else {})
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, str | int | float | None) else type(value).__name__

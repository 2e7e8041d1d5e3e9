"""The options of `transform`, checked before any work. Each object may also be given as a table, as in TOML."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import NoneType
from typing import Any

import numpy as np

from ortclip import validate
from ortclip.backends.registry import BACKENDS
from ortclip.backends.rewrites.fixed_sizes import Shapes, check_shapes
from ortclip.errors import Error
from ortclip.finetune.head import Head
from ortclip.finetune.lora import LoRA
from ortclip.frontends.reader import SourceSettings
from ortclip.graph.modes import BATCH_NORM_MODES
from ortclip.losses import Loss
from ortclip.losses.base import BUILT_IN
from ortclip.optim.groups import Group
from ortclip.optim.loss_scaling import DynamicLossScale
from ortclip.optim.optimizers import OPTIMIZERS, Optimizer, as_optimizer
from ortclip.optim.update import UpdateSettings
from ortclip.options import Table, as_table, built, declared, layered, option, refuse_unknown
from ortclip.transforms.autocast import PRECISIONS

LossLike = str | Loss | Table | Callable[..., Any]
Globs = str | Sequence[str] | None
# These stand for the settings of a single loss.
SHORTHANDS = ("output", "class_axis")
# Marks a recorded loss or optimizer that is the user's own code, which its name alone cannot bring back.
CUSTOM = "custom"


@dataclass(frozen=True)
class Settings(SourceSettings, UpdateSettings):
    loss: Sequence[Loss] = option(
        lambda: (Loss(),),
        "A built-in loss, or a scalar output. Default: a guess, announced.",
        section="Loss",
        kinds=BUILT_IN,
        main="name",
    )
    train: Sequence[str] = option((), "Train only what matches this glob.", section="Parameters")
    freeze: Sequence[str] = option((), "Do not train what matches this glob.")
    batch_norm: str | None = option(None, "BatchNorm's mode. Default: as exported.", choices=BATCH_NORM_MODES)
    lora: LoRA | None = option(
        None, "Adapt the matmuls that match this glob.", kinds={"": LoRA}, main="targets", prefix="lora_"
    )
    head: Head | None = option(
        None, "A fresh head with this many classes.", kinds={"": Head}, main="classes", prefix="head_"
    )
    precision: str | None = option(
        None, "Default: the model's own.", section="Precision and memory", choices=PRECISIONS
    )
    keep_fp32: Sequence[str] = option((), "A glob of node names or operator types to keep in float32.")
    recompute: int | None = option(None, "Save memory: recompute activations in this many blocks.", least=2)
    target: str | None = option(
        None, "For hosts that run the step without ortclip.", section="Target", choices=BACKENDS
    )
    shapes: Shapes | None = option(None, "Fix a dynamic size, batch=32, or an input's shape, x=32,64.", flag="shape")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shapes({} if self.shapes is None else self.shapes)

    def to_json(self) -> dict[str, Any]:
        """The settings as JSON, without the files that they were made from."""
        return {name: _plain(getattr(self, name)) for name, (own, _) in declared(Settings).items() if not own.path}


OPTION_NAMES = (*declared(Settings), *SHORTHANDS)


def parse_options(given: Table, defaults: Table | None = None) -> Settings:
    """`defaults` are a training graph's own options. What the user gave wins over them."""
    refuse_unknown("transform", given, OPTION_NAMES)
    chosen = {name: x for name, x in given.items() if x is not None or name not in ("loss", "optimizer")}
    options = layered(Settings, defaults or {}, chosen)
    shorthand = {name: value for name in SHORTHANDS if (value := options.pop(name, None)) is not None}
    for name, (details, types) in declared(Settings).items():
        value = as_table(details, options.get(name))
        if isinstance(value, str) and value == "none" and NoneType in types and str not in types:  # TOML has no null
            options[name] = None
        elif "" in details.kinds and value is not None and (details.main or isinstance(value, Mapping)):
            options[name] = built(name, details.kinds[""], value)
    if isinstance(scale := options.get("loss_scale"), str) and scale == "dynamic":
        options["loss_scale"] = DynamicLossScale()
    options["optimizer"] = as_optimizer(options.get("optimizer"))
    options["loss"] = _losses(options.get("loss"), shorthand)
    options["groups"] = tuple(map(_group, _items(options.get("groups") or ())))
    return Settings(**options)


def _items(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _losses(given: Any, shorthand: Table) -> tuple[Loss, ...]:
    losses = list(map(_loss, _items(given)))
    if not losses or (shorthand and len(losses) > 1):
        raise Error("loss needs at least one entry; with several, give output and class_axis in each ortclip.Loss.")
    return tuple(loss.changed(**shorthand) for loss in losses)


def _loss(given: Any) -> Loss:
    if isinstance(given, Mapping):
        return Loss(**{str(key): value for key, value in given.items()})
    return given if isinstance(given, Loss) else Loss(given)


def _group(given: Any) -> Group:
    validate.instance("Each of groups", given, Group, Mapping)
    return given if isinstance(given, Group) else Group(**{"params": (), **given})


def _plain(value: Any) -> Any:
    """The value as strict JSON."""
    if isinstance(value, Group):
        return {"params": list(value.params), **_plain(value.settings)}
    if isinstance(value, Loss):
        return _plain(value.as_table()) | ({} if isinstance(value.name, str | None) else {CUSTOM: True})
    if is_dataclass(value) and not isinstance(value, type):
        name: dict[str, Any] = {"name": type(value).__name__.lower()} if isinstance(value, Optimizer) else {}
        name |= {CUSTOM: True} if name and type(value) not in OPTIMIZERS.values() else {}
        return name | {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def from_json(stored: Any) -> Any:
    """Options as they were before `to_json`, which has infinity only as text."""
    if isinstance(stored, dict):
        return {key: from_json(value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [from_json(value) for value in stored]
    return math.inf if stored == "inf" else stored

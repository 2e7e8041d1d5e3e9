"""The fine-tuning recipe: what a run on tables, texts or images does where the user says nothing."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import onnx_ir as ir

from ortclip.errors import Error
from ortclip.fit.trainer import RuntimeOptions
from ortclip.frontends.source import Source
from ortclip.optim.groups import Group
from ortclip.optim.optimizers import Adam, AdamW, Muon
from ortclip.runtime.providers import candidates
from ortclip.transforms.settings import Settings

SCHEDULE = {"decay": "linear", "warmup": 0.1}
# The body's rate falls with the root of the model's size, through 1e-4 for MiniLM and 4.5e-5 for BERT.
_RATE_OF_ONE_WEIGHT = 0.475
_LOWEST_RATE, _HIGHEST_RATE = 1e-5, 3e-3
_HEAD_RATE = 1e-3
_ADAPTERS_OVER_BODY = 10
# A model below this size is cheap to train, and seldom pretrained.
_SMALL = 1_000_000
_LEAST_EPOCHS = 3


def with_schedule(options: Mapping[str, Any]) -> dict[str, Any]:
    """A table changes only the settings that it names."""
    schedule = options.get("schedule", {})
    if isinstance(schedule, Mapping):
        schedule = SCHEDULE | dict(schedule)
    return {"no_decay": True, **options, "schedule": schedule}


def with_precision(source: Source, settings: Settings, runtime: RuntimeOptions) -> Settings:
    """Bfloat16 for a float32 model, if the device that will train it is faster so. It needs no loss scale."""
    if settings.precision != "fp32" or settings.target is not None:
        return settings
    for backend in candidates(runtime.provider, runtime.device_id, runtime.capture):
        with suppress(Error):  # the trainer will pass over this one too, and say why
            if not backend.has_fast_bfloat16(runtime.fused):
                break
            source.notes.append(
                f"Recipe: bfloat16, since {backend.name} has instructions for it. --precision fp32 turns it off."
            )
            return replace(settings, precision="bf16")
    return settings


class Pace(NamedTuple):
    """Parameters whose units are `factor` times the usual."""

    names: list[str]
    factor: float


def with_rates(source: Source, settings: Settings, options: Mapping[str, Any], pace: Pace | None) -> Settings:
    """A rate of the user's stands for all."""
    has_rate = rate_in(options.get("optimizer")) is not None
    if not has_rate and "optimizer" not in source.defaults and takes_adams_steps(settings):
        settings = _with_usual_rates(source, settings)
    if pace is None or pace.factor == 1:
        return settings
    own = next((group for group in settings.groups if set(group.params) == set(pace.names)), Group(pace.names))
    usual = own.applied_to(settings.optimizer).hyperparameters()
    scaled = {"lr": usual["lr"] * pace.factor} | {name: usual[name] / pace.factor for name in ("eps", "weight_decay")}
    return replace(settings, groups=(*(x for x in settings.groups if x is not own), Group(pace.names, **scaled)))


def rate_in(optimizer: Any) -> Any:
    """Of an optimizer, its table or its name. None if it has none of its own."""
    return optimizer.get("lr") if isinstance(optimizer, Mapping) else getattr(optimizer, "lr", None)


def has_made(group: Any) -> bool:
    """Whether a recorded group is as `with_rates` makes them: whole names of added layers, or of a rescaled one."""
    names = group.get("params", ()) if isinstance(group, dict) else ()
    if len(names) < 2 or any(mark in name for name in names for mark in "*?"):
        return False
    is_added = all(name.startswith(("head.", "new_head.")) or ".lora_" in name for name in names)
    return bool(
        group.keys() == {"params", "lr", "eps", "weight_decay"} or (group.keys() == {"params", "lr"} and is_added)
    )


def takes_adams_steps(settings: Settings) -> bool:
    """The recipe's rates suit those. Muon's are scaled to match."""
    return type(settings.optimizer) in (Adam, AdamW, Muon)


def _with_usual_rates(source: Source, settings: Settings) -> Settings:
    size = weight_count(source.model)
    body = float(f"{min(max(_RATE_OF_ONE_WEIGHT / math.sqrt(size + 1), _LOWEST_RATE), _HIGHEST_RATE):.1e}")
    adapters = [name for name in source.added if ".lora_" in name]
    rates = {
        "the adapters": (adapters, float(f"{min(_ADAPTERS_OVER_BODY * body, _HIGHEST_RATE):.1e}")),
        "the head": ([name for name in source.added if name not in adapters], max(_HEAD_RATE, body)),
    }
    rates = {part: (names, rate) for part, (names, rate) in rates.items() if names}
    if not adapters or settings.train:
        rates = {"the body": ([], body), **rates}
    (_, main), *others = rates.values()
    groups = [Group(names, lr=rate) for names, rate in others if rate != main and is_untouched(names, settings)]
    kept = {main, *(group.settings["lr"] for group in groups)}
    told = ", ".join(f"{rate:g} for {part}" for part, (_, rate) in rates.items() if rate in kept)
    source.notes.append(f"Recipe: for a model of {size:,} weights, the learning rate is {told}. --lr replaces them.")
    return replace(settings, optimizer=replace(settings.optimizer, lr=main), groups=(*settings.groups, *groups))


def usual_epochs(batches: int, weights: int) -> int:
    """More than three where those would be too few updates to learn anything."""
    updates, most = (2000, 200) if weights < _SMALL else (100, 10)
    return min(max(math.ceil(updates / batches), _LEAST_EPOCHS), most)


def weight_count(model: ir.Model) -> int:
    return sum(value.const_value.size for value in model.graph.initializers.values() if value.const_value is not None)


def is_untouched(names: Sequence[str], settings: Settings) -> bool:
    """Whether the user has neither frozen any of it, nor put any in a group."""
    theirs = [*settings.freeze, *(pattern for own in settings.groups for pattern in own.params)]
    return not any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in theirs)

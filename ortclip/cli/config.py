"""Turns a TOML file and command-line flags into the options of `transform`. Flags win."""

import codecs
import math
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortclip.errors import Error, first_line
from ortclip.files import existing_file

# Flags that set a key of a table, by table, as flag: key.
_TABLES = {
    "optimizer": {"optimizer": "name"}
    | {
        name: name
        for name in (
            *("lr", "betas", "eps", "weight_decay", "amsgrad", "bias_correction", "decay_order", "l2"),
            *("grad_averaging", "step_bounds", "trust_ratio", "ratio_bounds", "weight_norm_bounds"),
            *("momentum", "dampening", "nesterov", "ns_steps", "adjust_lr"),
        )
    },
    "loss_scale": {"scale_init": "init", "scale_floor": "floor", "scale_ceiling": "ceiling"}
    | {name: name for name in ("growth_interval", "growth_factor", "backoff_factor", "hysteresis")},
    "schedule": {"schedule": "decay", "warmup": "warmup", "total": "total", "lr_end": "end", "power": "power"},
    "lora": {"lora": "targets"} | {f"lora_{name}": name for name in ("rank", "alpha", "dropout", "seed", "start")},
    "head": {"head": "classes"}
    | {f"head_{name}": name for name in ("on", "pooling", "mask", "axis", "features", "seed")},
    "loss": {"loss": "name", "loss_output": "output"}
    | {
        name: name
        for name in ("labels", "class_axis", "label_smoothing", "class_weights", "pos_weight", "delta", "temperature")
    }
    | {name: name for name in ("ignore_index", "blank", "lengths", "label_lengths", "zero_infinity")}
    | {"exclusive": "exclusive", "smooth": "smooth", "loss_reads": "reads", "loss_pooling": "pooling"},
}
# Flags whose text is a number, a truth value, a word such as "none", or several numbers with commas.
_LITERALS = (
    *("max_norm", "loss_scale", "trust_ratio", "betas", "step_bounds", "ratio_bounds", "weight_norm_bounds"),
    *("class_weights", "pos_weight"),
)


def read_config(path: Path) -> dict[str, Any]:
    try:
        data = existing_file(path).read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes files
        options = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"{path}: is not valid TOML in UTF-8: {first_line(error)}.") from error
    for name in ("weights", "checkpoint"):
        if isinstance(options.get(name), str):
            options[name] = path.parent / options[name]
    if isinstance(lora := options.get("lora"), dict) and isinstance(lora.get("start"), str):
        lora["start"] = path.parent / lora["start"]
    return options


def merged_options(config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    options = {} if config is None else read_config(config)
    given = {name: value for name, value in flags.items() if value not in (None, (), [])}
    given |= {name: _literal(given[name]) for name in _LITERALS if name in given}
    if "loss_scale" in given:
        scale = given.pop("loss_scale")
        if scale != "dynamic" or not isinstance(options.get("loss_scale"), Mapping):
            options["loss_scale"] = scale
    for table, keys in _TABLES.items():
        if entries := {key: given.pop(flag) for flag, key in keys.items() if flag in given}:
            options[table] = _as_table(table, options.get(table), entries) | entries
    if "group" in given:
        given["groups"] = [_group(text) for text in given.pop("group")]
    if "gradient" in given:
        given["gradients"] = dict(_assignment("--gradient", text) for text in given.pop("gradient"))
    if "shape" in given:
        earlier = options["shapes"] if isinstance(options.get("shapes"), Mapping) else {}
        given["shapes"] = {**earlier, **dict(map(_shape, given.pop("shape")))}
    return options | given


def as_before(given: Mapping[str, Any], recorded: Any) -> dict[str, Any]:
    """The options of a resumed run: those that are `given`, and for all others what its checkpoint `recorded`."""
    earlier = {name: _with_infinities(value) for name, value in recorded.items()} if isinstance(recorded, dict) else {}
    old, new = earlier.get("optimizer"), given.get("optimizer", {})
    new = {"name": new} if isinstance(new, str) else new
    if (
        isinstance(old, dict)
        and isinstance(new, Mapping)
        and str(new.get("name", old.get("name"))).lower() == old.get("name")
    ):
        return {**earlier, **given, "optimizer": {**old, **new}}
    return {**earlier, **given}


def _with_infinities(stored: Any) -> Any:
    """JSON has them only as text."""
    if isinstance(stored, dict):
        return {key: _with_infinities(value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [_with_infinities(value) for value in stored]
    return math.inf if stored == "inf" else stored


def _as_table(table: str, value: Any, entries: Mapping[str, Any]) -> dict[str, Any]:
    if table in ("lora", "head") and not isinstance(value, Mapping | None):
        return {_TABLES[table][table]: value}
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str) and table in ("optimizer", "loss"):
        return {"name": value}
    if value is None or value == "dynamic" or (table, value) == ("schedule", "none") or "name" in entries:
        return {}
    raise Error(f"{table} is {value!r}, so its setting {next(iter(entries))!r} does not apply.")


def _literal(text: str) -> Any:
    if "," in text:
        return [_literal(part.strip()) for part in text.strip("[]()").split(",")]
    try:
        return float(text)
    except ValueError:
        return {"true": True, "false": False}.get(text.lower(), text.lower())


def _assignment(flag: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals and value):
        raise Error(f"{flag}: expected NAME=VALUE, not {text!r}.")
    return name, value


def _shape(text: str) -> tuple[str, int | list[int]]:
    name, value = _assignment("--shape", text)
    try:
        sizes = [int(size) for size in value.strip("[]()").replace("x", ",").split(",")]
    except ValueError as error:
        raise Error(f"--shape: expected NAME=SIZE or INPUT=SIZE,SIZE,..., not {text!r}.") from error
    return name, sizes if len(sizes) > 1 else sizes[0]


def _group(text: str) -> dict[str, Any]:
    words = text.split()
    settings = dict(_assignment("--group", word) for word in words if "=" in word)
    return {"params": [word for word in words if "=" not in word]} | {
        name.replace("-", "_"): int(value)
        if name.replace("-", "_") == "ns_steps" and value.isdecimal()
        else _literal(value)
        for name, value in settings.items()
    }

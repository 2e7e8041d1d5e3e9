"""Adapters as PEFT saves them: a folder with a configuration and the factors, by the names of PyTorch's modules."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ortclip.errors import Error, first_line, listing
from ortclip.files import Array, PathLike, as_path, existing_file
from ortclip.tensor_files import read_tensors, write_tensors

CONFIG, FACTORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_KEY = re.compile(rf"(?:{re.escape(_PREFIX)})?(.+)\.lora_([AB])\.weight")
# PEFT saves a copy of an adapted embedding or output layer, trained or not.
_COPY_OF_BASE = ".base_layer.weight"
# These start from a changed base model.
_CHANGING_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga")
# These make the same tensors mean something else.
_VARIANTS = ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens", "target_parameters")


@dataclass(frozen=True)
class Factors:
    a: Array
    b: Array
    scale: float
    # The weight that they were trained on, if the folder has a copy.
    base: Array | None = None


class _Config(msgspec.Struct):
    peft_type: str
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True


def files_in(folder: PathLike) -> list[Path]:
    """The path of either file stands for their folder."""
    path = as_path(folder)
    return [(path.parent if path.name in (CONFIG, FACTORS) else path) / name for name in (CONFIG, FACTORS)]


def read_peft(folder: PathLike) -> dict[str, Factors]:
    """By module."""
    config_file, factors_file = files_in(folder)
    config, (tensors, _) = _read_config(existing_file(config_file)), read_tensors(factors_file)
    keys = {name: _KEY.fullmatch(name) for name in tensors if not name.endswith(_COPY_OF_BASE)}
    if (others := [name for name, key in keys.items() if key is None]) or not keys:
        what = f"also holds {listing(others)}" if others else "is empty"
        raise Error(f"{factors_file}: {what}. Only the two factors of linear layers can be taken over.")
    halves = {key.groups(): tensors[name].astype(np.float32) for name, key in keys.items() if key}
    copies = {name.removeprefix(_PREFIX).removesuffix(_COPY_OF_BASE): tensors[name] for name in tensors.keys() - keys}
    found = {}
    for module in dict.fromkeys(module for module, _ in halves):
        a, b = halves.get((module, "A")), halves.get((module, "B"))
        if a is None or b is None or a.ndim != 2 or b.ndim != 2 or not 0 < len(a) == b.shape[1]:
            raise Error(f"{factors_file}: {module!r} has no pair of matrices of one rank.")
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise Error(f"{factors_file}: the adapter of {module!r} holds NaN or inf.")
        scale = _alpha(config, module) / len(a) ** (0.5 if config.use_rslora else 1)
        found[module] = Factors(a, b, scale, copies.pop(module, None))
    if copies:
        raise Error(f"{factors_file}: also holds the weights of {listing(copies)}, which cannot be taken over.")
    return found


def _read_config(path: Path) -> _Config:
    try:
        table = json.loads(path.read_bytes())
        config = msgspec.convert(table, _Config)
        for pattern in config.alpha_pattern or ():
            re.compile(pattern)
    except (OSError, ValueError, re.error, msgspec.ValidationError) as error:
        raise Error(f"{path}: is not PEFT's configuration of an adapter ({first_line(error)}).") from error
    if not all(0 < alpha < np.inf for alpha in (config.lora_alpha, *(config.alpha_pattern or {}).values())):
        raise Error(f"{path}: lora_alpha, and each value of alpha_pattern, must be a positive number.")
    unfit = [name for name in _VARIANTS if table.get(name)]
    unfit += ["peft_type"] if config.peft_type != "LORA" else []
    unfit += ["init_lora_weights"] if str(config.init_lora_weights).lower().startswith(_CHANGING_THE_BASE) else []
    if unfit:
        raise Error(
            f"{path}: with {unfit[0]} = {table[unfit[0]]!r} this is no plain LoRA of the base model. "
            "Merge it into its model with PEFT, and export that to ONNX."
        )
    return config


def _alpha(config: _Config, module: str) -> float:
    patterns = (config.alpha_pattern or {}).items()
    return next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), config.lora_alpha)


def write_peft(folder: Path, adapters: Mapping[str, Factors], **settings: Any) -> None:
    ranks = {module: len(factors.a) for module, factors in adapters.items()}
    alphas = {module: factors.scale * ranks[module] for module, factors in adapters.items()}
    [(rank, _)], [(alpha, _)] = (Counter(table.values()).most_common(1) for table in (ranks, alphas))
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
        "target_modules": list(adapters),
        "inference_mode": True,
        **settings,
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    tensors = {
        f"{_PREFIX}{module}.lora_{letter}.weight": array
        for module, factors in adapters.items()
        for letter, array in (("A", factors.a), ("B", factors.b))
    }
    write_tensors(folder / FACTORS, tensors, {"format": "pt"})

"""PyTorch modules and optimizers that run in ONNX Runtime. docs/pytorch.md describes them."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from ortclip.errors import Error
from ortclip.graph.gc_pause import without_collecting

if TYPE_CHECKING:
    from ortclip.torch.module.backend import backend
    from ortclip.torch.module.debug import DebugOptions, LogLevel
    from ortclip.torch.module.wrapper import ORTModule
    from ortclip.torch.optimizers import Adam, AdamW, Lamb
    from ortclip.torch.whole_step.transform import transform
    from ortclip.torch.whole_step.weights import copy_weights

__all__ = ["Adam", "AdamW", "DebugOptions", "Lamb", "LogLevel", "ORTModule", "backend", "copy_weights", "transform"]

# Imported on first use: the optimizers and data parallelism need no exporter.
_HOMES = {
    "module.backend": ["backend"],
    "module.debug": ["DebugOptions", "LogLevel"],
    "module.wrapper": ["ORTModule"],
    "optimizers": ["Adam", "AdamW", "Lamb"],
    "whole_step.transform": ["transform"],
    "whole_step.weights": ["copy_weights"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            if importlib.util.find_spec("torch") is None:
                raise Error(f"ortclip.torch.{name} needs PyTorch. Install it with `pip install torch`.")
            try:
                with without_collecting():
                    return getattr(importlib.import_module(f"ortclip.torch.{home}"), name)
            except (ImportError, AttributeError) as error:
                if reason := importlib.import_module("ortclip.torch.versions").why_unsupported():
                    raise Error(reason) from error
                raise
    raise AttributeError(f"module 'ortclip.torch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)

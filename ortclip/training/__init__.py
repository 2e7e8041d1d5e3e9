"""The names of `onnxruntime.training`, on stock ONNX Runtime. docs/migration.md says what differs."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """Imports on first use, since only `ORTModule` and `optim` need PyTorch."""
    if name == "ORTModule":
        return importlib.import_module(f"{__name__}.ortmodule").ORTModule
    if name in ("api", "artifacts", "onnxblock", "optim", "ortmodule"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

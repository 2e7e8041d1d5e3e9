"""`onnxruntime.training.ortmodule`."""

from ortclip.torch import DebugOptions, LogLevel, ORTModule

__all__ = ["DebugOptions", "LogLevel", "ORTModule"]

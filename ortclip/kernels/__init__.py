"""Compiled custom operators that stand in for a step's heaviest functions."""

from ortclip.kernels.fuse import fuse
from ortclip.kernels.library import MISSING, cpu_library

__all__ = ["MISSING", "cpu_library", "fuse"]

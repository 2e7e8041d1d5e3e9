"""Compiled custom operators that stand in for a step's heaviest functions."""

from ortclip.backends.cpu.fuse import fuse, fuse_passes
from ortclip.backends.cpu.library import MISSING, cpu_library

__all__ = ["MISSING", "cpu_library", "fuse", "fuse_passes"]

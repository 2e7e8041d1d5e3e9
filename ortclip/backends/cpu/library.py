"""Finds the kernels that `pip install` compiled, in the best build that this processor can run."""

import ctypes
import functools
import importlib.util
import os
import platform

from ortclip.backends.cpu.instruction_sets import instruction_sets
from ortclip.errors import Error, listing

# RANK in src/kernel.h.
MOST_AXES = 8
MISSING = "The fused kernels are not built for this system, so steps are slower. Install ortclip again."
BUILDS = instruction_sets(platform.machine().lower())


@functools.cache
def instruction_set() -> str | None:
    """None if there are no kernels. ORTCLIP_INSTRUCTION_SET may ask for a lesser one."""
    if (baseline := _build(next(iter(BUILDS)))) is None:
        return None
    usable = list(BUILDS)[: baseline.best_instruction_set() + 1]
    if (name := os.environ.get("ORTCLIP_INSTRUCTION_SET") or usable[-1]) not in usable:
        raise Error(f"ORTCLIP_INSTRUCTION_SET is {name!r}, and this processor has only {listing(usable)}.")
    return name


def cpu_library() -> ctypes.CDLL | None:
    return None if (name := instruction_set()) is None else _build(name)


@functools.cache
def _build(name: str) -> ctypes.CDLL | None:
    """The cache holds it open: the runtime would unload it with the first session that ends."""
    spec = importlib.util.find_spec(f"ortclip.backends.cpu._{name}")
    try:
        return ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:  # built for another system
        return None

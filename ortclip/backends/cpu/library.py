"""Finds the library that `pip install` compiled."""

import ctypes
import functools
import importlib.util

# RANK in src/kernel.h.
MOST_AXES = 8
MISSING = "The fused kernels are not built, so the optimizer is slower. Install a C compiler, then ortclip again."


@functools.cache
def cpu_library() -> ctypes.CDLL | None:
    """The cache holds it open: the runtime would unload it with the first session that ends."""
    spec = importlib.util.find_spec("ortclip.backends.cpu._cpu")
    try:
        return ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:  # built for another system
        return None

"""The optimizer's kernels for CUDA and HIP. They are experimental: they have not run on a GPU yet.

They are compiled when first asked for, so that installing stays quick, needs no toolkit, and suits the GPU at hand.
"""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortclip.backends.cpu.fuse import _kernels_by_body
from ortclip.errors import Error, first_line
from ortclip.graph.functions import fingerprint

SOURCES = Path(__file__).parents[1] / "cpu/src"
UNITS = ("kernel.c", "register.c", "optimizer.cu")
KERNELS = ("SumOfSquares", "Adam", "Lamb")
# By provider. Without contraction, the arithmetic is that of the CPU kernels.
COMPILERS = {
    "cuda": ("nvcc", "--fmad=false", "-arch=all-major", "-Xcompiler=-fPIC,-fvisibility=hidden"),
    "rocm": ("hipcc", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden"),
}
_RUNTIME_NAMES = {"cuda": "CUDAExecutionProvider", "rocm": "ROCMExecutionProvider"}


@functools.cache
def library(provider: str) -> ctypes.CDLL:
    """The cache holds it open: the runtime would unload it with the first session that ends."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ortclip")
    try:
        return ctypes.CDLL(str(build(provider, folder)))
    except OSError as error:
        raise Error(f"The fused kernels for {provider} cannot be kept in {folder}: {first_line(error)}") from error


def build(provider: str, folder: Path) -> Path:
    """Compiles the library, unless the folder has one from the same sources and compiler."""
    name, *flags = COMPILERS[provider]
    if (compiler := shutil.which(name)) is None:
        raise Error(f"The fused kernels for {provider} need {name} on the PATH. Without fused=True none is needed.")
    command = [compiler, *flags, "-O3", "-shared", f'-DGPU_PROVIDER="{_RUNTIME_NAMES[provider]}"']
    inputs = [*(SOURCES / unit for unit in UNITS), *sorted(SOURCES.glob("*.h"))]
    mark = repr((command, os.stat(compiler).st_mtime, [path.read_bytes() for path in inputs]))
    result = folder / f"{provider}-{hashlib.sha256(mark.encode()).hexdigest()[:16]}.so"
    if not result.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # several ranks may build at once
            built = Path(scratch, result.name)
            command += [*map(str, inputs[: len(UNITS)]), "-o", str(built)]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                raise Error(f"{name} could not compile the fused kernels: {done.stderr.strip()[:1000]}")
            built.replace(result)
    return result


@contextmanager
def kernels_set_aside(model: ir.Model) -> Iterator[None]:
    """Hides the functions that have a GPU kernel from a target's rewrites. Afterwards they are the only ones left."""
    kept = {key: f for key, f in model.functions.items() if _kernels_by_body().get(fingerprint(f)) in KERNELS}
    for key in kept:
        del model.functions[key]
    yield
    passes.InlinePass()(model)
    model.functions.clear()
    model.functions.update(kept)

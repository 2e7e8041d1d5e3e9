"""Compiles kernels with Triton, for a GPU that need not be there. All that it makes is kept in Triton's cache."""

import functools
import hashlib
import importlib.util
import re
import subprocess
from dataclasses import dataclass
from typing import Any, Literal

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.cache import get_cache_manager

from ortclip.backends.gpu.codegen import TritonKernel
from ortclip.errors import Error, first_line


@dataclass(frozen=True)
class Target:
    vendor: Literal["cuda", "hip"]
    # 90 for sm_90, or "gfx942".
    architecture: int | str

    @property
    def warp_size(self) -> int:
        return 64 if str(self.architecture).startswith("gfx9") else 32


@dataclass(frozen=True)
class Binary:
    image: bytes
    threads: int
    shared_bytes: int
    # Whether values that did not fit the registers go through memory.
    spills: bool
    assembly: str
    # Names its folder in the cache.
    key: str


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def choose_assembler(target: Target, driver_version: int) -> None:
    """NVIDIA's driver loads nothing from a later major version's ptxas. Triton brings two, and picks by the GPU."""
    tools, (major, minor) = triton.knobs.nvidia, divmod(driver_version // 10, 100)

    def is_too_new() -> bool:
        return int(get_ptxas(target.architecture).version.partition(".")[0]) > major

    if is_too_new():
        tools.ptxas_blackwell = tools.ptxas.path  # for the whole process, which could not use the other anyway
    if is_too_new():
        raise Error(
            f"the driver is for CUDA {major}.{minor}, and cannot load what Triton's ptxas of CUDA "
            f"{get_ptxas(target.architecture).version} writes. Update the driver"
        )


def function_of(kernel: TritonKernel) -> Any:
    """Triton reads a function's source from its file."""
    cache, name = get_cache_manager(digest(kernel.source)), f"{kernel.name}.py"
    spec = importlib.util.spec_from_file_location(kernel.name, cache.put(kernel.source.encode(), name))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, kernel.name)


@functools.cache
def compiled(kernel: TritonKernel, target: Target) -> Binary:
    function = function_of(kernel)
    source = triton.compiler.ASTSource(
        function,
        {name: kind for name, (kind, _) in zip(function.arg_names, kernel.signature, strict=True)},
        attrs={(index,): [["tt.divisibility", 16]] for index, (_, aligned) in enumerate(kernel.signature) if aligned},
    )
    # Without contraction, each operator rounds as in the step's file.
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": False}
    try:
        result = triton.compile(source, GPUTarget(target.vendor, target.architecture, target.warp_size), options)
    except Exception as error:  # Triton's share no base
        raise Error(f"Triton could not compile it: {first_line(error.__cause__ or error)}") from error
    if any(getattr(result.metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile")):
        raise Error("it needs scratch memory from Triton's own launcher")
    assembly = result.asm["ptx" if target.vendor == "cuda" else "amdgcn"]
    usage = _resource_usage(result.metadata_group[f"{kernel.name}.cubin"]) if target.vendor == "cuda" else assembly
    spills = re.search(r"(STACK:|\.vgpr_spill_count: *)[1-9]", usage) is not None
    threads = result.metadata.num_warps * target.warp_size
    return Binary(result.kernel, threads, result.metadata.shared, spills, assembly, result.hash)


def _resource_usage(cubin: str) -> str:
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout

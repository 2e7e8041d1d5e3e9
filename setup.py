"""Builds the CPU's kernels and the GPU's launcher. Everything else is in pyproject.toml.

The compiler is Zig's, a build requirement, unless CC names another. ORTCLIP_PLATFORM builds for another system.
"""

import importlib.util
import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Zig's target for each platform tag of a wheel.
TARGETS = {
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "win_amd64": "x86_64-windows-gnu",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
}
OTHER = os.environ.get("ORTCLIP_PLATFORM")
PLATFORM = OTHER or sysconfig.get_platform().replace("universal2", os.uname().machine if os.name == "posix" else "")
SOURCES = Path("ortclip/backends/cpu/src")
# No fast-math: overflow detection needs inf and NaN. No contraction: the update then has the same bits everywhere.
FLAGS = ["-std=c11", "-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fopenmp-simd"]
LINKING = ["-shared", "-fPIC", "-fvisibility=hidden", f"-I{SOURCES}"]


def compiler():
    zig = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-g0"]
    if OTHER:
        return [*zig, "-target", TARGETS[OTHER]]
    if "CC" in os.environ or not importlib.util.find_spec("ziglang"):  # a build without isolation may lack it
        return shlex.split(os.environ.get("CC", "cc"), posix=os.name == "posix")
    return zig


class BuildKernels(build_ext):
    """The results are libraries for ONNX Runtime to load, not Python modules, so they need nothing of Python's."""

    def get_ext_filename(self, name):
        return os.path.join(*name.split(".")) + (".pyd" if PLATFORM.startswith("win") else ".abi3.so")

    def build_extensions(self):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self.build_extension, self.extensions))

    def build_extension(self, extension):
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        built = Path(self.build_temp, Path(self.get_ext_filename(extension.name)).name)  # linkers leave more beside it
        flags = [*FLAGS, *LINKING, *extension.extra_compile_args]
        subprocess.run([*compiler(), *flags, *extension.sources, "-lm", "-o", built], check=True)
        (library := Path(self.get_ext_fullpath(extension.name))).parent.mkdir(parents=True, exist_ok=True)
        built.replace(library)


def library(name, sources, flags=()):
    return Extension(name, sorted(path.as_posix() for path in sources), extra_compile_args=list(flags))


builds = runpy.run_path("ortclip/backends/cpu/instruction_sets.py")["instruction_sets"](PLATFORM)
kernels = [library(f"ortclip.backends.cpu._{name}", SOURCES.glob("*.c"), flags) for name, (_, flags) in builds.items()]
launcher = [Path("ortclip/backends/gpu/src/launch.c"), SOURCES / "kernel.c", SOURCES / "register.c"]
setup(
    ext_modules=[*kernels, library("ortclip.backends.gpu._launch", launcher)],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311", **({"plat_name": OTHER} if OTHER else {})}},
)

"""Builds the CPU's kernels and the GPU's launcher. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("ortclip/backends/cpu/src")
# No fast-math: overflow detection needs inf and NaN. No contraction: the update then has the same bits everywhere.
FLAGS = ["-std=c11", "-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fopenmp-simd"]


class BuildKernels(build_ext):
    """The result is a library for ONNX Runtime to load, not a Python module."""

    def get_export_symbols(self, extension):
        return []

    def build_extension(self, extension):
        if self.compiler.compiler_type != "msvc":
            extension.extra_compile_args, extension.libraries = [*FLAGS, "-fvisibility=hidden"], ["m"]
        super().build_extension(extension)


def library(name, sources):
    return Extension(
        name,
        sources=sorted(path.as_posix() for path in sources),
        include_dirs=[SOURCES.as_posix()],
        depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
        optional=True,  # without a compiler, steps run on their portable bodies
        py_limited_api=True,
    )


launcher = [Path("ortclip/backends/gpu/src/launch.c"), SOURCES / "kernel.c", SOURCES / "register.c"]
setup(
    ext_modules=[
        library("ortclip.backends.cpu._cpu", SOURCES.glob("*.c")),
        library("ortclip.backends.gpu._launch", launcher),
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

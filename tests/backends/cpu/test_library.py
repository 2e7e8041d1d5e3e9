"""Each processor gets the widest build of the kernels that it can run."""

import os
import platform
import subprocess
import sys

import pytest
from numpy._core._multiarray_umath import __cpu_features__ as features

from ortclip.backends.cpu.library import BUILDS, cpu_library, instruction_set
from tests.support import ROOT

on_x86 = pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="other systems have one build"
)


@on_x86
@pytest.mark.skipif("ORTCLIP_INSTRUCTION_SET" in os.environ, reason="another build was asked for")
def test_the_build_is_the_widest_that_numpy_finds_the_instructions_for():
    expected = "avx512" if features["AVX512_SKX"] else "avx2" if features["AVX2"] and features["FMA3"] else "sse2"
    assert instruction_set().removesuffix("_bf16") == expected
    if sys.platform == "linux":
        with open("/proc/cpuinfo") as file:
            assert bool(cpu_library().multiplies_bfloat16()) == ("avx512_bf16" in file.read())


def test_an_unknown_instruction_set_is_refused():
    environment = os.environ | {"ORTCLIP_INSTRUCTION_SET": "mmx"}
    done = subprocess.run([sys.executable, "-m", "ortclip", "doctor"], env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "this processor has only" in done.stderr


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("name", ["sse2", "avx2"])
def test_every_kernel_in_the_narrower_builds(name):
    if list(BUILDS).index(name) >= list(BUILDS).index(instruction_set()):
        pytest.skip("the other tests run this build, or the processor cannot")
    command, environment = (
        [sys.executable, "-m", "pytest", "-qx", "tests/backends/cpu"],
        {"ORTCLIP_INSTRUCTION_SET": name},
    )
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]

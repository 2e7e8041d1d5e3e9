"""The CUDA kernels: their logic on the host's threads, their compilation, and all of it on a GPU if there is one."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ortclip
from ortclip.backends.cpu import fuse
from ortclip.backends.gpu import nvcc as gpu
from ortclip.backends.rewrites import adapt
from ortclip.runtime.providers import installed
from tests.support import ROOT, Stages, cli, mlp, normal

# More tensors than one launch takes, an empty one, and several chunks with a ragged end.
SHAPES = [(), (0, 3), (5, 2**14 + 1), *((size,) for size in range(1, 50))]


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    library = tmp_path_factory.mktemp("kernels") / "on_host.so"
    shim = ["-std=c++20", "-include", Path(__file__).with_name("gpu_on_host.h"), "-x", "c++"]
    for unit in gpu.UNITS:
        command = ["gcc", "-c", "-fPIC", "-ffp-contract=off", '-DGPU_PROVIDER="CPUExecutionProvider"']
        subprocess.run([*command, *shim * unit.endswith(".cu"), gpu.SOURCES / unit], cwd=library.parent, check=True)
    subprocess.run(["g++", "-shared", "-pthread", *library.parent.glob("*.o"), "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
@pytest.mark.parametrize("optimizer", [ortclip.AdamW(l2=0.01), ortclip.Lamb()], ids=["adamw", "lamb"])
def test_the_source_gives_the_portable_numbers_on_the_host(on_host, optimizer, monkeypatch):
    weights = {f"w{index}": normal(*shape, seed=index) for index, shape in enumerate(SHAPES)}
    monkeypatch.setattr("ortclip.backends.cpu.cpu_library", lambda: on_host)
    monkeypatch.setattr("ortclip.backends.cpu.fuse_passes", lambda *_: True)  # a GPU has the update's kernels alone
    fused, portable = (Stages(weights, fused=choice, optimizer=optimizer) for choice in (True, False))
    assert fused.trainer.fused
    for seed, poison in enumerate([0, np.inf, 0]):
        gradients = {name: normal(*w.shape, seed=100 + seed) for name, w in weights.items()}
        gradients["w2"][-1, -1] += poison
        actual, expected = fused.step(**gradients), portable.step(**gradients)
        assert actual.skipped == expected.skipped == bool(poison)
        assert actual.grad_norm == pytest.approx(expected.grad_norm, rel=1e-6)
        state = fused.trainer.state()
        for key, array in portable.trainer.state().items():
            np.testing.assert_allclose(state[key], array, rtol=1e-5, atol=1e-9, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("provider", gpu.COMPILERS)
def test_they_compile(provider, tmp_path):
    if not shutil.which(compiler := gpu.COMPILERS[provider][0]):
        pytest.skip(f"{compiler} is not on the PATH")
    assert ctypes.CDLL(str(gpu.build(provider, tmp_path))).RegisterCustomOps


@pytest.mark.parametrize("target", gpu.COMPILERS)
def test_a_target_leaves_the_kernels_their_functions(target):
    model = ortclip.transform(mlp(), optimizer="lamb", precision="bf16").model
    with gpu.kernels_set_aside(model):
        adapt(model, target)
    assert fuse(model, kernels=True)
    assert sorted(node.op_type for node in model.graph if node.domain) == ["Lamb", "SumOfSquares"]


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ortclip.Error, match="need nvcc on the PATH"):
        gpu.build("cuda", tmp_path)


@pytest.fixture
def provider():
    if (best := installed()[0]).device == "cpu":
        pytest.skip("this ONNX Runtime has no GPU provider")
    if not any(map(shutil.which, ("nvidia-smi", "rocminfo"))):
        pytest.skip("there is no GPU driver")
    return best.name


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), ("--capture",), ("--fused",), ("--fused", "--capture")], ids=str)
def test_the_examples_train_on_the_gpu(provider, flags):
    if ("--capture" in flags and provider != "cuda") or ("--fused" in flags and provider not in gpu.COMPILERS):
        pytest.skip(f"{provider} does not have this")
    done = cli("doctor", "--provider", provider, *flags)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.gpu
def test_the_kernels_on_the_gpu(provider):
    if provider not in gpu.COMPILERS:
        pytest.skip(f"{provider} has no fused kernels")
    subprocess.run([sys.executable, ROOT / "tools/gpu_kernels.py", "--provider", provider], check=True)


@pytest.mark.slow
def test_the_gpu_check_itself_works():
    command = [sys.executable, ROOT / "tools/gpu_kernels.py", "--provider", "cpu", "--layers", "1", "--width", "32"]
    assert "PyTorch" in subprocess.run(command, check=True, capture_output=True, text=True).stdout

import importlib.util
import os
import signal
from unittest import mock

import onnx
import onnxruntime
import pytest

from ortclip.cli import main
from tests.support import mlp


def has_gpu():
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return False
    import torch

    return torch.cuda.is_available()


# A shell's background job ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton decides as it is imported whether its language is interpreted, and PyTorch may import it first.
if importlib.util.find_spec("triton") and not has_gpu():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        importlib.import_module("triton.language")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"cuda", "hardware"} & set(item.fixturenames):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture
def cuda(monkeypatch):
    """The provider "cuda" is the GPU if there is one, and else Triton's interpreter."""
    monkeypatch.setenv("ORTCLIP_TEST_PROVIDER", "cuda")
    if not has_gpu():
        monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def hardware():
    if not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def empty_kernel_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton"))):
        yield


@pytest.fixture(params=[False, True], ids=["portable", "fused"])
def fused(request):
    """Runs a test on the standard operators and on the compiled kernels, which must therefore be built."""
    return request.param


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, in a folder with a model, and returns (code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "model.onnx")

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["ortclip", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def record_property(record_property):
    """As text, because NumPy's numbers cannot be sent from one test process to another."""
    return lambda name, value: record_property(name, str(value))

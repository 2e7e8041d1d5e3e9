import onnx
import pytest

from ortclip.cli import main
from tests.support import mlp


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

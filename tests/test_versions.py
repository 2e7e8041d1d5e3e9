"""The core tests on the oldest runtime that pyproject.toml claims, and on the newest runtime with Python 3.13."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST = PROJECT["optional-dependencies"]["cpu"][0].replace(">=", "==")
# Those that need no PyTorch, and so no second copy of it.
CORE = [
    "tests/format/test_step.py",
    "tests/backends/cpu/test_multi_tensor.py",
    "tests/transforms/test_autocast.py",
    "tests/frontends/test_gradients.py",
    "tests/fit/test_endurance.py",
]


def run(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200, check=False)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    return result.stdout


def interpreter(version, folder):
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    # A version manager's shim is on PATH even for versions that it lacks.
    if (found := shutil.which(f"python{version}")) and not subprocess.run([found, "-V"], check=False).returncode:
        return found
    if not shutil.which("micromamba"):
        pytest.fail(f"This test needs python{version} or micromamba on PATH.")
    run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, "--channel", "conda-forge", f"python={version}")
    return folder / "bin" / "python"


@pytest.mark.parametrize(("version", "runtime"), [("3.11", OLDEST), ("3.13", "onnxruntime")])
def test_the_core_elsewhere(version, runtime, tmp_path, record_property):
    run(interpreter(version, tmp_path / "python"), "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-compile", *PROJECT["dependencies"], runtime, "pytest", "hypothesis")
    record_property("runtime", run(python, "-c", "import onnxruntime; print(onnxruntime.__version__)"))
    # The checkout's own kernels serve every Python and every runtime.
    packages = run(python, "-c", "import site; print(site.getsitepackages()[0])").strip()
    Path(packages, "ortclip.pth").write_text(str(ROOT))
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}"]
    if runtime == OLDEST:  # it ends at opset 21, and a step keeps a newer model's opset
        options += ["--deselect", "tests/format/test_step.py::test_export_keeps_inputs_outputs_and_opset[23]"]
    record_property("summary", run(python, "-m", "pytest", *options, *CORE).splitlines()[-1])

"""The package as users get it: installed, and run from another folder."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

TRAIN = """
import ortclip, numpy as np
trainer = ortclip.Trainer("digits_mlp.train.onnx")
batch = {"x": np.eye(10, 64), "labels": np.arange(10)}
first, *_, last = (trainer.step(batch).loss for _ in range(5))
ortclip.Trainer("digits_mlp.train.onnx")
print(ortclip.__file__, trainer.fused, last < first)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def checkout(tmp_path):
    """A git repository of the working tree, without anything built."""
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "ortclip", folder / "ortclip", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."],
    ):
        run("git", *command, cwd=folder)
    return folder


def trained_with(requirement, tmp_path, **environment):
    """Installs into a new environment that borrows the dependencies of this one."""
    home, work = tmp_path / "env", tmp_path / "work"
    venv.create(home, with_pip=True)
    run(home / "bin/pip", "install", "--no-deps", requirement, env=os.environ | environment)
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    work.mkdir()
    shutil.copy(ROOT / "graphs/digits_mlp.onnxtxt", work)
    run(home / "bin/ortclip", "transform", "digits_mlp.onnxtxt", cwd=work)
    done = run(home / "bin/python", "-c", TRAIN, cwd=work)
    location, fused, learned = done.stdout.split()
    assert location.startswith(str(home))
    assert learned == "True"
    return fused == "True", done.stderr


def test_from_a_git_url_with_nothing_but_git_on_the_path(checkout, tmp_path):
    (programs := tmp_path / "programs").mkdir()
    (programs / "git").symlink_to(shutil.which("git"))
    assert trained_with(f"git+{checkout.as_uri()}", tmp_path, PATH=str(programs)) == (True, "")


def test_a_failed_build_fails_the_installation(checkout, tmp_path):
    (checkout / "ortclip/backends/cpu/src/broken.c").write_text("#error this kernel does not compile\n")
    for source in checkout.glob("ortclip/backends/cpu/src/[!b]*.c"):
        source.write_text("")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, checkout]
    failed = subprocess.run(command, capture_output=True, text=True, check=False)
    assert failed.returncode and "this kernel does not compile" in failed.stderr


def test_without_its_kernels_it_says_once_that_it_is_slower(checkout):
    run(
        sys.executable,
        "-m",
        "ortclip",
        "transform",
        ROOT / "graphs/digits_mlp.onnxtxt",
        "-o",
        "digits_mlp.train.onnx",
        cwd=checkout,
    )
    done = run(sys.executable, "-c", TRAIN, cwd=checkout)
    assert done.stdout.split()[1:] == ["False", "True"] and done.stderr.count("slower") == 1


def test_transform_and_export_need_no_runtime(tmp_path):
    blocked = [sys.executable, "-c", "import sys; sys.modules['onnxruntime'] = None; import ortclip.__main__"]
    run(*blocked, "transform", ROOT / "graphs/digits_mlp.onnxtxt", "-o", "step.onnx", cwd=tmp_path)
    run(*blocked, "export", "step.onnx", cwd=tmp_path)
    code = "import sys; sys.modules['onnxruntime'] = None; import ortclip; ortclip.Trainer('step.onnx')"
    refused = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "pip install onnxruntime" in refused.stderr

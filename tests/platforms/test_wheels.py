"""The README's commands from a wheel, outside the checkout, with only the dependencies that a user gets."""

import csv
import json
import os
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

from ortclip.backends.cpu.library import instruction_set
from ortclip.data.model_files import find_model
from tests.platforms import systems
from tests.support import ROOT, mlp, mlp_batch, normal, parse
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

README = ROOT / "README.md"
SYSTEMS = {
    "cpu": lambda folder, wheels: systems.linux(folder, wheels, "cpu"),
    "data": lambda folder, wheels: systems.linux(folder, wheels, "cpu,data"),
    "lowest": lambda folder, wheels: systems.linux(folder, wheels, "cpu,data", systems.lowest_versions("cpu", "data")),
    "windows": systems.windows,
    "aarch64": systems.aarch64,
}
EMULATED = [pytest.param(name, marks=pytest.mark.emulated) for name in ("windows", "aarch64")]
everywhere = pytest.mark.parametrize("system", ["cpu", "lowest", *EMULATED], indirect=True)
with_data = pytest.mark.parametrize("system", ["data", "lowest", *EMULATED], indirect=True)
emulated = pytest.mark.parametrize("system", EMULATED, indirect=True)

LABEL_CELLS = """
import json, pathlib
from ortclip.data.options import DataOptions
from ortclip.data.table_files import open_table
table = open_table(next(pathlib.Path().glob("*.csv")), DataOptions())
print(json.dumps([cell for piece in table.column("label") for cell in piece.cells.to_pylist()]))
"""
# With these limits, a small model takes the ways of one with gigabytes.
SAVED_OVER_ITSELF = """
import numpy as np, ortclip
from ortclip.graph import external, io
external._LEAST_MAPPED_BYTES = io._MOST_INLINE_BYTES = 0
ortclip.transform("model.onnx", freeze=["w1"]).save("step.onnx")
for _ in range(2):
    step = ortclip.Step.load("step.onnx")
    step.save("step.onnx")
    trainer = ortclip.Trainer("step.onnx")
    print(trainer.step(dict(np.load("data.npz"))).loss)
    trainer.export("tuned.onnx")
    tuned = ortclip.transform("tuned.onnx")
    trainer.export("tuned.onnx")
"""


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    return tmp_path_factory.mktemp("wheels")


@pytest.fixture(scope="module")
def installed():
    return {}


@pytest.fixture
def system(request, installed, wheels, tmp_path_factory, tmp_path, monkeypatch):
    """In an empty folder. Its commands must leave no temporary file."""
    if (name := request.param) not in installed:
        installed[name] = SYSTEMS[name](tmp_path_factory.mktemp(name), wheels)
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setitem(installed[name].environment, "TMPDIR", str(temporary))
    monkeypatch.chdir(tmp_path)
    yield installed[name]
    # The runtime leaves files of its own there.
    assert [path.name for path in (*temporary.glob("tmp*"), *tmp_path.glob(".ortclip-*"))] == []


def commands(containing):
    block = next(block for block in blocks(README, "sh") if containing in block)
    lines = (shlex.split(line, comments=True) for line in block.splitlines())
    return [words[1:] for words in lines if words[0] == "ortclip"]


def write_table(name, rows):
    with open(name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    systems.execute(sys.executable, ROOT / "examples/reviews.py", cwd=(folder := tmp_path_factory.mktemp("reviews")))
    with open(folder / "reviews.csv", encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@everywhere
def test_doctor_finds_the_kernels_at_the_processors_width(system):
    found = json.loads(system.ortclip("doctor", "--json").stdout)
    assert found["ok"] and found["cpu_kernels"]
    assert found["instruction_set"] == (system.instruction_set or instruction_set())


@everywhere
def test_the_readme_makes_a_step_and_trains_it(system):
    onnx.save(mlp(), "model.onnx")
    np.savez("data.npz", **mlp_batch(256))
    transform, diff, train = commands("ortclip transform")
    system.ortclip(*transform)
    assert "optimizer" in system.ortclip(*diff, code=1).stdout
    system.ortclip(*diff, "--html", "page.html", code=1)
    assert "<svg" in Path("page.html").read_text(encoding="utf-8").replace("\\u003c", "<")
    system.ortclip(*train)
    assert onnx.load("trained.onnx").graph.initializer != mlp().graph.initializer
    shutil.copytree(ROOT / "graphs", "graphs")
    Path("example.py").write_text("\n".join(blocks(README, "python")), encoding="utf-8")
    assert 1 < float(system.python("example.py").stdout.split()[0]) < 4


@pytest.mark.parametrize("system", ["data", "lowest"], indirect=True)
def test_the_readme_tunes_a_published_model(system, reviews):
    """On a twenty-fifth of its rows."""
    write_table("reviews.csv", reviews[:65])
    train, predict = commands("examples/reviews.py")
    system.ortclip(*train, "--epochs", "4")
    answers = [json.loads(line)["label"] for line in system.ortclip(*predict).stdout.splitlines()]
    assert np.mean([answer == mood for answer, (_, mood) in zip(answers, reviews[1:65], strict=True)]) > 0.75


@emulated
def test_the_readme_tunes_a_published_model_as_this_system_does(system, reviews):
    """On its twelve shortest rows, since qemu takes seconds for each."""
    write_table("reviews.csv", [reviews[0], *sorted(reviews[1:], key=lambda row: len(row[0]))[:12]])
    train, predict = commands("examples/reviews.py")
    train[1] = shutil.copytree(find_model(train[1]).parent.parent, "published")  # it has no certificates for the hub
    answers = []
    for own in (systems.System([sys.executable]), system):
        own.ortclip(*train, "--precision", "fp32")
        answers.append(list(map(json.loads, own.ortclip(*predict).stdout.splitlines())))
        for path in Path().glob("tuned.*"):
            path.unlink()
    assert len(answers[0]) == 12 and answers[1] == [pytest.approx(answer, abs=1e-3) for answer in answers[0]]


@with_data
def test_a_table_with_awkward_names_resumes_as_if_it_had_not_stopped(system):
    classes = ["two\nlines", "日本語", "plain"]
    onnx.save(mlp(), "模型.onnx")
    x, labels = mlp_batch(96).values()
    write_table("表.csv", [[*"abcdef", "label"], *([*row, classes[i]] for row, i in zip(x, labels, strict=True))])
    train = "train", "模型.onnx", "--data", "表.csv", "--lr", "0.01", "--validation", "0.25"
    train += "--schedule", "constant", "--warmup", "2"  # so that a step's rate does not depend on the run's length
    system.ortclip(*train, "--epochs", "4", "-o", "whole.onnx")
    for epochs in (["--epochs", "2"], ["--epochs", "4", "--resume"]):
        told = system.ortclip(
            *train, *epochs, "-o", "结果.onnx", "--log", "log.jsonl", PYTHONIOENCODING="cp1252"
        ).stderr
    assert "日本語" in told
    whole, resumed = (load_file(f"{name}.checkpoint.safetensors") for name in ("whole", "结果"))
    for name in ("w1", "w2"):
        assert_array_equal(resumed[name], whole[name])
    for _ in range(2):  # the second replaces the first
        system.ortclip(*train, "--epochs", "4", "-o", "folder/")
    predicted = system.ortclip("predict", "folder", "--data", "表.csv", PYTHONIOENCODING="cp1252").stdout
    assert {json.loads(line)["label"] for line in predicted.splitlines()} == {"two lines", *classes[1:]}
    assert set(json.loads(system.python("-c", LABEL_CELLS).stdout)) == set(classes)  # before their spacing is evened
    assert "结果" in system.ortclip("diff", "模型.onnx", "结果.onnx", code=1, PYTHONIOENCODING="cp1252").stdout


@everywhere
def test_a_large_models_files_can_be_replaced_while_it_is_loaded(system):
    graph = "g (float[n, 256] x) => (float[n, 3] logits) { h = MatMul(x, w1)  a = Tanh(h)  logits = MatMul(a, w2) }"
    onnx.save(parse(graph, w1=normal(256, 256, scale=0.1), w2=normal(256, 3)), "model.onnx")
    np.savez("data.npz", **mlp_batch(features=256))
    first, second = system.python("-c", SAVED_OVER_ITSELF).stdout.split()
    assert first == second and os.path.exists("step.onnx.data")


@emulated
def test_every_kernel_equals_its_body(system):
    shutil.copytree(ROOT / "tests", "tests", ignore=shutil.ignore_patterns("node_modules", "__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", ".")
    chosen = "tests/backends/cpu", "-k", "not against_pytorch"  # which is not installed there
    if system.instruction_set == "neon":  # under qemu, Python cannot start another Python
        chosen += "--deselect", "tests/backends/cpu/test_library.py::test_an_unknown_instruction_set_is_refused"
    assert " passed" in system.python("-m", "pytest", "-q", "--tb=short", *chosen).stdout


@pytest.mark.emulated
def test_the_wheel_for_macos_holds_arm_libraries(wheels):
    with zipfile.ZipFile(systems.wheel_for("macosx_11_0_arm64", wheels)) as wheel:
        headers = {Path(name).name: wheel.read(name)[:8] for name in wheel.namelist() if name.endswith(".so")}
    assert headers == dict.fromkeys(["_neon.abi3.so", "_launch.abi3.so"], bytes.fromhex("cffaedfe0c000001"))
